"""What all of a job's functions share during one pass."""

from __future__ import annotations

import time
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any

from redraft.context.meter import Meter
from redraft.session.attempt import Usage
from redraft.session.record import policy_fields

if TYPE_CHECKING:
    from redraft.context.conversation import StepOutput
    from redraft.context.journal import Journal
    from redraft.jobs.job import Job
    from redraft.llm.congestion import Congestion
    from redraft.llm.prices import Prices
    from redraft.llm.request import Message, Models
    from redraft.session.plan import Plan
    from redraft.session.policy import Policy
    from redraft.session.progress import Progress
    from redraft.session.record import Record
    from redraft.settings import Settings
    from redraft.store.leases import Lease, Leases


@dataclass
class Work:
    job: Job[Any, Any]
    record: Record
    policy: Policy
    progress: Progress
    plan: Plan | None
    journal: Journal
    settings: Settings
    models: Models
    prices: Prices
    congestion: Congestion
    leases: Leases
    lease: Lease
    input: Any = None
    findings: Any = None
    steps: dict[str, StepOutput] = field(default_factory=dict)
    messages: list[Message] = field(default_factory=list)
    """The generator's conversation, kept for the console."""

    loaded: float = field(default_factory=time.monotonic)

    @property
    def now(self) -> float:
        """Redis's clock, carried forward from the claim."""
        return self.record.now + time.monotonic() - self.loaded

    @cached_property
    def meter(self) -> Meter:
        return Meter(self)

    @property
    def metered(self) -> bool:
        return "meter" in self.__dict__

    @property
    def usage(self) -> Usage:
        """The whole session's, up to now."""
        return self.record.usage + self.meter.used if self.metered else self.record.usage

    def first_pass_fields(self) -> dict[str, str]:
        """What a session's first pass fixes for good: its policy and, for a row, its recipe."""
        if self.record.policy:
            return {}
        fields = policy_fields(self.policy)
        if "batch" in self.record.fields:
            fields["stamp"] = self.job.recipe(self.settings).stamp(
                self.record.json("overrides") or {}
            )
        return fields

    def event(self, type: str, name: str, **more: Any) -> dict[str, Any]:
        number = None if self.record.status.final else self.progress.total + 1
        return {"type": type, "name": name, "attempt": number, **more}
