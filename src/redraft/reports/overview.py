"""The whole namespace at a glance: sessions, queues, workers and running totals."""

from __future__ import annotations

from typing import Any

from pydantic import Field

from redraft.core.attempt import NANO, Usage
from redraft.core.fleet import WorkerInfo
from redraft.core.status import Status
from redraft.core.validation import Frozen
from redraft.delivery.rules import Dispatch, ProviderBatch
from redraft.storage.counters import OF_DELIVERIES
from redraft.storage.redis.fleet import pump_errors
from redraft.storage.redis.scripts import as_dict
from redraft.storage.store import Store

_NO_TOTALS = ("pumped_at", "leases_from", "roomy_until", "turn", "shared", "backlog")


class QueueInfo(Frozen):
    """One queue: how many sessions wait only for a worker, and the seconds that the oldest has waited."""

    name: str
    depth: int
    oldest_wait: float


class Overview(Frozen):
    """The whole namespace at a glance."""

    sessions: dict[str, int]
    """Stored sessions by status, as `list` gives them: schedules' runs and removed rows too."""
    rows: dict[str, int] = Field(default_factory=dict)
    """The present rows of all batches, by status."""
    wrapping: int
    """Sessions whose post steps have yet to end, and are not behind."""
    behind: int = 0
    """Sessions whose post steps keep failing, and are still being tried."""
    undelivered: int = 0
    """Sessions whose post steps have given up."""
    queues: list[QueueInfo]
    workers: list[WorkerInfo]
    stalled: int
    """Sessions that are a minute overdue, or queued where no live worker listens."""
    counters: dict[str, float]
    """Running totals, named `what` or `what:job` or `what:job:label`. A rerun counts again."""
    pump_errors: dict[str, str] = Field(default_factory=dict)
    """What has come due but cannot be carried out, such as "batch b-12", with Redis's error."""
    database_problem: str | None = None
    """Why the database takes no results at present. They collect in Redis meanwhile."""
    at_provider: list[ProviderBatch] = Field(default_factory=list)
    """The provider batches that have yet to be collected, the oldest first."""

    def total(self, what: str, label: str | None = None) -> float:
        """The sum of a counter over all jobs, for one label or for all."""
        return sum(
            value
            for name, value in self.counters.items()
            if name.split(":")[0] == what and (label is None or name.endswith(f":{label}"))
        )

    @property
    def usage(self) -> Usage:
        """The calls of all jobs."""
        counts = ("calls", "unpriced_calls", "input_tokens", "output_tokens")
        return Usage(
            cost=self.total("cost") / NANO, **{name: int(self.total(name)) for name in counts}
        )


async def read_overview(store: Store) -> Overview:
    """The namespace at a glance."""
    statuses = [status.value for status in Status]
    workers = await store.fleet.workers()
    served = {queue for worker in workers for queue in worker.queues}
    stats, problem, waits, overdue, failing, owners, rows = await store.scripts.run(
        "reports/read_overview", statuses=statuses, served=sorted(served)
    )
    counters = {
        name: float(value)
        for name, value in as_dict(stats).items()
        if name.partition(":")[0] not in _NO_TOTALS
    }
    sessions = {name: max(0, int(counters.pop(f"sessions:{name}", 0))) for name in statuses}
    deliveries: dict[str, Any] = {
        name: max(0, int(counters.pop(name, 0))) for name in OF_DELIVERIES
    }
    queues = [
        QueueInfo(
            name=name,
            depth=sum(depth for queue, depth, _ in waits if queue == name),
            oldest_wait=max((ms / 1000 for queue, _, ms in waits if queue == name), default=0),
        )
        for name in sorted(served | {queue for queue, _, _ in waits})
    ]
    return Overview(
        sessions=sessions,
        rows=dict(zip(statuses, rows, strict=True)),
        **deliveries,
        queues=queues,
        workers=workers,
        stalled=overdue + sum(queue.depth for queue in queues if queue.name not in served),
        counters=counters,
        database_problem=problem,
        pump_errors=pump_errors(failing),
        at_provider=sorted(
            (each for state in owners for each in Dispatch.model_validate_json(state).shown),
            key=lambda each: each.since,
        ),
    )
