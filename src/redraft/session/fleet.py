"""What workers say about themselves and their jobs."""

from __future__ import annotations

from collections.abc import Iterable
from pathlib import PurePath
from typing import Annotated

from pydantic import ConfigDict, Field

from redraft.session.attempt import NANO, Usage
from redraft.session.dispatch import ProviderBatch
from redraft.session.frozen import Frozen

DEFAULT_QUEUE = "default"
PRIVATE_QUEUE = "redraft-run-"
"""Starts the name of a queue that one `redraft run`, `app.run` or `app.map` serves by itself."""
INTERNAL_JOB = "redraft."
"""Starts the names of the jobs that redraft runs for itself, such as a schedule's tick."""


def is_job_file(job: object) -> bool:
    """Whether what was given as a job is the path of a job file, and not a job's name."""
    return isinstance(job, str | PurePath) and str(job).lower().endswith(".toml")


def job_names(names: Iterable[str]) -> str:
    """The jobs as a message lists them: sorted, and without the internal ones."""
    return ", ".join(sorted({name for name in names if not name.startswith(INTERNAL_JOB)}))


class WorkerInfo(Frozen):
    """One live worker process."""

    name: str
    jobs: list[str]
    queues: list[str]
    concurrency: int
    active: int = 0


class QueueInfo(Frozen):
    """One queue: how many sessions are ready in it, and the seconds that the oldest has waited."""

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
    """Finished sessions whose post steps have yet to end."""
    queues: list[QueueInfo]
    workers: list[WorkerInfo]
    stalled: int
    """Sessions that are a minute overdue, or queued where no live worker listens."""
    counters: dict[str, float]
    """Running totals, named `what` or `what:job` or `what:job:label`. A rerun counts again."""
    pump_errors: dict[str, str] = Field(default_factory=dict)
    """What has come due but cannot be carried out, such as "batch b-12", with Redis's error."""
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


Positive = Annotated[float, Field(gt=0)]


class RateLimit(Frozen):
    """The most that the whole fleet may ask of one model."""

    model_config = ConfigDict(extra="forbid")

    requests_per_minute: Positive | None = None
    tokens_per_minute: Positive | None = None
    in_flight: Annotated[int, Field(gt=0)] | None = None


class Price(Frozen):
    """US dollars for a million tokens. Cached input costs what other input does, unless it has a price."""

    model_config = ConfigDict(extra="forbid")

    input: Annotated[float, Field(ge=0)]
    output: Annotated[float, Field(ge=0)]
    cache_read: Annotated[float, Field(ge=0)] | None = None
    cache_write: Annotated[float, Field(ge=0)] | None = None


def lack_of_workers(queue: str, workers: Iterable[WorkerInfo]) -> str:
    """That no worker serves a queue, and what to do. It is empty if one does."""
    if any(queue in worker.queues for worker in workers):
        return ""
    if queue.startswith(PRIVATE_QUEUE):
        return (
            "No worker serves its queue, which is that of an `app.run`, `app.map` or `redraft run` "
            "that has stopped. Run that again."
        )
    flag = f" --queues {queue}" * (queue != DEFAULT_QUEUE)
    return f"No worker serves the queue '{queue}'. Start one: redraft worker{flag}"
