"""What callers may do to a session between runs. A reviewer's decisions are in review/decisions.py.

Each function takes the record as it was read and gives the change to make, or None when the
request has been carried out before. The store applies it only if the record is still the same.
"""

from __future__ import annotations

from typing import Any

from redraft.core.change import NO_DRAFT, Change, Queue
from redraft.core.decide import go_on, make_move
from redraft.core.errors import Conflict
from redraft.core.plan import Move
from redraft.core.progress import Funds, Progress
from redraft.core.record import Record
from redraft.core.status import Reason, Status

_FAULTS_OF_ALL = (
    Reason.BAD_KEY,
    Reason.QUOTA,
    Reason.BAD_MODEL,
    Reason.NO_PRICE,
    Reason.OUTPUT_LIMIT,
)


def supply(record: Record, draft: str) -> Change:
    """Take the caller's next draft, to be scored in place of a generated one."""
    if record.status is not Status.PAUSED or record.reason is not Reason.CALLER:
        hint = " Pass rerun=True to start afresh." if record.status.final else ""
        raise Conflict(f"Session {record.id} takes no new draft: it is {record.standing}.{hint}")
    return Change(Queue(), progress=_aged(record), supplied=draft)


def move(record: Record, move: Move) -> Change:
    """Make a caller's move on the session's plan."""
    plan, policy = record.plan, record.policy
    if record.status.final:
        raise Conflict(
            f"Session {record.id} is {record.status}. Submit it with rerun=True instead."
        )
    if plan is None or policy is None:
        raise Conflict(f"Session {record.id} has no plan, or has not made it yet.")
    if move.kind == "advance" and record.reason is Reason.MAX_STEPS:
        return Change(Queue())  # it already stands at the next step
    progress = _aged(record)
    plan = make_move(plan, move, progress, record.best_json)
    return go_on(policy, progress, plan.replace(stretch=0))


def reopen(record: Record, overrides: dict[str, Any], *, new_round: bool = True) -> Change | None:
    """Give a finished session another round or, without `new_round`, the attempts that it has left.

    Its best draft stays until a better one comes.
    """
    if not _can_reopen(record):
        return None
    plan = record.plan.onward() if record.plan else None
    if plan and plan.finished:
        return None
    progress = record.progress.new_round(age=0)
    if record.status is Status.REJECTED and progress.interactions:
        # The text that was rejected must not win again.
        *earlier, last = progress.interactions
        last = last.model_copy(update={"before": record.best_draft})
        progress = progress.replace(best=None, interactions=(*earlier, last))
    between_steps = plan != record.plan  # the step that it had recorded last then stands
    if not (new_round or between_steps):
        used = ("attempts", "allowed", "trail", "faults", "repeated")
        progress = progress.replace(**{name: getattr(record.progress, name) for name in used})
    policy, all_overrides = None, None
    if record.policy:
        policy = record.policy.merged(overrides)
    elif overrides:
        all_overrides = {**record.overrides, **overrides}
    return Change(
        Queue(),
        reopens=new_round,
        progress=progress.replace(best=None, feedback=None) if between_steps else progress,
        plan=plan if between_steps else None,
        best=NO_DRAFT if between_steps else None,
        policy=policy,
        overrides=all_overrides,
        checkpoints=record.unscored_checkpoint,
        waited=record.waited_after_a_rerun(),
    )


def _can_reopen(record: Record) -> bool:
    if record.reason in (Reason.APPROVED, Reason.INVALID_INPUT, Reason.CORRUPT):
        return False
    if record.held and record.status is not Status.REJECTED:
        return False
    if record.plan is None and record.decision in ("edit", "approve"):
        return False
    return record.status.final


def try_again(record: Record) -> Change | None:
    """Give a session that has failed, or has waited for a provider in vain, the attempts that it has left."""
    if record.status is Status.FAILED or was_blameless(record):
        return reopen(record, {}, new_round=False)
    return None


def was_blameless(record: Record) -> bool:
    """Whether it ended for a fault of the provider, the account or the workers' settings."""
    if record.status is Status.EXPIRED and record.reason is Reason.MAX_AGE:
        return bool(record.progress.failed_calls or record.progress.aged_until)
    return record.status is Status.FAILED and record.reason in _FAULTS_OF_ALL


def funded(record: Record, funds: Funds) -> Change | None:
    """Let a row go on that gave up for its batch's budget, if that has been raised since."""
    is_at_rest = record.status.final or record.status is Status.PAUSED
    if not (is_at_rest and record.wants_funds(funds)):
        return None
    if record.status.final:
        return reopen(record, {}, new_round=False)
    return Change(Queue(), progress=record.progress.replace(gave_up=None))


def _aged(record: Record) -> Progress:
    """Time spent waiting for a caller counts towards `max_age`. Waiting for a person does not."""
    progress = record.progress
    if record.reason is not Reason.CALLER:
        return progress
    since = record.updated_at.timestamp() if record.updated_at else record.now
    return progress.replace(age=progress.age + record.now - since)
