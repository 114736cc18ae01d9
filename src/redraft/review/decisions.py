"""A person's decisions on a draft: approve, edit, retry, reject, and taking the last one back.

As in core/client_actions.py, each rule takes the record as it was read and gives the change to
make, and the store applies that only if the record is still the same.
"""

from __future__ import annotations

import json
from dataclasses import astuple, dataclass, replace
from typing import Any, Literal

from redraft.checks.schemas import check_answer
from redraft.core.change import NO_DRAFT, Change, Finish, Queue, back_at
from redraft.core.decide import Decision, after_step, carry_out, clears_bar, close_step, go_on
from redraft.core.errors import Conflict, InvalidInput
from redraft.core.history import Undo
from redraft.core.ids import digest
from redraft.core.plan import Move, Plan
from redraft.core.policy import Policy
from redraft.core.progress import Best, Interaction, Progress, last_decision
from redraft.core.record import Record, moment, possible_undo, undo_for
from redraft.core.result import Result, result_of
from redraft.core.score import Tier
from redraft.core.status import DECIDABLE, Reason, Status
from redraft.core.text import is_empty
from redraft.core.validation import clip
from redraft.review.audit import audited

PAST_TENSE = {
    "approve": "approved",
    "edit": "edited and approved",
    "retry": "sent back",
    "reject": "rejected",
    "answer": "answered",
    "default": "took the default for",
}


@dataclass(frozen=True, slots=True)
class DecisionRequest:
    """What a person asks for. `edit` is JSON, and `seen` is the revision that they looked at."""

    action: Literal["approve", "retry", "reject"]
    seen: str | None = None
    by: str | None = None
    note: str | None = None
    edit: str | None = None
    attempt: int | None = None
    fitted: str | None = None
    """An edit to approve, in the form in which it is stored."""

    @property
    def id(self) -> str | None:
        """The same for a second tap on a button. Without `seen`, a repeat cannot be told."""
        return self.seen and digest(json.dumps(astuple(replace(self, fitted=None))), 6)


def was_carried_out(record: Record, request: DecisionRequest) -> bool:
    """Whether this very request has been applied before, and has not been taken back."""
    return bool(request.id) and any(
        each.request == request.id for each in record.progress.interactions
    )


def check_seen(record: Record, seen: str | None) -> None:
    """Raises `Conflict` unless the session is as a person saw it."""
    if seen is not None and seen != record.revision:
        raise Conflict(changed_since(result_of(record), seen))


def changed_since(result: Result, seen: str) -> str:
    """What has become of a session since someone saw it, in words that name the row and the person."""
    for each in result.interactions:
        if each.revision == seen:
            return (
                f"{_named(result)} was {PAST_TENSE[each.kind]}{_by(each)}, after you had read it."
            )
    now = f"{result.status} ({result.reason})" if result.reason else result.status
    return f"{_named(result)} has changed since you read it, and is now {now}. Read it again."


def check_open_to(record: Record, request: DecisionRequest) -> None:
    """Raises `Conflict` unless the session is as the person saw it, and takes a decision.

    A finished session takes one only with `seen`, so that of two reviewers the slower one cannot
    overturn the other by accident.
    """
    check_seen(record, request.seen)
    waits = record.status is Status.PAUSED and (record.reason is Reason.REVIEW or _is_paced(record))
    is_over = record.status in DECIDABLE
    if record.policy and (waits or record.in_audit or (is_over and request.seen)):
        if request.seen is None and record.was_replaced:
            raise Conflict(
                f"{_named(record)} has got another input or draft since it first waited for a person. "
                "Read it as it is now, and give its revision as `seen`."
            )
        return
    last = last_decision(record.progress)
    message = f"{_named(record)} is not waiting for review: it is {record.standing}."
    if last:
        message += f" Its last review: {last.kind}{_by(last)}."
    if is_over:
        message += " To change it all the same, give its revision as `seen`."
    raise Conflict(message)


def carried_out(
    record: Record, request: DecisionRequest, overruled: tuple[str, ...] = ()
) -> Change:
    """The change for a request that `check_open_to` allows. `overruled` are an edit's broken checks."""
    policy, approves = record.policy, request.action == "approve"
    assert policy is not None
    interaction = Interaction(
        kind="edit" if approves and request.edit else request.action,
        note=request.note,
        by=request.by,
        at=moment(record.now),
        seen=request.seen,
        revision=record.revision,
        request=request.id,
        attempt=request.attempt,
        overruled=overruled,
        edit=None if approves else json.loads(request.edit or "null"),
        audit=audited(record) if record.in_audit else None,
    )
    progress = record.progress.afresh() if record.status.final else record.progress
    if request.action == "retry":
        change = _retry(record, policy, progress, interaction)
    elif approves:
        change = _approve(record, policy, _noted(progress, interaction), request)
    else:
        rejected = Finish(Status.REJECTED, Reason.REVIEW, record.status is Status.REJECTED)
        change = Change(rejected, progress=_noted(progress, interaction), rescore=False)
    return replace(change, undo=undo_for(record, change), waited=record.waited_after_a_person)


def undo(record: Record, seen: str | None, by: str | None = None) -> Change:
    """Put the session back as it was before its last decision."""
    check_seen(record, seen)
    before, progress = possible_undo(record), record.progress
    if before is None:
        raise Conflict(
            f"{_named(record)} has no decision that can be taken back: it is {record.standing}, "
            "and has had none since its last attempt, rerun or undo."
        )
    *earlier, last = progress.interactions
    if last.kind == "edit":
        last = last.model_copy(update={"edit": _edit_in(record, before)})
    was = before.was
    same_result = before.best == record.best_json and before.plan == record.plan
    is_same = same_result and was.status is record.status
    return Change(
        back_at(was, as_before=is_same),
        progress=before.progress.replace(
            interactions=tuple(earlier), undone=(*progress.undone, last)
        ),
        plan=before.plan and _to_apply_again(before.plan, record.plan),
        best=before.best or NO_DRAFT,
        error=was.error,
        drafts=before.drafts,
        ends_attempt=True,
        audit=last.audit is not None,
        undo=False,
        is_undo=True,
        undone_by=by,
    )


def _approve(
    record: Record, policy: Policy, progress: Progress, request: DecisionRequest
) -> Change:
    plan, draft = record.plan, request.fitted
    if plan and plan.finished:
        return _approve_plan(record, policy, progress, plan, draft)
    if request.attempt is not None:
        best, picked = _kept_draft(record, request.attempt)
        if best != progress.best or json.loads(picked) != record.best_draft:
            progress = progress.replace(best=best)
            draft = draft or picked
    if request.edit is None:
        _check_usable(record, progress, draft or record.best_json)
    if plan:
        closed = close_step(plan, "approved", progress, draft or record.best_json or "null")
        return after_step(policy, progress, closed)
    if record.status is Status.PASSED and draft is None:
        return Change(back_at(record.stands), progress=progress)
    passed = Finish(Status.PASSED, Reason.APPROVED)
    return Change(passed, progress=progress, best=draft, rescore=False)


def _approve_plan(
    record: Record, policy: Policy, progress: Progress, plan: Plan, edit: str | None
) -> Change:
    """A plan that has ended. Its edit is a list, with a draft for each step that ran."""
    ran = [position for position, step in enumerate(plan.steps) if step.score is not None]
    drafts = json.loads(edit) if edit else [plan.steps[position].output for position in ran]
    for position, draft in zip(ran, drafts, strict=True):
        step = plan.steps[position]
        if is_empty(draft):
            raise InvalidInput(f"Step {position + 1} has no draft. Write one, or reject it.")
        if draft != step.output or step.state == "below_bar":
            plan = plan.with_step(position, state="approved", output=draft, applied=False)
    if plan == record.plan and record.status is Status.PASSED:
        return Change(back_at(record.stands), progress=progress)
    return go_on(policy, progress, plan)


def _retry(record: Record, policy: Policy, progress: Progress, interaction: Interaction) -> Change:
    """One more attempt, with the note as its feedback."""
    plan, is_over = record.plan, record.status.final
    more: dict[str, Any] = {
        "trail": (),
        "gave_up": None,
        "ruled": progress.ruled and "policy",
        "sent_back": is_over or progress.sent_back,
    }
    if plan and plan.finished:
        noted = _noted(progress, interaction.model_copy(update={"before": plan.steps[-1].output}))
        change = go_on(policy, noted, plan.moved(Move(kind="back")).replace(stretch=0))
        assert change.progress is not None
        progress = change.progress.replace(allowed=1, feedback=interaction.note, **more)
        return replace(change, progress=progress, reopens=True)
    if _is_paced(record):  # it has attempts left, and goes on as it would have
        allowed = progress.allowed or policy.max_attempts
        feedback = interaction.note or progress.feedback
        return Change(
            Queue(),
            progress=_noted(progress, interaction).replace(allowed=allowed, feedback=feedback),
        )
    held = bool(plan.current.held if plan else record.decision)
    if held or clears_bar(policy, progress):
        # The text that the reviewer gives up must not win again, but they may yet want it back.
        interaction = interaction.model_copy(update={"before": record.best_draft})
        plan = plan and plan.with_step(plan.position, held=None)
        more["best"] = None
    progress = _noted(progress, interaction).replace(
        allowed=progress.attempts + 1, feedback=interaction.note or progress.feedback, **more
    )
    if record.supplied:
        return carry_out(Decision(Status.PAUSED, Reason.CALLER), policy, progress)
    best = record.progress.best
    is_latest = best and best.number == progress.total and record.best_json and not held
    drafts = [str(record.best_json)] if is_latest else []  # for feedback that quotes the draft
    return Change(Queue(), progress=progress, plan=plan, reopens=is_over, drafts=drafts)


def _is_paced(record: Record) -> bool:
    """Whether it waits for its caller between two generated drafts."""
    is_between_steps = record.plan and not record.plan.is_open
    is_paused = record.status is Status.PAUSED and record.reason is Reason.CALLER
    return is_paused and not (record.supplied or is_between_steps)


def _kept_draft(record: Record, number: int) -> tuple[Best, str]:
    position = record.plan and record.plan.position
    kept = {
        each.number: each
        for each in record.attempts()
        if each.draft is not None and not each.flaw and each.step == position
    }
    if number not in kept:
        choices = f" Those of attempts {', '.join(map(str, kept))} are." if kept else ""
        raise InvalidInput(f"The draft of attempt {number} is not kept.{choices}")
    attempt = kept[number]
    return Best.of(attempt), json.dumps(attempt.draft, ensure_ascii=False)


def _check_usable(record: Record, progress: Progress, draft: str | None) -> None:
    is_flawed = progress.best and progress.best.tier is Tier.FAULTY
    is_own = record.plan.current.held if record.plan else record.decision == "edit"
    if is_empty(json.loads(draft or "null")) or (is_flawed and not is_own):
        raise InvalidInput(
            f"{_named(record)} has no usable draft to approve. Write one as an edit, or retry it."
        )


def _noted(progress: Progress, interaction: Interaction) -> Progress:
    return progress.replace(interactions=(*progress.interactions, interaction))


def _edit_in(record: Record, before: Undo) -> Any:
    """The text that the last decision put in."""
    plan = record.plan
    if plan is None or before.plan is None:
        return record.best_draft
    if before.plan.finished:
        return [step.output for step in plan.scored()]
    return plan.steps[before.plan.position].output


def _to_apply_again(plan: Plan, present: Plan | None) -> Plan:
    for position, step in enumerate(present.steps[: len(plan.steps)] if present else ()):
        if step.applied and step.output != plan.steps[position].output:
            plan = plan.with_step(position, applied=False)
    return plan


def _named(session: Record | Result) -> str:
    if session.key is None:
        return f"Session {session.id if isinstance(session, Record) else session.session_id}"
    return f"{'The row' if session.batch else 'The session'} {clip(session.key, 80)!r}"


def _by(interaction: Interaction) -> str:
    by = f" by {interaction.by}" if interaction.by else ""
    return f"{by} at {interaction.at:%Y-%m-%d %H:%M %Z}"


def answer(
    record: Record, question_id: str, value: str, by: str | None, seen: str | None = None
) -> Change | None:
    """Fill the open question's checkpoint with `value`, which is JSON, and wake the session."""
    progress, parsed = record.progress, json.loads(value)
    for earlier in progress.interactions:
        if earlier.question_id != question_id:
            continue
        if earlier.kind == "answer" and _same(earlier.answer, value):
            return None
        how = "took its default" if earlier.kind == "default" else "has a different answer"
        if earlier.by:
            how += f", from {earlier.by}"
        raise Conflict(f"Question {question_id} already {how}.")
    check_seen(record, seen)
    question = progress.question
    if question is None or question.id != question_id or record.status.final:
        now = f"is {record.standing}"
        if question and not record.status.final:
            now = f"waits for question {question.id}"
        raise Conflict(
            f"Session {record.id} is not waiting for question {question_id!r}: it {now}."
        )
    if question.deadline and record.now >= question.deadline.timestamp():
        raise Conflict(
            f"Question {question_id} closed at {question.deadline:%Y-%m-%d %H:%M:%S %Z}."
        )
    check_answer(parsed, question.json_schema)
    assert progress.answer_key is not None
    said = Interaction(
        kind="answer",
        question_id=question_id,
        question=question.text,
        answer=parsed,
        by=by,
        seen=seen,
        revision=record.revision,
        at=moment(record.now),
    )
    return Change(
        Queue(),
        progress=progress.replace(
            interactions=(*progress.interactions, said), question=None, answer_key=None
        ),
        checkpoints={progress.answer_key: value},
        waited=record.waited_after_a_person,
    )


def _same(value: Any, stored: str) -> bool:
    return json.dumps(value, sort_keys=True) == json.dumps(json.loads(stored), sort_keys=True)
