"""Writes an attempt's drafts and scores them: gates first, then the other scorers side by side."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

from pydantic import ConfigDict, ValidationError
from pydantic_core import to_jsonable_python

from redraft.checks.gates import prose
from redraft.checks.scorer import Scorer, gate_id
from redraft.core.attempt import Attempt
from redraft.core.errors import explain
from redraft.core.ids import ATTEMPT_SCOPE, draft_key, fingerprint
from redraft.core.interruptions import Fail, OverBudget, RetryLater
from redraft.core.plan import Move
from redraft.core.progress import Best, Progress
from redraft.core.score import Assessment, Mark, Score, Tier, combine, faulty, passes, refused
from redraft.core.status import Reason
from redraft.core.text import as_object, as_text
from redraft.core.validation import Frozen, clip, encode
from redraft.engine.checkpoints import Checkpoint
from redraft.engine.context import Context
from redraft.engine.invocation import Invocation
from redraft.engine.parallel import as_interruption, in_parallel, values_of
from redraft.engine.services import Services
from redraft.engine.state import SessionState
from redraft.examples.copying import check_not_copied
from redraft.jobs.functions import adapter, parse_reply, plain, typed
from redraft.llm.replies import FEEDBACK, UnusableReply
from redraft.llm.request import Message
from redraft.unique.api import unique_mark

T = TypeVar("T")
_TEXT_SHARE = 16
"""The text of a raw or an unusable reply is kept up to this fraction of the limit for one value."""


class Draft(Frozen):
    """What a generator wrote, as JSON values."""

    # NaN must reach the checkpoint, which refuses it, and not turn into null on the way.
    model_config = ConfigDict(ser_json_inf_nan="constants")

    value: Any = None
    fault: str | None = None
    """Why it cannot pass, in words, when the reply was not usable."""
    flaw: str | None = None
    text: str | None = None
    """What there was of a reply that was not usable."""
    reply: str | None = None
    """The reply as it came, if something was removed from it."""
    model: str | None = None
    examples: tuple[str, ...] = ()
    reshaped: bool = False
    moves: tuple[Move, ...] = ()
    """Moves that the generator asked for. A replay skips the generator, so they are kept here."""


@dataclass(frozen=True, slots=True)
class Scored:
    """An assessed draft, ready to be recorded as an attempt."""

    draft: Draft
    json: str
    digest: str
    assessment: Assessment
    repeated: bool = False
    moves: tuple[Move, ...] = ()
    """Those that the generator and the scorers asked for."""


async def write_drafts(services: Services, session: SessionState) -> dict[int, Draft]:
    """The drafts by candidate. One that the caller supplied is already in the checkpoints."""
    candidates: Sequence[int] = range(1 if session.record.supplied else session.policy.candidates)
    written = [candidate for candidate in candidates if draft_key(candidate) in session.checkpoints]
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
    """Whether it is a failure of one candidate alone, without which the others can go on."""
    if isinstance(outcome, Fail):
        return outcome.reason in (Reason.BAD_REQUEST, Reason.TOO_LARGE)
    return isinstance(outcome, Exception | OverBudget) and not isinstance(outcome, RetryLater)


async def _write(services: Services, session: SessionState, candidate: int) -> tuple[int, Draft]:
    key = draft_key(candidate)
    from_caller = session.record.supplied and key in session.checkpoints
    generate = partial(_generate, services, session, candidate)
    draft = Draft.model_validate(await session.checkpoints.once(key, "The draft", generate))
    if not from_caller:
        return candidate, draft
    try:
        return candidate, Draft(value=_tidied(session, _fitted(session, draft.value), []))
    except UnusableReply as unusable:
        return candidate, _flawed(session, unusable, None)


async def _generate(services: Services, session: SessionState, candidate: int) -> Checkpoint:
    _ = session.scoring  # checks that cannot be made must stop the attempt before it pays
    invocation = Invocation(services, session, "generator", session.job.name, candidate=candidate)
    ctx = Context(invocation, session.opening_messages())
    try:
        return await invocation.run(partial(_call_generator, invocation, ctx))
    except Exception as error:
        # The job's own SDK may have been told that its reply is unusable.
        interruption = as_interruption(error)
        if isinstance(interruption, UnusableReply):
            return Checkpoint(_flawed(session, interruption, invocation))
        raise
    finally:
        if not session.messages:
            session.messages = [*invocation.agent_messages, *ctx.messages]


async def _call_generator(invocation: Invocation, ctx: Context) -> Checkpoint:
    session = invocation.session
    try:
        value = await session.job.generator(session.input, ctx)
        last = invocation.last_reply
        is_the_reply = last is not None and isinstance(value, str) and value == last.text
        had_text = invocation.replies_with_text
        if not all(had_text) and (not any(had_text) or value == ""):
            raise UnusableReply("empty", FEEDBACK["empty"])
        reshaped = _is_reshaped(value, invocation.answer)
        value = _fitted(session, value)
        tidied = _tidied(session, value, invocation.asked or ctx.messages)
        if invocation.has_sent_examples:
            check_not_copied(tidied, _material(invocation), session.examples)
    except UnusableReply as unusable:
        return Checkpoint(_flawed(session, unusable, invocation))
    keeps_reply = reshaped and session.policy.shows_examples
    draft = Draft(
        value=_with_kept_fields(session, tidied),
        reply=_raw_reply(invocation, is_wanted=keeps_reply or _was_trimmed(value, tidied)),
        model=invocation.writer,
        examples=_examples_seen(invocation),
        reshaped=reshaped,
        moves=tuple(invocation.moves),
    )
    shown = None
    if not session.scoring.is_free:
        shown = session.images.note_shown(tuple(invocation.images))
    return Checkpoint(draft, update=shown, can_wait=is_the_reply and session.commit_follows_draft)


def _fitted(session: SessionState, value: Any) -> Any:
    """The value as JSON of the job's draft type. Text may hold the JSON of a typed draft."""
    returns = session.job.generator.returns
    try:
        return plain(returns, value)
    except ValidationError as error:
        if isinstance(value, str) and returns.core_schema["type"] != "str":
            return plain(returns, parse_reply(returns, value))
        feedback = f"The draft does not fit its type: {explain(error)}."
        text = as_text(to_jsonable_python(value, fallback=repr, bytes_mode="base64"))
        raise UnusableReply("malformed", feedback, text) from None


def _tidied(session: SessionState, value: Any, messages: Sequence[Any]) -> Any:
    """What the job's checks make of a draft. That, and nothing else, is scored and published."""
    if not session.scoring.checks:
        return value
    asked = [Message(**each) if isinstance(each, dict) else each for each in messages]
    tidied = value
    for checks in session.scoring.checks:
        tidied = checks.tidy(tidied, asked)
    return value if tidied == value else _fitted(session, tidied)


def _with_kept_fields(session: SessionState, value: Any) -> Any:
    """The new draft, with the fields that held in the last one in place of its own."""
    if not session.kept_fields or not isinstance(new := as_object(value), dict):
        return value
    order = [name for checks in session.scoring.checks for name in checks.fields]
    fields = {**new, **session.kept_fields}
    merged = {name: fields[name] for name in [*order, *fields] if name in fields}
    try:
        return _fitted(session, as_text(merged) if isinstance(value, str) else merged)
    except UnusableReply:  # the type has a rule across its fields, which the mixture breaks
        return value


def _was_trimmed(value: Any, tidied: Any) -> bool:
    return as_text(value).strip() != as_text(tidied).strip()


def _is_reshaped(value: Any, answer: Any) -> bool:
    """Whether a generator has returned something other than what its conversation ended with."""
    if answer is None or value is answer:
        return False
    if isinstance(value, str) and isinstance(answer, str) and value.strip() == answer.strip():
        return False
    return not isinstance(value, dict | list) or value != as_object(answer)


def _material(invocation: Invocation) -> str:
    """All that belongs to a draft's own row."""
    turns = adapter(list[Message]).validate_python(invocation.asked)
    session = invocation.session
    told = [prose(session.record.input, str), session.progress.note or ""]
    return "\n".join([*(each.content for each in turns), *told])


def _examples_seen(invocation: Invocation | None) -> tuple[str, ...]:
    if invocation and invocation.has_sent_examples:
        return tuple(each.id for each in invocation.session.examples_to_send)
    return ()


def _raw_reply(invocation: Invocation, *, is_wanted: bool) -> str | None:
    """The generator's last reply as it came, unless the draft says just the same."""
    last = invocation.last_reply
    if last is None or not (last.raw or is_wanted):
        return None
    return clip(last.raw or last.text, invocation.session.checkpoints.max_bytes // _TEXT_SHARE)


def _flawed(session: SessionState, unusable: UnusableReply, invocation: Invocation | None) -> Draft:
    text = unusable.text and clip(unusable.text, session.checkpoints.max_bytes // _TEXT_SHARE)
    return Draft(
        value=session.job.text_as_draft(text),
        fault=clip(str(unusable)),
        flaw=unusable.flaw,
        text=text or "",
        reply=_raw_reply(invocation, is_wanted=False) if invocation else None,
        examples=_examples_seen(invocation),
        model=invocation.writer if invocation else None,
    )


async def best_of(services: Services, session: SessionState, drafts: Mapping[int, Draft]) -> Scored:
    """The first candidate of the highest rank. Drafts that are alike are judged once."""
    distinct: dict[tuple[str, object], _Assessor] = {}
    for candidate, draft in drafts.items():
        assessor = _Assessor(services, session, candidate, draft, alone=len(drafts) == 1)
        distinct.setdefault((assessor.digest, draft.text if draft.fault else False), assessor)
    scored = survivors(await in_parallel([assessor.assess for assessor in distinct.values()]))
    return max(scored, key=lambda each: (each.assessment.rank, bool(each.draft.text)))


async def with_earlier_best_compared(
    services: Services, session: SessionState, progress: Progress
) -> tuple[Progress, list[Attempt]]:
    """For an earlier draft that is about to pass, since another row may have taken its text by now.

    Gives the progress, and the attempt with its new score if it has one.
    """
    record, best = session.record, progress.best
    assert best
    for gate in (each for each in session.scoring.scorers if each.unique):
        mark = await unique_mark(services.store, record, gate, record.best_draft)
        if not passes(mark):
            failed = {"tier": Tier.GATE_FAILED, "score": 0, "feedback": mark.score.feedback}
            attempt = record.attempt(best.number)
            attempt = attempt.model_copy(
                update=failed | {"scores": {**attempt.scores, gate.name: 0}}
            )
            return progress.replace(best=Best.of(attempt), feedback=attempt.feedback), [attempt]
    return progress, []


class _Assessor:
    """Scores one candidate's draft."""

    def __init__(
        self,
        services: Services,
        session: SessionState,
        candidate: int,
        draft: Draft,
        *,
        alone: bool,
    ) -> None:
        self._services = services
        self._session, self._candidate, self._draft, self._alone = session, candidate, draft, alone
        self._json = encode(draft.value, "The draft", session.checkpoints.max_bytes)
        self.digest = fingerprint(self._json)
        self._moves: dict[str, list[Move]] = {}

    async def assess(self) -> Scored:
        session, draft = self._session, self._draft
        scored = partial(Scored, draft, self._json, self.digest)
        if draft.fault:
            return scored(faulty(draft.fault))
        if refusal := session.progress.refusal_of(draft.value):
            return scored(refused(refusal.note), repeated=True)
        earlier = session.record.attempt_with_draft(self.digest)
        if earlier and earlier.tier is not Tier.FAULTY:
            return scored(earlier.assessment, repeated=True, moves=draft.moves)
        scorers = session.scoring.scorers
        gates = [scorer for scorer in scorers if scorer.gate]
        others = [scorer for scorer in scorers if not scorer.gate]
        value = typed(session.job.generator.returns, draft.value)
        gate_marks = await self._marks(gates, value, last=not others)
        for place, gate in enumerate(gates):
            if gate.unique and all(map(passes, gate_marks)):
                gate_marks[place] = await unique_mark(
                    self._services.store, session.record, gate, value
                )
        marks = await self._marks(others, value, last=True) if all(map(passes, gate_marks)) else []
        moves = [move for scorer in scorers for move in self._moves.get(scorer.name, ())]
        assessment = combine(gate_marks, marks, has_others=bool(others))
        return scored(assessment, moves=(*draft.moves, *moves))

    async def _marks(self, scorers: Sequence[Scorer], value: Any, *, last: bool) -> list[Mark]:
        costly = [scorer for scorer in scorers if not scorer.free]
        marks = {s.name: await self._free_mark(s, value) for s in scorers if s.free}
        # The commit follows the very last scorer at once, and stands in for its checkpoint.
        is_very_last = last and self._alone and len(costly) == 1
        keep = not is_very_last or any(s.unique for s in scorers)
        paid = await in_parallel(
            [partial(self._mark, scorer, value, keep=keep) for scorer in costly]
        )
        marks |= {mark.name: mark for mark in values_of(paid)}
        return [marks[scorer.name] for scorer in scorers]

    async def _free_mark(self, scorer: Scorer, value: Any) -> Mark:
        return Mark(
            scorer.name, await scorer.score(self._session.input, value, None), scorer.weight
        )

    async def _mark(self, scorer: Scorer, value: Any, *, keep: bool) -> Mark:
        mark, self._moves[scorer.name] = await paid_mark(
            self._services, self._session, scorer, value, candidate=self._candidate, keep=keep
        )
        return mark


async def paid_mark(
    services: Services,
    session: SessionState,
    scorer: Scorer,
    value: Any,
    *,
    candidate: int = 0,
    keep: bool = True,
    about: str = "",
) -> tuple[Mark, list[Move]]:
    """Run a scorer that is not free, and give its mark and the moves that it asked for.

    With `keep` it is checkpointed. `about` tells its checkpoints from those on another draft.
    """
    checkpoints, name = session.checkpoints, scorer.name + about
    key, what = f"{ATTEMPT_SCOPE}{candidate}/@score/{name}", f"The score of '{scorer.name}'"
    if scorer.gate:  # what an earlier version of it allowed counts for nothing
        key += f"@{gate_id(scorer)}"
    invocation = Invocation(services, session, "scorer", name, candidate=candidate)

    async def call() -> Checkpoint:
        score = await scorer.score(session.input, value, Context(invocation))
        details = None
        if score.details:
            details = json.loads(encode(dict(score.details), what, checkpoints.max_bytes // 16))
        return Checkpoint([score.value, score.feedback, details, invocation.moves])

    run = partial(invocation.run, call)
    if keep or key in checkpoints:
        *parts, moves = await checkpoints.once(key, what, run)
    else:
        *parts, moves = (await run()).value
    mark = Mark(scorer.name, Score(*parts), scorer.weight)
    return mark, [Move.model_validate(move) for move in moves]
