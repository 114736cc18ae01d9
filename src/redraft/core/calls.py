"""What was said to models and by them, as `keep_calls` keeps it."""

from __future__ import annotations

import json
import operator
from collections.abc import Mapping
from datetime import datetime
from typing import Any, Literal

from pydantic import Field

from redraft.core.attempt import Usage
from redraft.core.ids import digest, random_id
from redraft.core.validation import Frozen

Caller = Literal["generator", "scorer", "step"]
CALL_FIELD = "said:"
"""Starts the name of each field of a stored session that holds a call, or a long turn."""
_TURN_FIELD = f"{CALL_FIELD}turn:"
_LONG_TURN = 500


class Turn(Frozen):
    """One message of a request. An agent's tool calls and their results are in OpenAI's chat format."""

    role: str
    content: str
    images: tuple[str, ...] = Field((), exclude_if=operator.not_)
    """Each image's path or URL. One that was given as bytes is named by its hash."""
    tool_calls: tuple[dict[str, Any], ...] = Field((), exclude_if=operator.not_)
    tool_call_id: str | None = Field(None, exclude_if=operator.not_)


class ModelCall(Frozen):
    """One request to a model, and its reply."""

    attempt: int | None = None
    """The attempt that it was made for. None in a post step, or when a rerun scored a draft again."""
    caller: Caller
    name: str
    """The name of the job, scorer or step that made it."""
    model: str
    messages: tuple[Turn, ...]
    reply: str
    """The text as it came, before any reasoning or chatter was removed."""
    tool_calls: tuple[dict[str, Any], ...] = ()
    finish_reason: str | None = None
    usage: Usage
    at: datetime
    """When its reply was read."""
    seconds: float | None = None
    """How long the model took. None for a call in a provider's batch."""


def stored_call(call: ModelCall) -> dict[str, str]:
    """The fields that keep a call. Each request of an agent repeats its turns, so a long one is kept once."""
    fields, stored = {}, call.model_dump(mode="json", exclude_defaults=True)
    for place, turn in enumerate(call.messages):
        text = turn.model_dump_json()
        if len(text) > _LONG_TURN:
            name = _TURN_FIELD + digest(text, 12)
            fields[name] = text
            stored["messages"][place] = name
    return fields | {CALL_FIELD + random_id(6): json.dumps(stored, ensure_ascii=False)}


def read_calls(fields: Mapping[str, str]) -> list[ModelCall]:
    """The reverse of `stored_call`, oldest first."""
    calls, turns = [], dict[str, Turn]()
    for name, stored in fields.items():
        if name.startswith(_TURN_FIELD):
            turns[name] = Turn.model_validate_json(stored)
        else:
            calls.append(json.loads(stored))
    for call in calls:
        call["messages"] = [
            turns[each] if isinstance(each, str) else each for each in call["messages"]
        ]
    return sorted(map(ModelCall.model_validate, calls), key=lambda call: call.at)
