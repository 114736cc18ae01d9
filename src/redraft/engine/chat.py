"""One metered, checkpointed model call."""

from __future__ import annotations

import asyncio
import json
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

from pydantic_core import to_json

from redraft.core.calls import ModelCall, Turn
from redraft.core.change import Update
from redraft.core.images import short_name
from redraft.core.interruptions import (
    CallFailed,
    GiveWay,
    ModelDown,
    NamedFailure,
    Outage,
    OverBudget,
)
from redraft.core.record import moment
from redraft.core.status import Reason
from redraft.core.validation import well_formed
from redraft.engine import deferring
from redraft.engine.checkpoints import CUT_AT, Checkpoint
from redraft.engine.invocation import Invocation
from redraft.engine.state import SessionState
from redraft.limits.blame import ANSWERED, SILENT
from redraft.limits.meter import Reservation
from redraft.llm.delivery import Returned
from redraft.llm.errors import classify_error
from redraft.llm.gateway import Gateway, Withdrawn
from redraft.llm.images import most_tokens
from redraft.llm.output_limits import HIGHEST, thinking_used_it_up, too_low
from redraft.llm.replies import ModelOutput, UnusableReply, cut_prompt, outcome_of
from redraft.llm.request import Message, Reply, Request
from redraft.storage.redis.leases import Charge

_LEAST_OUTPUT = 64
_TEMPLATE_TOKENS, _TURN_TOKENS = 64, 8
_FLUSH_SECONDS = 0.05
_RECHECK_SECONDS = 2.0

_CANARY_PROMPT = Message("user", "Say OK.")
_CANARY_INPUT_TOKENS, _CANARY_OUTPUT_TOKENS = 80, 16
_CANARY_SECONDS = 10.0
"""How long a canary may take, and how long its failure is reused in place of another."""


async def reply_to(
    invocation: Invocation, key: str, request: Request, *, stream: bool, own_limit: bool
) -> ModelOutput:
    """The outcome of a call, which is made only if `key` has no checkpoint.

    Unless the caller has set its `own_limit` on the output, that is raised for a model that thinks.
    """

    async def call() -> Checkpoint:
        paid = await MeteredCall(invocation, key, stream, own_limit).make(request)
        # A job's own code may crash, or act on the reply, so that must be stored first.
        can_wait = invocation.caller == "generator" and invocation.session.runs_only_our_code
        return Checkpoint(
            paid.outcome.stored(),
            paid.charge,
            update=paid.kept,
            can_wait=can_wait,
            beside=paid.beside,
        )

    return ModelOutput.read(
        await invocation.session.checkpoints.once(key, "The model's reply", call)
    )


class Paid(NamedTuple):
    """What a call came to, with the writes that must be made in the same step as its checkpoint."""

    outcome: ModelOutput
    reply: Reply | None = None
    charge: Charge | None = None
    kept: Update | None = None
    beside: dict[str, str] | None = None


class _Answer(NamedTuple):
    """A reply, the output limit that it had, and its charge unless that is settled already."""

    reply: Reply
    granted: int
    charge: Charge | None = None
    is_capped: bool = False


def _read(returned: Returned) -> _Answer:
    if returned.failure:
        raise NamedFailure(returned.failure, returned.text)
    if returned.flaw:
        raise UnusableReply(returned.flaw, "", returned.text)
    return _Answer(returned.reply, returned.granted)


@dataclass
class MeteredCall:
    """The requests that it takes to get one reply, each reserved, paced and counted."""

    invocation: Invocation
    key: str
    stream: bool
    own_limit: bool
    returned: Returned | None = None
    """What a provider's batch has given for it, until that has been looked at."""
    turns: tuple[Turn, ...] = ()
    """The request as `keep_calls` keeps it."""
    prompt: str | None = None
    """The request as the history keeps it."""
    cut_at: int = 0
    """The output limit at which a budget has cut its reply short, if one has."""

    async def make(self, request: Request) -> Paid:
        """Ask the request's model. If that is one of a learned pool and rejects it, ask the others."""
        session, asked_for = self.invocation.session, request.model
        if session.policy.keep_calls:
            self.turns = turns_of(request)
        if self.invocation.caller != "scorer":
            self.prompt = prompt_of(request)
        if any(each.images for each in request.messages):
            request = await session.images.filled_in(request)
        if self.key + CUT_AT in session.checkpoints:
            self.cut_at = session.checkpoints[self.key + CUT_AT]
        beside = deferring.cleared(self.invocation, self.key, request)
        if outcome := deferring.read_before(self.invocation, self.key, request):
            return Paid(outcome, beside=beside)
        self.returned = deferring.returned_for(self.invocation, self.key, request)
        if self.returned:  # a rerun may have changed the rung, or a deploy the setting
            request = replace(request, model=self.returned.terms.model)
        others = self._rest_of_the_pool(asked_for, request.model)
        while True:
            try:
                model, paid = await self._ask_or_fall_back(request)
                break
            except NamedFailure as failure:
                if failure.reason is not Reason.BAD_REQUEST:
                    raise
                if request.example_turns:  # they may have made it too long for the model
                    request, session.examples_to_send = request.with_examples(()), ()
                elif others:
                    request = request.to(others.pop(0))
                else:
                    raise
        if model != asked_for:
            paid = paid._replace(outcome=replace(paid.outcome, model=model))
        return paid._replace(beside=beside) if beside else paid

    def _rest_of_the_pool(self, first: str, present: str) -> list[str]:
        policy = self.invocation.session.policy
        if policy.ladder != "learned" or self.invocation.caller != "generator":
            return []
        pool = list(dict.fromkeys([first, *policy.models]))
        if first not in policy.models or present not in pool:
            return []
        return pool[pool.index(present) + 1 :]

    async def _ask_or_fall_back(self, request: Request) -> tuple[str, Paid]:
        """Ask the request's model or, while that is down, the policy's fallbacks in turn."""
        session = self.invocation.session
        models = list(dict.fromkeys([request.model, *session.policy.fallback]))
        slow = session.calls.last_failed_on(self.key)
        if slow in models and not self.returned:
            models.append(models.pop(models.index(slow)))
        for model in models:
            try:
                paid = await self._ask(request if model == request.model else request.to(model))
            except (CallFailed, ModelDown) as interruption:
                if model != models[-1]:
                    continue
                if len(models) == 1 or isinstance(interruption, CallFailed):
                    raise
                # In one model's wait queue, it would not notice another's return.
                raise CallFailed(str(interruption), _RECHECK_SECONDS) from None
            break
        return model, paid

    async def _ask(self, request: Request) -> Paid:
        session, services, model = self.invocation.session, self.invocation.services, request.model
        limits = services.experience.output_limits
        if isinstance(services.models, Gateway):
            await services.models.load(request)
        ceiling = request.max_tokens if self.own_limit else max(HIGHEST, request.max_tokens)
        while True:
            returned, self.returned = self.returned, None
            limit = min(ceiling, limits.start(model, request.max_tokens))
            if returned:
                limit, ceiling = returned.terms.limit, returned.terms.ceiling
            is_raised = limit > request.max_tokens
            least = request.max_tokens if is_raised else min(request.max_tokens, _LEAST_OUTPUT)
            needed = min(limit, max(least, 2 * self.cut_at))
            answer: _Answer | None
            try:
                if returned:
                    answer = _read(returned)
                else:
                    answer = await self._answer(request, limit, needed, ceiling)
            except UnusableReply as unusable:
                return Paid(ModelOutput(unusable.text or "", unusable.flaw))
            except NamedFailure as failure:
                if not (is_raised and failure.reason is Reason.BAD_REQUEST):
                    raise
                ceiling = max(request.max_tokens, limits.rejected(model, limit, str(failure)))
                continue
            if answer is None:
                continue
            reply, granted, charge, is_capped = answer
            outcome = outcome_of(reply, request)
            kept = await self._kept(model, reply)
            if why := cut_prompt(request, reply):
                await session.checkpoints.save(kept, charge=charge)
                raise NamedFailure(Reason.BAD_REQUEST, why)
            starved = thinking_used_it_up(reply, outcome)
            fills_its_limit = not reply.finish_reason and reply.usage.output >= granted
            if granted < limit and (outcome.flaw == "cut_off" or fills_its_limit):
                # The budget cut it short, not the model. Asking for more stops at the cap.
                await self._ask_for_more_than(limit if returned else granted, kept, charge)
            elif starved and limit < ceiling and limits.raise_above(model, limit):
                await session.checkpoints.save(kept, charge=charge)
            elif limits.is_too_low(model, limit, starved=starved):
                await session.checkpoints.save(kept, charge=charge)
                raise NamedFailure(Reason.OUTPUT_LIMIT, too_low(model, limit))
            else:
                if charge and is_capped and reply.usage.output and not outcome.flaw:
                    charge = charge._replace(kind=self.invocation.kind)
                return Paid(outcome, reply, charge, kept)

    async def _ask_for_more_than(
        self, limit: int, kept: Update | None, charge: Charge | None
    ) -> None:
        """The limit is stored with the charge, so that no later run pays for the same cut reply."""
        self.cut_at = limit
        entries = {self.key + CUT_AT: str(limit)}
        await self.invocation.session.checkpoints.save(kept, entries=entries, charge=charge)

    def _may_be_fitted(self, request: Request) -> bool:
        """A stream would show the cut reply, and some limits must be above a budget for thinking."""
        if self.own_limit or self.stream or self.cut_at:
            return False
        return not any("think" in name or "reasoning" in name for name in request.settings)

    async def _kept(self, model: str, reply: Reply) -> Update | None:
        """The write that stores a call for `keep_calls`. It goes with the call's charge."""
        if not self.turns:
            return None
        invocation = self.invocation
        call = ModelCall(
            attempt=invocation.attempt_number,
            caller=invocation.caller,
            name=invocation.plain_name,
            model=model,
            messages=self.turns,
            reply=well_formed(reply.text),
            tool_calls=reply.tool_calls,
            finish_reason=next(iter((reply.finish_reason or "").split()), None),
            usage=await invocation.services.prices.usage(model, reply.usage),
            at=moment(invocation.session.now),
            seconds=round(reply.seconds, 3) if reply.seconds else None,
        )
        return Update(said=call)

    async def _answer(
        self, request: Request, limit: int, needed: int, ceiling: int
    ) -> _Answer | None:
        """Make one request with up to `limit` output tokens. None if it has to reserve again."""
        session, model, input = self.invocation.session, request.model, most_input_tokens(request)
        delivery = await deferring.delivery_of(self.invocation, request)
        if delivery == "batch" and not request.of_agent:
            await deferring.defer(
                self.invocation, self.key, request, (limit, needed, ceiling), input, self.prompt
            )
        elif delivery == "flex":
            request = replace(request, settings={"service_tier": "flex", **request.settings})
        limits = self.invocation.services.experience.output_limits
        reservation = await session.meter.reserve(
            model,
            input,
            limit,
            least_output=needed,
            settings=request.settings,
            has_fallback=bool(session.policy.fallback),
            kind=self.invocation.kind if self._may_be_fitted(request) else None,
            reasoning=limits.beyond(model),
        )
        try:
            reply = await self._send(request, reservation)
        except UnusableReply:  # Groq gives an error for JSON that has reached the limit
            if reservation.output_tokens == limit or self.cut_at:
                raise
            await self._ask_for_more_than(reservation.output_tokens, None, None)
            return None
        if reply is None:
            return None
        limits.note(model, reply.usage, reservation.output_tokens)
        usage = await self.invocation.services.prices.usage(model, reply.usage)
        charge = session.meter.charge(reservation, usage, unknown=not usage.tokens)
        charge = charge._replace(about=self.invocation.about(request), prompt=self.prompt)
        return _Answer(reply, reservation.output_tokens, charge, reservation.is_capped)

    async def _send(self, request: Request, reservation: Reservation) -> Reply | None:
        """The reply, or None if the call has to reserve again."""
        session = self.invocation.session
        stream = _TextStream(session, self.invocation.name) if self.stream else None
        if stream or reservation.delay or reservation.output_tokens != request.max_tokens:
            on_text = stream.add if stream else None
            request = replace(
                request,
                max_tokens=reservation.output_tokens,
                delay=reservation.delay,
                on_text=on_text,
            )
        await session.calls.wait_to_be_alone(reservation, self.key)
        has_own_model = request.of_agent and request.of_agent.model
        if isinstance(self.invocation.services.models, Gateway) and not has_own_model:
            session.calls.sent(reservation, self.key, partial(ask_canary, self.invocation, request))
        else:
            session.calls.sent(reservation, self.key)
        try:
            reply = await self.invocation.services.models.complete(request)
        except Withdrawn:
            await session.calls.withdrawn(reservation)
            return None
        except Exception as error:
            if known := classify_error(error, request):
                if interruption := await session.calls.failed(reservation, known):
                    raise interruption from error
                return None
            await session.calls.dropped(
                reservation, maybe_billed=not isinstance(error, NamedFailure | Outage)
            )
            raise
        finally:
            if stream:
                stream.flush()
        await session.calls.answered(reservation, reply)
        return reply


def most_input_tokens(request: Request) -> int:
    """An upper bound on a request's input tokens.

    A token is at least one byte. Chat templates add a few for each turn.
    """
    text = sum(len(m.content.encode(errors="replace")) + _TURN_TOKENS for m in request.messages)
    schema = len(json.dumps(request.schema)) if request.schema else 0
    images = sum(most_tokens(request.model, size) for size in request.image_sizes)
    tools = request.of_agent.other_tokens if request.of_agent else 0
    return _TEMPLATE_TOKENS + text + schema + images + tools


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
                "text", self._name, state=self._state, text=well_formed(text)
            )
            self._session.checkpoints.log(**event)
            self._state = None


async def ask_canary(invocation: Invocation, failed: Request, has_timed_out: bool) -> str | None:
    """The outcome of a canary to the model of a call that has just failed. None if it proves nothing.

    The calls of a process that fail together share one.
    """
    session, latest = invocation.session, invocation.services.experience.canaries[failed.model]
    asked_at = session.now
    session.restart_timeout()
    seconds = _CANARY_SECONDS
    if not has_timed_out:
        seconds = min(seconds, session.policy.time_limit / 2)
    async with latest.lock:
        if latest.valid_until < asked_at:
            request = Request(
                failed.model,
                [_CANARY_PROMPT],
                _CANARY_OUTPUT_TOKENS,
                seconds,
                main_model=failed.main_model,
            )
            latest.outcome = await _send_canary(invocation, request)
            latest.valid_until = session.now
            if latest.outcome != ANSWERED:
                latest.valid_until += _CANARY_SECONDS
        return latest.outcome


async def _send_canary(invocation: Invocation, request: Request) -> str | None:
    session, services = invocation.session, invocation.services
    try:
        reservation = await session.meter.reserve(
            request.model, _CANARY_INPUT_TOKENS, _CANARY_OUTPUT_TOKENS, out_of_turn=True
        )
    except (GiveWay, OverBudget):
        return None
    try:
        reply = await asyncio.wait_for(services.models.complete(request), request.timeout)
    except Withdrawn:
        await session.calls.withdrawn(reservation)
        return None
    except Exception as error:
        known = classify_error(error)
        await session.calls.dropped(reservation, maybe_billed=known is None or known.maybe_billed)
        if known and known.cause == "rate_limit":
            return None
        if known and known.kind in ("crash", "lost", "denied", "rejected") and not known.timed_out:
            return known.digest
        return SILENT
    usage = await services.prices.usage(request.model, reply.usage)
    await session.checkpoints.save(
        charge=session.meter.charge(reservation, usage, unknown=not usage.tokens)
    )
    await session.calls.answered(reservation)
    return ANSWERED


def turns_of(request: Request) -> tuple[Turn, ...]:
    """A request's messages, with its images named and not copied.

    Examples are left out, so that a purge of their rows leaves no copy of them.
    """
    if request.of_agent:
        return request.of_agent.turns
    if request.example_turns:
        request = request.with_examples(())
    return tuple(
        Turn(
            role=each.role,
            content=well_formed(each.content),
            images=tuple(map(short_name, each.images)),
        )
        for each in request.messages
    )


def prompt_of(request: Request) -> str:
    """A request's messages as JSON. An agent repeats its earlier turns in each, so those are left out."""
    turns = turns_of(request)
    if request.of_agent:
        replies = [place for place, turn in enumerate(turns) if turn.role == "assistant"]
        turns = turns[replies[-1] :] if replies else turns
    return to_json(turns).decode()
