"""What a pass carries from node to node, and what it needs from its worker."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Callable, Coroutine, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, TypeVar

from redraft.graph.parallel import as_setback
from redraft.graph.quarantine import Quarantine
from redraft.llm.congestion import Congestion
from redraft.session.setbacks import Expired, Outage, Suspend
from redraft.session.status import Reason
from redraft.telemetry import within

if TYPE_CHECKING:
    from redraft.context.work import Work
    from redraft.jobs.job import Job
    from redraft.llm.prices import Prices
    from redraft.llm.request import Models
    from redraft.settings import Settings
    from redraft.store.leases import Lease
    from redraft.store.store import Store

T = TypeVar("T")


@dataclass
class Worker:
    """The graph's dependencies. They last as long as the process."""

    jobs: Mapping[str, Job[Any, Any]]
    settings: Settings
    store: Store
    models: Models
    prices: Prices
    on_error: Callable[[Pass, BaseException], None]
    """Told of each exception that a job raises."""
    congestion: Congestion = field(default_factory=Congestion)
    quarantine: Quarantine = field(default_factory=Quarantine)


@dataclass(frozen=True, slots=True)
class Outcome:
    """What Celery and Flower learn of a pass. It holds nothing that a user wrote."""

    summary: str
    raised: bool = False


class Pass:
    """The graph's state. It is never stored."""

    work: Work

    def __init__(self, job: str, lease: Lease, seq: int) -> None:
        self.job, self.lease, self.seq = job, lease, seq
        self.claimed = False
        self.started = time.monotonic()
        self.deadline: float | None = None
        """When the job's code must have given way, on the monotonic clock."""
        self.timed_out = False
        self.span: Any = None
        self._interruption: Suspend | None = None
        self._timeout: asyncio.Timeout | None = None
        self._outlives_max_age = False

    @property
    def elapsed(self) -> float:
        return time.monotonic() - self.started

    def start_clock(self) -> None:
        work = self.work
        left = work.policy.max_age - work.progress.age
        self._outlives_max_age = left < work.policy.timeout and not work.record.status.final
        self.started = time.monotonic()
        self.deadline = self.started + (left if self._outlives_max_age else work.policy.timeout)

    def interrupt(self, why: Suspend) -> None:
        """Stop the job's code, now or when it next starts. Writes to Redis are never cut short."""
        self._interruption = self._interruption or why
        if self._timeout and not self._timeout.expired():
            self._timeout.reschedule(-1)

    async def attempt(self, code: Coroutine[Any, Any, T]) -> T | BaseException:
        """Run a job's code within the pass's time. Gives its value, or the setback that ended it."""
        if self._interruption:
            code.close()
            return self._interruption
        timeout = self._timeout = asyncio.timeout(
            self.deadline and self.deadline - time.monotonic()
        )
        try:
            async with timeout:
                try:
                    with within(self.span):
                        return await code
                except (Exception, Suspend, BaseExceptionGroup) as error:
                    setback = as_setback(error)
                    if timeout.expired():
                        raise TimeoutError from None
                # Parallel calls that are still in flight have been paid for. Let them land.
                await self.work.journal.idle()
                return setback
        except TimeoutError:
            return self._interruption or self._timed_out()
        finally:
            self._timeout = None

    def _timed_out(self) -> BaseException:
        self.timed_out = True
        limit = f"the timeout of {self.work.policy.timeout:g} s"
        if self._outlives_max_age:
            return Expired(Reason.MAX_AGE)
        if self.work.metered and self.work.meter.calling:
            return Outage(
                f"The model did not answer within {limit}. If it is only slow, raise that."
            )
        return TimeoutError(f"The pass ran past {limit}.")
