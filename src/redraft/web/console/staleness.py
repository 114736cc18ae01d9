"""Optimistic locks for an operator's buttons: a form carries what its page showed, as `seen`."""

from __future__ import annotations

from typing import Annotated

from fastapi import Form

from redraft.batches.models import BatchStatus
from redraft.core.errors import Conflict
from redraft.core.ids import digest
from redraft.schedules.models import ScheduleStatus

Seen = Annotated[str, Form()]


def of_batch(batch: BatchStatus | None) -> str:
    """It changes with each submit, rerun, pause, resume, cancel and audit, but not as rows finish."""
    if batch is None:
        return "none"
    is_stopped = batch.state == "stopping" or batch.standing == "cancelled"
    return digest(
        repr([batch.started_at, batch.audited_at, batch.paused_by_operator, is_stopped]), 6
    )


def of_schedule(schedule: ScheduleStatus) -> str:
    """It changes with each run. A second pause or resume changes nothing anyway."""
    return schedule.last_session or "none"


def check_unchanged(seen: str, now: str | None, what: str) -> None:
    """Raises `Conflict` if a form was made before a change."""
    if seen and seen != now:
        raise Conflict(
            f"{what} has changed since this page showed it, so nothing was done. Look at it as it is now."
        )
