"""One metered, checkpointed model call."""

from __future__ import annotations

import asyncio
import json
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

from redraft.context.invocation import Invocation
from redraft.context.journal import Checkpoint
from redraft.context.meter import Hold
from redraft.context.state import SessionState
from redraft.llm.errors import classify_error
from redraft.llm.json_text import json_in
from redraft.llm.replies import Outcome, outcome_of
from redraft.llm.request import Message, Reply, Request
from redraft.session.attempt import Usage
from redraft.session.limits import clip
from redraft.session.setbacks import NamedFailure, Outage

_LEAST_OUTPUT = 64
_TEMPLATE_TOKENS, _TURN_TOKENS = 64, 8
_COOL_SECONDS = 1.0
_FLUSH_SECONDS = 0.05


async def reply_to(invocation: Invocation, key: str, request: Request, *, stream: bool) -> Outcome:
    """The outcome of a call, which is made only if `key` has no checkpoint."""
    session, prices = invocation.session, invocation.services.prices

    async def call() -> Checkpoint:
        least = min(request.max_tokens, _LEAST_OUTPUT)
        while True:
            hold = await session.meter.reserve(
                request.model, most_input_tokens(request), request.max_tokens, least_output=least
            )
            reply = await _call(
                invocation, replace(request, max_tokens=hold.output_tokens), hold, stream
            )
            counts = reply.input_tokens, reply.output_tokens
            cost = await prices.cost(request.model, *counts, reply.cached_tokens)
            usage = Usage(input_tokens=counts[0], output_tokens=counts[1], cost=cost or 0, calls=1)
            bill = session.meter.bill(hold, usage, unknown=not usage.tokens)
            outcome = outcome_of(reply, request)
            if not (outcome.flaw == "cut_off" and hold.output_tokens < request.max_tokens):
                return Checkpoint(outcome.stored(), bill=bill)
            # The budget cut this reply short, not the model. Asking for more stops at the cap.
            await session.journal.save(bill=bill)
            least = request.max_tokens

    return Outcome.read(await session.journal.once(key, "The model's reply", call))


def reply_schema(schema: Mapping[str, Any]) -> dict[str, Any]:
    """The JSON Schema to ask a model for.

    Providers want an object at the top, so any other type is wrapped in one.
    """
    inner = dict(schema)
    if inner.get("type") == "object":
        return inner
    shared: dict[str, Any] = {
        name: inner.pop(name) for name in ("$defs", "definitions") if name in inner
    }
    return {"type": "object", "properties": {"value": inner}, "required": ["value"], **shared}


def native_schema(schema: Mapping[str, Any] | None) -> dict[str, Any] | None:
    """What to hold a reply to for a caller's own schema. None if it names no type to go by."""
    if not schema or not {"type", "properties"} & schema.keys():
        return None
    return reply_schema({"type": "object", **schema})


def unwrapped(text: str, schema: Mapping[str, Any]) -> str:
    """The reply without the object that `native_schema` put around a value of another type."""
    if schema.get("type", "object") != "object":
        with suppress(ValueError):
            if isinstance(value := json_in(text), dict) and value.keys() == {"value"}:
                return json.dumps(value["value"], ensure_ascii=False)
    return text


def schema_message(schema: dict[str, Any]) -> Message:
    """The message that asks for JSON of a schema."""
    # Also said in words: not every server enforces a schema, or shows it to the model.
    return Message(
        "system", f"Reply with JSON only, fitting this JSON Schema: {json.dumps(schema)}"
    )


def most_input_tokens(request: Request) -> int:
    """An upper bound on a request's input tokens.

    A token is at least one byte. Chat templates add a few for each turn.
    """
    text = sum(len(m.content.encode(errors="replace")) + _TURN_TOKENS for m in request.messages)
    return _TEMPLATE_TOKENS + text + (len(json.dumps(request.schema)) if request.schema else 0)


async def _call(invocation: Invocation, request: Request, hold: Hold, streamed: bool) -> Reply:
    session, services = invocation.session, invocation.services
    stream = _TextStream(session, invocation.name) if streamed else None
    session.meter.calling += 1
    try:
        with services.congestion.calling(request.model, request.timeout):
            reply = await services.models.complete(
                replace(request, on_text=stream.add if stream else None)
            )
    except Exception as error:
        session.meter.calling -= 1
        known = classify_error(error)
        billed = known.maybe_billed if known else not isinstance(error, NamedFailure | Outage)
        bill = session.meter.bill(hold, Usage(), unknown=billed)
        if known and known.rate_limited and isinstance(known.setback, Outage):
            bill = replace(bill, cool_for=round(1000 * (known.setback.after or _COOL_SECONDS)))
        await session.journal.save(bill=bill)
        if known:
            raise known.setback from error
        raise
    finally:
        if stream:
            stream.flush()
    # A cancelled call stays counted: that is how the pass knows what its timeout cut short.
    session.meter.calling -= 1
    return reply


class _TextStream:
    """Logs a model's text as it arrives, a few tokens to an event."""

    def __init__(self, session: SessionState, name: str) -> None:
        self._session, self._name = session, name
        self._parts: list[str] = []
        self._state: str | None = "started"

    def add(self, text: str) -> None:
        if not self._parts:
            asyncio.get_running_loop().call_later(_FLUSH_SECONDS, self.flush)
        self._parts.append(text)

    def flush(self) -> None:
        text, self._parts = "".join(self._parts), []
        if text:
            event = self._session.event(
                "text", self._name, state=self._state, text=clip(text, len(text))
            )
            self._session.journal.log(**event)
            self._state = None
