"""Writes an attempt's drafts, and checkpoints each as soon as it is there."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any, TypeVar

from pydantic import ValidationError
from pydantic_core import to_jsonable_python

from redraft.context.context import Context
from redraft.context.invocation import Invocation
from redraft.context.journal import Checkpoint
from redraft.context.services import Services
from redraft.context.state import SessionState
from redraft.errors import explain
from redraft.graph.choosing import choose_attempt
from redraft.graph.parallel import as_setback, in_parallel, values_of
from redraft.jobs.values import parse_reply, plain
from redraft.llm.replies import FEEDBACK, UnusableReply
from redraft.llm.request import Message
from redraft.session.checkpoint_keys import draft_key
from redraft.session.draft import Draft
from redraft.session.limits import clip
from redraft.session.setbacks import Fail, OverBudget, RetryLater
from redraft.session.status import Reason
from redraft.session.text import as_object, as_text

T = TypeVar("T")
_TEXT_SHARE = 16
"""The text of a raw or an unusable reply is kept up to this fraction of the limit for one value."""


async def write_drafts(services: Services, session: SessionState) -> dict[int, Draft]:
    """The drafts by candidate. One that the caller supplied is already in the journal."""
    if session.policy.learns and not session.record.supplied:
        await choose_attempt(services, session)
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
        _ = session.scoring  # checks that cannot be made must stop the attempt before it pays
        invocation = Invocation(
            services, session, "generator", session.job.name, candidate=candidate
        )
        ctx = Context(invocation, session.opening_messages())

        async def call() -> Checkpoint:
            try:
                value = await session.job.generator(session.input, ctx)
                last = invocation.last_reply
                is_the_reply = last is not None and isinstance(value, str) and value == last.text
                had_text = invocation.replies_with_text
                if not all(had_text) and (not any(had_text) or value == ""):
                    raise UnusableReply("empty", FEEDBACK["empty"])
                value = _fitted(session, value)
                tidied = _tidied(session, value, invocation.asked or ctx.messages)
            except UnusableReply as unusable:
                return Checkpoint(_flawed(session, unusable, invocation))
            draft = Draft(
                value=_with_kept_fields(session, tidied),
                reply=_raw_reply(invocation, was_trimmed=_was_trimmed(value, tidied)),
                model=invocation.writer,
                moves=tuple(invocation.moves),
            )
            shown = None
            if not all(scorer.free for scorer in session.scorers):
                shown = session.pictures.note_shown((*invocation.images,))
            can_wait = is_the_reply and _commit_is_next(session)
            return Checkpoint(draft, update=shown, can_wait=can_wait)

        try:
            return await invocation.run(call)
        except (
            Exception
        ) as error:  # the job's own SDK may have been told that its reply is unusable
            if isinstance(setback := as_setback(error), UnusableReply):
                return Checkpoint(_flawed(session, setback, invocation))
            raise
        finally:
            session.note_messages([*invocation.agent_messages, *ctx.messages])

    key = draft_key(candidate)
    from_caller = session.record.supplied and key in session.journal
    draft = Draft.model_validate(await session.journal.once(key, "The draft", generate))
    if not from_caller:
        return candidate, draft
    try:
        return candidate, Draft(value=_tidied(session, _fitted(session, draft.value), []))
    except UnusableReply as unusable:
        return candidate, _flawed(session, unusable, None)


def _commit_is_next(session: SessionState) -> bool:
    """Whether nothing is paid for, or waited for, between a draft and the end of its attempt."""
    return session.policy.candidates == 1 and all(scorer.free for scorer in session.scorers)


def _fitted(session: SessionState, value: Any) -> Any:
    """The value as JSON of the job's draft type. Text may hold the JSON of a typed draft."""
    adapter = session.job.generator.returns
    try:
        return plain(adapter, value)
    except ValidationError as error:
        if isinstance(value, str) and adapter.core_schema["type"] != "str":
            return plain(adapter, parse_reply(adapter, value))
        feedback = f"The draft does not fit its type: {explain(error)}."
        text = as_text(to_jsonable_python(value, fallback=repr, bytes_mode="base64"))
        raise UnusableReply("malformed", feedback, text) from None


def _tidied(session: SessionState, value: Any, messages: Sequence[Any]) -> Any:
    """What the job's checks make of a draft. That, and nothing else, is scored and published."""
    if not session.checks:
        return value
    asked = [Message(**each) if isinstance(each, dict) else each for each in messages]
    tidied = value
    for checks in session.checks:
        tidied = checks.tidy(tidied, asked)
    return value if tidied == value else _fitted(session, tidied)


def _with_kept_fields(session: SessionState, value: Any) -> Any:
    """The new draft, with the fields that held in the last one in place of its own."""
    if not session.kept_fields or not isinstance(new := as_object(value), dict):
        return value
    order = [name for checks in session.checks for name in checks.fields]
    fields = {**new, **session.kept_fields}
    merged = {name: fields[name] for name in [*order, *fields] if name in fields}
    try:
        return _fitted(session, as_text(merged) if isinstance(value, str) else merged)
    except UnusableReply:  # the type has a rule across its fields, which the mixture breaks
        return value


def _was_trimmed(value: Any, tidied: Any) -> bool:
    return as_text(value).strip() != as_text(tidied).strip()


def _raw_reply(invocation: Invocation, *, was_trimmed: bool) -> str | None:
    """The generator's last reply as it came, unless the draft says just the same."""
    last = invocation.last_reply
    if last is None or not (last.raw or was_trimmed):
        return None
    return clip(last.raw or last.text, invocation.session.journal.max_bytes // _TEXT_SHARE)


def _flawed(session: SessionState, unusable: UnusableReply, invocation: Invocation | None) -> Draft:
    text = unusable.text and clip(unusable.text, session.journal.max_bytes // _TEXT_SHARE)
    return Draft(
        value=session.job.text_as_draft(text),
        fault=clip(str(unusable)),
        flaw=unusable.flaw,
        text=text or "",
        reply=_raw_reply(invocation, was_trimmed=False) if invocation else None,
        model=invocation.writer if invocation else None,
    )
