"""What a schedule is, when it ticks, and how a file of them is read."""

from __future__ import annotations

import tomllib
from datetime import datetime, timedelta
from pathlib import Path
from typing import Any, Literal, Self
from zoneinfo import ZoneInfo

from cronsim import CronSim, CronSimError
from pydantic import ConfigDict, Field, ValidationError, field_validator, model_validator

from redraft.errors import InvalidInput, explain
from redraft.session.frozen import Frozen
from redraft.session.limits import NAME_PATTERN
from redraft.session.policy import Money, Share, Span, Tokens, check_overrides
from redraft.session.status import Status
from redraft.tables.files import checked


class Schedule(Frozen):
    """Runs a `file`, or reprocesses a batch, at each tick of `cron`, and then exports."""

    model_config = ConfigDict(extra="forbid")

    name: str = Field(pattern=f"^{NAME_PATTERN}$")
    cron: str
    timezone: str = "UTC"
    missed: Literal["once", "skip"] = "once"
    file: str | None = None
    job: str = Field("generate", pattern=f"^{NAME_PATTERN}$")
    batch: str | None = None
    key: str | None = None
    breaker: bool = True
    prompt: str | None = None
    checks: dict[str, Any] = Field(default_factory=dict)
    sheet: str | None = None
    delimiter: str | None = None
    encoding: str | None = None
    reprocess: str | None = None
    status: list[Status] = Field(default_factory=list)
    below: Share | None = None
    policy: dict[str, Any] = Field(default_factory=dict)
    budget_tokens: Tokens | None = None
    budget_cost: Money | None = None
    deadline: Span | None = None
    queue: str | None = Field(None, pattern=f"^{NAME_PATTERN}$")
    out: str | None = None
    from_file: bool = False

    @field_validator("policy")
    @classmethod
    def _valid_policy(cls, policy: dict[str, Any]) -> dict[str, Any]:
        return check_overrides(policy)

    @field_validator("checks")
    @classmethod
    def _valid_checks(cls, checks: dict[str, Any]) -> dict[str, Any]:
        return checked(checks)

    @model_validator(mode="after")
    def _complete(self) -> Self:
        if (self.file is None) == (self.reprocess is None):
            raise ValueError("give either a file to run or a batch to reprocess")
        try:
            zone = ZoneInfo(self.timezone)
        except (KeyError, ValueError, OSError):
            raise ValueError(
                f"{self.timezone!r} is not a time zone, such as Europe/Paris"
            ) from None
        try:
            next(CronSim(self.cron, datetime(2024, 1, 1, tzinfo=zone)))
        except (CronSimError, StopIteration) as error:
            raise ValueError(
                f"{self.cron!r} is not a cron expression: {error or 'it never ticks'}"
            ) from None
        return self

    def tick_after(self, moment: float) -> float:
        """As in Debian's cron, a fixed time that the clocks skip or repeat still ticks once."""
        start = datetime.fromtimestamp(moment, ZoneInfo(self.timezone))
        # From inside a repeated hour, cronsim can offer that hour's first passing again.
        return next(t for tick in CronSim(self.cron, start) if (t := tick.timestamp()) > moment)

    def out_at(self, moment: float) -> str | None:
        local = datetime.fromtimestamp(moment, ZoneInfo(self.timezone))
        return self.out and self.out.replace("{date}", f"{local:%Y-%m-%d}").replace(
            "{time}", f"{local:%H%M%S}"
        )


LATE = timedelta(minutes=1)
"""A tick that no worker took up within this time counts as missed."""


def parse_schedule(fields: dict[str, Any], where: str = "The schedule") -> Schedule:
    try:
        return Schedule.model_validate(fields)
    except ValidationError as error:
        raise InvalidInput(f"{where} is not valid: {explain(error)}.") from None


def read_schedules(path: Path) -> list[Schedule]:
    """Each table of the TOML file is a schedule, named by its heading."""
    try:
        tables = tomllib.loads(path.read_text("utf-8-sig"))
    except (OSError, ValueError) as error:
        raise InvalidInput(
            f"Cannot read {path}: {getattr(error, 'strerror', None) or error}."
        ) from None
    for name, fields in tables.items():
        if not isinstance(fields, dict):
            raise InvalidInput(f"{path}: '{name}' must be under a heading, such as [nightly].")
    return [
        parse_schedule(
            fields | {"name": name, "from_file": True}, f"The schedule [{name}] in {path}"
        )
        for name, fields in tables.items()
    ]
