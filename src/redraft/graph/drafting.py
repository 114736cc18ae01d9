"""Writes an attempt's drafts, and checkpoints each as soon as it is there."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any, TypeVar

from pydantic import ValidationError

from redraft.context.context import Context
from redraft.context.conversation import conversation
from redraft.context.work import Work
from redraft.errors import explain
from redraft.graph.parallel import in_parallel, values_of
from redraft.jobs.values import Misfit, parse_reply, plain
from redraft.session.draft import Draft
from redraft.session.limits import clip
from redraft.session.record import draft_key
from redraft.session.setbacks import Fail, OverBudget, RetryLater
from redraft.session.status import Reason

T = TypeVar("T")


async def write_drafts(work: Work) -> dict[int, Draft]:
    """The drafts by candidate. One that the caller supplied is already in the journal."""
    candidates: Sequence[int] = range(1 if work.record.supplied else work.policy.candidates)
    written = [candidate for candidate in candidates if draft_key(candidate) in work.journal]
    if written and (work.progress.errors or work.progress.timed_out):
        candidates = written  # the others hung or failed once already
    outcomes = await in_parallel([partial(_write, work, candidate) for candidate in candidates])
    return dict(survivors(outcomes))


def survivors(outcomes: Sequence[T | BaseException]) -> list[T]:
    """Candidates that failed are left out, as long as one is left. Waits still hold up all."""
    kept = [outcome for outcome in outcomes if not _is_loss(outcome)]
    return values_of(kept or outcomes)


def _is_loss(outcome: object) -> bool:
    error = isinstance(outcome, Exception) and not isinstance(outcome, Fail | RetryLater)
    rejected = isinstance(outcome, Fail) and outcome.reason in (
        Reason.BAD_REQUEST,
        Reason.TOO_LARGE,
    )
    return error or rejected or isinstance(outcome, OverBudget)


async def _write(work: Work, candidate: int) -> tuple[int, Draft]:
    key = draft_key(candidate)
    if key in work.journal:
        draft = Draft.model_validate_json(work.journal.entries[key])
        return candidate, _checked(work, draft.value) if work.record.supplied else draft
    flow = work.job.flow
    messages = conversation(flow.steps.values(), work.steps, flow.steps) if flow else []
    ctx = Context(work, work.job.name, "generator", candidate=candidate, messages=messages)

    async def call() -> Draft:
        try:
            return _checked(work, await work.job.generator(work.input, ctx), ctx)
        except Misfit as misfit:
            return _faulty(work, str(misfit), misfit.text, ctx._model)

    try:
        draft = await ctx._run(call)
    finally:
        work.messages = work.messages or ctx.messages
    await work.journal.put(key, draft.model_dump(mode="json", exclude_defaults=True), "The draft")
    return candidate, draft


def _checked(work: Work, value: Any, ctx: Context | None = None) -> Draft:
    adapter, model = work.job.generator.returns, ctx._model if ctx else None
    try:
        try:
            value = plain(adapter, value)
        except ValidationError as error:
            if not isinstance(value, str) or adapter.core_schema["type"] == "str":
                raise Misfit(f"The draft does not fit its type: {explain(error)}.") from None
            value = plain(adapter, parse_reply(adapter, value))
    except Misfit as misfit:
        return _faulty(work, str(misfit), None, model)
    return Draft(value=value, model=model, moves=tuple(ctx._moves) if ctx else ())


def _faulty(work: Work, fault: str, text: str | None, model: str | None) -> Draft:
    """Text that was cut off is kept if it is of the draft's type, so that something comes back."""
    try:
        value = plain(work.job.generator.returns, text)
    except ValidationError:
        value = None
    return Draft(value=value, fault=clip(fault), model=model)
