"""What a schedule is, and when it ticks."""

from __future__ import annotations

import os
import re
from datetime import UTC, datetime
from typing import Any, Literal, Self
from zoneinfo import ZoneInfo

from cronsim import CronSim, CronSimError
from pydantic import Field, ValidationError, field_validator, model_validator

from redraft.batches.models import BatchStanding, standing_at_end
from redraft.batches.options import StandingOptions
from redraft.checks.spec import valid_checks
from redraft.core.errors import InvalidInput, explain
from redraft.core.fleet import INTERNAL_JOB, is_job_file
from redraft.core.policy import Share, Span, check_overrides
from redraft.core.result import Result
from redraft.core.status import Status
from redraft.core.validation import Frozen, Name

TICK_JOB = f"{INTERNAL_JOB}schedule"
"""The job that carries out one tick of a schedule."""
_OF_A_BATCH = (
    "batch",
    "key",
    "out",
    "budget_tokens",
    "budget_cost",
    "deadline",
    "append",
    "where",
    "target",
)
_NAMED_CRONS = {
    "@hourly": "0 * * * *",
    "@daily": "0 0 * * *",
    "@midnight": "0 0 * * *",
    "@weekly": "0 0 * * 0",
    "@monthly": "0 0 1 * *",
    "@yearly": "0 0 1 1 *",
    "@annually": "0 0 1 1 *",
}
_DAILY_WITH_A_FIELD_TOO_MANY = re.compile(r"(\d+ (?:(?:[01]?\d|2[0-3])\b,?)+ \* \S+ \S+) \*")


class Schedule(StandingOptions):
    """At each tick of `cron`: runs a `file`, the `rows` of a function or one `input`, or reprocesses a batch."""

    name: Name
    cron: str
    timezone: str = "UTC"
    missed: Literal["once", "skip"] = "once"
    file: str | None = None
    rows: str | None = None
    input: Any = None
    job: Name = "generate"
    job_file: str | None = None
    batch: str | None = None
    key: str | None = None
    prompt: str | None = None
    images: tuple[str, ...] = ()
    checks: dict[str, Any] = Field(default_factory=dict)
    sheet: str | None = None
    delimiter: str | None = None
    encoding: str | None = None
    reprocess: str | None = None
    status: list[Status] = Field(default_factory=list)
    below: Share | None = None
    policy: dict[str, Any] = Field(default_factory=dict)
    deadline: Span | None = None
    out: str | None = None
    from_file: bool = False

    @model_validator(mode="before")
    @classmethod
    def _job_may_be_a_file(cls, fields: Any) -> Any:
        if isinstance(fields, dict) and is_job_file(job := fields.get("job")):
            return fields | {"job": "generate", "job_file": job}
        return fields

    @field_validator("policy")
    @classmethod
    def _valid_policy(cls, policy: dict[str, Any]) -> dict[str, Any]:
        return check_overrides(policy)

    @field_validator("checks")
    @classmethod
    def _valid_checks(cls, checks: dict[str, Any]) -> dict[str, Any]:
        return valid_checks(checks)

    @model_validator(mode="after")
    def _complete(self) -> Self:
        given = (self.file, self.rows, self.input, self.reprocess)
        if sum(each is not None for each in given) != 1:
            raise ValueError(
                "give one of: a file to run, a function's rows, an input, or a batch to reprocess"
            )
        if self.rows is not None and not re.fullmatch(r"[\w.]+:[\w.]+", self.rows):
            raise ValueError("rows must name a function, as in 'shop.jobs:products'")
        if self.input is not None:
            unused = [name for name in _OF_A_BATCH if getattr(self, name)]
            if unused:
                raise ValueError(f"{unused[0]} is for a batch, and an input is one session")
        try:
            zone = ZoneInfo(self.timezone)
        except (KeyError, ValueError, OSError):
            raise ValueError(
                f"{self.timezone!r} is not a time zone, such as Europe/Paris"
            ) from None
        try:
            next(CronSim(self.cron, datetime(2024, 1, 1, tzinfo=zone)))
        except CronSimError as error:
            raise ValueError(f"{self.cron!r} is not a cron expression: {error}") from None
        except StopIteration:
            raise ValueError(f"{self.cron!r} is not a cron expression: it never ticks") from None
        return self

    @property
    def batch_name(self) -> str:
        """The batch that its ticks run."""
        if self.file:
            return self.batch or os.path.realpath(self.file)
        return self.reprocess or self.batch or self.name

    @property
    def subject(self) -> str:
        """What it runs, for a listing."""
        return self.file or self.rows or self.reprocess or self.job

    def tick_after(self, moment: float) -> float:
        """The time of the first tick after `moment`.

        As in Debian's cron, a fixed time that the clocks skip or repeat still ticks once.
        """
        start = datetime.fromtimestamp(moment, ZoneInfo(self.timezone))
        # From inside a repeated hour, cronsim can offer that hour's first passing again.
        ticks = (each.timestamp() for each in CronSim(self.cron, start))
        return next(tick for tick in ticks if tick > moment)

    def batch_options(self) -> dict[str, Any]:
        """What each tick submits its rows with."""
        options = {name: getattr(self, name) for name in StandingOptions.model_fields}
        return options | {
            "name": self.batch if self.file else self.batch_name,
            "key": self.key or "id",
        }

    def out_at(self, moment: float) -> str | None:
        """The path that the tick at `moment` exports to."""
        if not self.out:
            return None
        local = datetime.fromtimestamp(moment, ZoneInfo(self.timezone))
        return self.out.replace("{date}", f"{local:%Y-%m-%d}").replace("{time}", f"{local:%H%M%S}")


class ScheduleRun(Frozen):
    """One run of a schedule. `rows` are its batch's as it left them, by status."""

    session_id: str
    at: datetime
    standing: BatchStanding
    error: str | None = None
    rows: dict[Status, int] = Field(default_factory=dict)
    out: str | None = None

    @classmethod
    def of(cls, run: Result) -> ScheduleRun:
        """From the result of a tick's session."""
        output = run.output if run.passed and isinstance(run.output, dict) else {}
        rows = {Status(name): count for name, count in output.get("rows", {}).items()}
        standing: BatchStanding = "running"
        if run.passed:
            standing = standing_at_end(rows)
        elif run.status is Status.CANCELLED:
            standing = "cancelled"
        elif run.done:
            standing = "failed"
        return cls(
            session_id=run.session_id,
            at=run.created_at or datetime.fromtimestamp(0, UTC),
            standing=standing,
            error=run.error if run.done else None,
            rows=rows,
            out=output.get("out"),
        )


class ScheduleStatus(Schedule):
    """A stored schedule, with its next tick and its latest runs."""

    next_tick: datetime | None
    """None while it is paused."""
    paused: bool = False
    last_session: str | None = None
    last_status: Status | None = None
    runs: list[ScheduleRun] = Field(default_factory=list)
    """The latest first, as far as their results have not expired."""


class Tick(Frozen):
    """The input of the session that carries out a schedule once."""

    schedule: Schedule
    time: float


def parse_schedule(fields: dict[str, Any], where: str = "The schedule") -> Schedule:
    """A schedule from a user's fields. A bad one raises `InvalidInput`, which names `where`."""
    if named := _NAMED_CRONS.get(str(fields.get("cron")).strip().lower()):
        fields = fields | {"cron": named}
    try:
        return Schedule.model_validate(fields)
    except ValidationError as error:
        raise InvalidInput(f"{where} is not valid: {explain(error)}.") from None


def cron_warning(cron: str) -> str | None:
    """Why an expression may tick more often than its writer meant. Of six fields, seconds are the first."""
    daily = _DAILY_WITH_A_FIELD_TOO_MANY.fullmatch(" ".join(cron.split()))
    if not daily:
        return None
    return (
        f"{cron!r} has six fields, so it ticks every hour. "
        f"Write '{daily[0].partition(' ')[2]}' for that, or '{daily[1]}' to tick by the day."
    )
