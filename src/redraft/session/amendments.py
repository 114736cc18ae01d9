"""What people and callers may do to a session between passes.

Each function takes the record as it was read and gives the change to make, or None when the
request has been carried out before. The store applies it only if the record is still the same.
"""

from __future__ import annotations

import json
from typing import Any

from redraft.errors import Conflict
from redraft.session.change import Change
from redraft.session.decide import Decision
from redraft.session.identity import fingerprint
from redraft.session.outcomes import after_step, carry_out, close_step, go_on, make_move
from redraft.session.plan import Move
from redraft.session.policy import Policy
from redraft.session.progress import Interaction, Progress
from redraft.session.record import Record, draft_key, moment, policy_fields
from redraft.session.schemas import check_answer
from redraft.session.status import Reason, Status


def answer(record: Record, question_id: str, value: str, by: str | None) -> Change | None:
    progress, parsed = record.progress, json.loads(value)
    for earlier in progress.interactions:
        if earlier.question_id != question_id:
            continue
        if earlier.kind == "answer" and _same(earlier.answer, value):
            return None
        how = "took its default" if earlier.kind == "default" else "has a different answer"
        raise Conflict(f"Question {question_id} already {how}.")
    question = progress.question
    if question is None or question.id != question_id or record.status.final:
        asked = question and not record.status.final and f"waits for question {question.id}"
        raise Conflict(
            f"Session {record.id} is not waiting for question {question_id!r}: "
            f"it {asked or 'is ' + record.standing}."
        )
    if question.deadline and record.now >= question.deadline.timestamp():
        raise Conflict(
            f"Question {question_id} closed at {question.deadline:%Y-%m-%d %H:%M:%S %Z}."
        )
    check_answer(parsed, question.json_schema)
    assert progress.answer_key is not None
    noted = _noted(
        record, kind="answer", question_id=question_id, question=question.text, answer=parsed, by=by
    )
    return Change(
        Status.QUEUED,
        progress=noted.but(question=None, answer_key=None),
        journal={progress.answer_key: value},
    )


def approve(record: Record, edit: str | None, note: str | None, by: str | None) -> Change:
    policy = _under_review(record)
    progress = _noted(record, kind="approve" if edit is None else "edit", note=note, by=by)
    if record.plan is None:
        return Change(Status.PASSED, Reason.APPROVED, progress, best=edit)
    plan = close_step(record.plan, "approved", progress, edit or record.fields["best"])
    return after_step(policy, progress, plan)


def reject(record: Record, note: str | None, by: str | None) -> Change:
    _under_review(record)
    return Change(Status.REJECTED, Reason.REVIEW, _noted(record, kind="reject", note=note, by=by))


def retry(record: Record, note: str | None, by: str | None) -> Change:
    policy = _under_review(record)
    progress = _noted(record, kind="retry", note=note, by=by)
    progress = progress.but(
        allowed=progress.attempts + 1, feedback=note or progress.feedback, trail=()
    )
    if record.supplied:
        return carry_out(Decision(Status.PAUSED, Reason.CALLER), policy, progress)
    return Change(Status.QUEUED, progress=progress)


def supply(record: Record, draft: str) -> Change:
    """The caller's next draft takes the place of the generator's checkpoint."""
    if record.status is not Status.PAUSED or record.reason is not Reason.CALLER:
        hint = " Pass rerun=True to start afresh." if record.status.final else ""
        raise Conflict(f"Session {record.id} takes no new draft: it is {record.standing}.{hint}")
    return Change(Status.QUEUED, progress=_aged(record), **supplied_draft(draft))


def supplied_draft(draft: str) -> dict[str, Any]:
    return {
        "journal": {draft_key(): f'{{"value":{draft}}}'},
        "fields": {"supplied": fingerprint(draft)},
    }


def move(record: Record, move: Move) -> Change:
    plan, policy = record.plan, record.policy
    if record.status.final:
        raise Conflict(
            f"Session {record.id} is {record.status}. Submit it with rerun=True instead."
        )
    if plan is None or policy is None:
        raise Conflict(f"Session {record.id} has no plan, or has not made it yet.")
    if move.kind == "advance" and record.reason is Reason.MAX_STEPS:
        return Change(Status.QUEUED)  # it already stands at the next step
    progress = _aged(record)
    plan = make_move(plan, move, progress, record.fields.get("best"))
    return go_on(policy, progress, plan.but(stretch=0))


def reopen(record: Record, overrides: dict[str, Any]) -> Change | None:
    """Another round for a finished session. Its best draft stays until a better one comes."""
    unfit = record.reason in (Reason.APPROVED, Reason.INVALID_INPUT, Reason.CORRUPT)
    if not (record.status.final and record.settled) or unfit:
        return None
    plan = record.plan and record.plan.onward()
    if plan and plan.finished:
        return None
    progress = record.progress.new_round(age=0, post_tries={}, post_errors={})
    change = Change(Status.QUEUED, progress=progress, fields={"tries": "0"})
    if plan and plan != record.plan:  # it ended between two steps, and the recorded one stands
        change.plan, change.best, change.progress = plan, "", progress.but(best=None, feedback=None)
    if record.policy:
        change.fields = {**change.fields, **policy_fields(record.policy.merged(overrides))}
    elif overrides:
        merged = (record.json("overrides") or {}) | overrides
        change.fields = {**change.fields, "overrides": json.dumps(merged)}
    if "unscored" in record.fields:
        change.journal = {draft_key(): record.fields["unscored"]}
    return change


def _under_review(record: Record) -> Policy:
    if record.status is Status.PAUSED and record.reason is Reason.REVIEW and record.policy:
        return record.policy
    decided = [each for each in record.progress.interactions if each.question_id is None]
    last = f" Its last review: {decided[-1].kind} by {decided[-1].by}." if decided else ""
    raise Conflict(
        f"Session {record.id} is not waiting for review: it is {record.standing}."
        + last.replace(" by None", "")
    )


def _aged(record: Record) -> Progress:
    """Time spent waiting for a caller counts towards `max_age`. Waiting for a person does not."""
    progress = record.progress
    if record.reason is not Reason.CALLER:
        return progress
    return progress.but(age=progress.age + record.now - (record.seconds("updated") or record.now))


def _noted(record: Record, **what: Any) -> Progress:
    interaction = Interaction(at=moment(record.now), **what)
    return record.progress.but(interactions=(*record.progress.interactions, interaction))


def _same(value: Any, stored: str) -> bool:
    return json.dumps(value, sort_keys=True) == json.dumps(json.loads(stored), sort_keys=True)
