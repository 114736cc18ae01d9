"""What was said to models and by them, as `keep_calls` keeps it."""

from __future__ import annotations

import operator
from datetime import datetime
from typing import Any, Literal

from pydantic import Field

from redraft.session.attempt import Usage
from redraft.session.frozen import Frozen

Caller = Literal["generator", "scorer", "step"]
CALL_FIELD = "said:"
"""Starts the name of each field of a stored session that holds a call."""


class Turn(Frozen):
    """One message of a request. An agent's tool calls and their results are in OpenAI's chat format."""

    role: str
    content: str
    images: tuple[str, ...] = Field((), exclude_if=operator.not_)
    """Each picture's path or URL. One that was given as bytes is named by its hash."""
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
