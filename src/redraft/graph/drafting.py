"""Writes an attempt's drafts, and checkpoints each as soon as it is there."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any, TypeVar

from pydantic import ValidationError

from redraft.context.context import Context
from redraft.context.invocation import Invocation
from redraft.context.journal import Checkpoint
from redraft.context.services import Services
from redraft.context.state import SessionState
from redraft.errors import explain
from redraft.graph.parallel import in_parallel, values_of
from redraft.jobs.values import UnusableReply, parse_reply, plain
from redraft.session.draft import Draft
from redraft.session.limits import clip
from redraft.session.plan import Move
from redraft.session.record import draft_key
from redraft.session.setbacks import Fail, OverBudget, RetryLater
from redraft.session.status import Reason

T = TypeVar("T")


async def write_drafts(services: Services, session: SessionState) -> dict[int, Draft]:
    """The drafts by candidate. One that the caller supplied is already in the journal."""
    candidates: Sequence[int] = range(1 if session.record.supplied else session.policy.candidates)
    written = [candidate for candidate in candidates if draft_key(candidate) in session.journal]
    if written and (session.progress.errors or session.progress.timed_out):
        candidates = written  # the others hung or failed once already
    outcomes = await in_parallel(
        [partial(_write, services, session, candidate) for candidate in candidates]
    )
    return dict(survivors(outcomes))


def survivors(outcomes: Sequence[T | BaseException]) -> list[T]:
    """The candidates' values. Those that failed are left out if one is left; a wait stops all."""
    kept = [outcome for outcome in outcomes if not _is_loss(outcome)]
    return values_of(kept or outcomes)


def _is_loss(outcome: object) -> bool:
    error = isinstance(outcome, Exception) and not isinstance(outcome, Fail | RetryLater)
    rejected = isinstance(outcome, Fail) and outcome.reason in (
        Reason.BAD_REQUEST,
        Reason.TOO_LARGE,
    )
    return error or rejected or isinstance(outcome, OverBudget)


async def _write(services: Services, session: SessionState, candidate: int) -> tuple[int, Draft]:
    async def generate() -> Checkpoint:
        invocation = Invocation(
            services, session, "generator", session.job.name, candidate=candidate
        )
        ctx = Context(invocation, session.opening_messages())

        async def call() -> Draft:
            try:
                value = await session.job.generator(session.input, ctx)
            except UnusableReply as unusable:
                return _faulty(session, str(unusable), unusable.text, invocation.model_used)
            return _checked(session, value, invocation.model_used, invocation.moves)

        try:
            return Checkpoint(await invocation.run(call))
        finally:
            session.note_messages(ctx.messages)

    key = draft_key(candidate)
    from_caller = session.record.supplied and key in session.journal
    draft = Draft.model_validate(await session.journal.once(key, "The draft", generate))
    return candidate, _checked(session, draft.value) if from_caller else draft


def _checked(
    session: SessionState, value: Any, model: str | None = None, moves: Sequence[Move] = ()
) -> Draft:
    """The value as a draft of the job's type, or a faulty draft that says why it is not one."""
    adapter = session.job.generator.returns
    try:
        try:
            value = plain(adapter, value)
        except ValidationError as error:
            if not isinstance(value, str) or adapter.core_schema["type"] == "str":
                raise UnusableReply(f"The draft does not fit its type: {explain(error)}.") from None
            value = plain(adapter, parse_reply(adapter, value))
    except UnusableReply as unusable:
        return _faulty(session, str(unusable), None, model)
    return Draft(value=value, model=model, moves=tuple(moves))


def _faulty(session: SessionState, fault: str, text: str | None, model: str | None) -> Draft:
    """Text that was cut off is kept if it is of the draft's type, so that something comes back."""
    try:
        value = plain(session.job.generator.returns, text)
    except ValidationError:
        value = None
    return Draft(value=value, fault=clip(fault), model=model)
