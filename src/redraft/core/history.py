"""What a session was before a rerun or a decision changed it, kept so that it can be put back."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from redraft.core.plan import Plan
from redraft.core.progress import Progress
from redraft.core.status import Reason, Status
from redraft.core.validation import Frozen

SNAPSHOT_FIELDS = (
    *("input", "fingerprint", "status", "reason", "error", "updated", "best", "unscored"),
    *("overrides", "policy", "keep_drafts", "job_version", "stamp", "made", "rescore"),
    *("progress", "plan", "calls", "input_tokens", "output_tokens", "cost"),
    *("lost_calls", "lost_tokens", "lost_cost", "overruns", "trusted", "pictures", "shown"),
    *("tainted", "unpriced_calls", "template", "work_id"),
)
"""The fields of a stored session that make up its result, besides its kept calls."""


class Snapshot(NamedTuple):
    """A row's result as it is stored, whole enough to be put back."""

    fields: Mapping[str, str] = {}
    attempts: Sequence[str] = ()
    drafts: Sequence[str] = ()


class Previous(NamedTuple):
    """A result that a rerun replaces, and a hash of what its drafts were made from."""

    snapshot: Snapshot
    source: str


class Standing(Frozen):
    """Where a row stood before a rerun. It goes back there if the change does not touch it."""

    status: Status
    reason: Reason | None = None
    error: str | None = None
    updated: float | None = None


class Rescore(Frozen):
    """Asks the next run to score the stored drafts again, before it does anything else."""

    was: Standing
    everything: bool = False
    """Run every scorer, and not only those that are new."""
    saved: bool = False
    """The row's result from before has been added to its history."""
    scored_input: Any = None
    """The input that it was scored under, if its old rules have to be told from that."""


class Undo(Frozen):
    """The parts of a session that a decision changes or wipes. Drafts are JSON."""

    was: Standing
    progress: Progress
    plan: Plan | None = None
    best: str | None = None
    drafts: tuple[str, ...] = ()
    calls: int = 0
    """Once a retry has paid for another call, taking it back would throw that away."""
    led_to: Status
    left: str
    """A hash of the session as the decision left it. Once that has changed, it is too late."""
