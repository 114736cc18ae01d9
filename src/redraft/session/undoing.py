"""Keeps what a person's decision replaces, and tells whether it can still be taken back."""

from __future__ import annotations

from redraft.session.change import Change
from redraft.session.identity import digest
from redraft.session.record import Record
from redraft.session.status import Status
from redraft.session.undo import Undo

_DRAFTS_KEPT = 10


def undo_for(record: Record, decision: Change) -> Undo:
    """What to store with a decision on this record."""
    return Undo(
        was=record.stands,
        progress=record.progress.replace(interactions=(), undone=()),
        plan=record.plan,
        best=record.best_json,
        drafts=tuple(record.edition.drafts[-_DRAFTS_KEPT:]),
        calls=record.usage.calls,
        led_to=decision.to.status,
        left=_mark(record, decision),
    )


def possible_undo(record: Record) -> Undo | None:
    """What would take the last decision back, unless the session has moved on since."""
    if (undo := record.undo) is None:
        return None
    status = record.status
    stands = status is undo.led_to if undo.led_to.final else not status.final
    may_be_acting = status is Status.RUNNING and record.plan and record.plan.has_effect
    has_paid = not status.final and record.usage.calls > undo.calls
    return (
        undo if stands and not (may_be_acting or has_paid) and undo.left == _mark(record) else None
    )


def _mark(record: Record, change: Change | None = None) -> str:
    """A hash of a session's input, its rules and its work: as they are, or after `change`."""
    progress = (change and change.progress) or record.progress
    plan = (change and change.plan) or record.plan
    best = change.best if change and change.best is not None else record.best_json
    steps = plan and ([(each.state, each.output) for each in plan.steps], plan.unapplied)
    rules = record.fingerprint, record.supplied, record.stamp, record.edition.fields.get("made")
    work = best or None, steps, record.attempt_count, len(progress.interactions)
    return digest(repr([rules, work]), 6)
