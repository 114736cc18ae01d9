"""The names of queues and jobs, and what workers say about themselves."""

from __future__ import annotations

from collections.abc import Iterable
from pathlib import PurePath

from redraft.core.validation import Frozen

DEFAULT_QUEUE = "default"
PRIVATE_QUEUE = "redraft-run-"
"""Starts the name of a queue that one `redraft run`, `app.run` or `app.map` serves by itself."""
INTERNAL_JOB = "redraft."
"""Starts the names of the jobs that redraft runs for itself, such as a schedule's tick."""
PIPELINE_JOB = f"{INTERNAL_JOB}pipeline"
"""The job of a pipeline's row. It calls no model, and only starts and gathers the row's stages."""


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


def lack_of_workers(queue: str, workers: Iterable[WorkerInfo]) -> str:
    """That no worker serves a queue, and what to do. It is empty if one does."""
    if any(queue in worker.queues for worker in workers):
        return ""
    if queue.startswith(PRIVATE_QUEUE):
        return (
            "No worker serves its queue, which is that of an `app.run`, `app.map` or `redraft run` "
            "that has stopped. Run that again."
        )
    flag = f" --queues {queue}" if queue != DEFAULT_QUEUE else ""
    return f"No worker serves the queue '{queue}'. Start one: redraft worker{flag}"
