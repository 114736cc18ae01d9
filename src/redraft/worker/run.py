"""What a run carries from node to node, and what it needs from its worker."""

from __future__ import annotations

import asyncio
import time
import weakref
from collections.abc import Awaitable, Callable, Coroutine, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, TypeVar

from redraft.core.interruptions import Expired, Fenced, Suspend
from redraft.core.status import Reason
from redraft.engine.parallel import as_interruption
from redraft.engine.services import Services
from redraft.jobs.functions import threads
from redraft.telemetry import within
from redraft.worker.logs import current_run
from redraft.worker.quarantine import Quarantine

if TYPE_CHECKING:
    from redraft.engine.state import SessionState
    from redraft.jobs.job import Job
    from redraft.storage.redis.leases import Lease

T = TypeVar("T")


async def _run_agent(*arguments: Any) -> Any:
    from redraft.agents.running import run_agent  # pydantic-ai takes a second to import

    return await run_agent(*arguments)


@dataclass(frozen=True, kw_only=True)
class WorkerServices(Services):
    """The graph's dependencies: the services that a job uses, and those that only a run needs."""

    jobs: Mapping[str, Job[Any, Any]]
    on_error: Callable[[BaseException], None]
    """Told of each exception that a job raises."""
    run_agent: Callable[..., Awaitable[Any]] = _run_agent
    quarantine: Quarantine = field(default_factory=Quarantine)


@dataclass(frozen=True, slots=True)
class RunOutcome:
    """What Celery and Flower learn of a run. It holds nothing that a user wrote."""

    summary: str
    raised: bool = False


class Run:
    """One run of the graph on one session, under one lease. It is the graph's state, never stored."""

    session: SessionState
    """There once the session has been claimed and loaded."""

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
        """Seconds since the run's clock started."""
        return time.monotonic() - self.started

    @property
    def loaded(self) -> bool:
        """Whether `session` is there."""
        return hasattr(self, "session")

    def start_clock(self) -> None:
        """Start the policy's timeout, which ends sooner if the session reaches `max_age` first."""
        self.started, run = time.monotonic(), weakref.proxy(self)
        # Weakly, or the two would be a cycle, and every run would stay until a full collection.
        self.session.restart_timeout = lambda: run.restart_timeout()
        self.restart_timeout()

    def restart_timeout(self) -> None:
        """Give the job's code its whole timeout from now on, within `max_age`."""
        session = self.session
        left = session.policy.max_age - session.progress.age - self.elapsed
        self._outlives_max_age = (
            left < session.policy.time_limit and not session.record.in_post_steps
        )
        seconds = left if self._outlives_max_age else session.policy.time_limit
        self.deadline = time.monotonic() + seconds
        if self._timeout and not (self._timeout.expired() or self._interruption):
            self._timeout.reschedule(asyncio.get_running_loop().time() + seconds)

    def interrupt(self, why: Suspend) -> None:
        """Stop the job's code, now or when it next starts. Writes to Redis are never cut short."""
        if self._interruption is None:
            self._interruption = why
        if self._timeout and not self._timeout.expired():
            self._timeout.reschedule(-1)

    async def run_job_code(self, code: Coroutine[Any, Any, T]) -> T | BaseException:
        """Run a job's code within the run's time. Gives its value, or the interruption that ended it."""
        if self._interruption:
            code.close()
            return self._interruption
        left = None if self.deadline is None else self.deadline - time.monotonic()
        timeout = self._timeout = asyncio.timeout(left)
        try:
            async with timeout:
                try:
                    with within(self.span):
                        return await code
                except (Exception, Suspend, BaseExceptionGroup) as error:
                    interruption = as_interruption(error)
                    if timeout.expired():
                        raise TimeoutError from None
                # Parallel calls that are still in flight have been paid for. Let them land.
                await self.session.checkpoints.idle()
                return interruption
        except TimeoutError:
            self._timeout = None
            return self._interruption or await self._timed_out()
        finally:
            self._timeout = None

    async def _timed_out(self) -> BaseException:
        self.timed_out = True
        if self._outlives_max_age:
            return Expired(Reason.MAX_AGE)
        try:
            interruption = await self.session.calls.timed_out()
        except Fenced as fenced:
            return fenced
        return interruption or TimeoutError(
            f"The attempt ran past the timeout of {self.session.policy.time_limit:g} s."
        )


def lingering() -> set[Run]:
    """The runs that have given up on a plain function, which still runs in its thread."""
    runs = (context.get(current_run) for context in [*threads.abandoned.values()])
    return {run for run in runs if run}
