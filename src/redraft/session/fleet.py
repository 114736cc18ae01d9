"""What workers say about themselves and their jobs."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Annotated, Any

from pydantic import ConfigDict, Field

from redraft.session.frozen import Frozen
from redraft.session.identity import digest
from redraft.session.policy import Policy

DEFAULT_QUEUE = "default"
PRIVATE_QUEUE = "redraft-run-"
"""Starts the name of a queue that one `redraft run` serves with its own worker."""
INTERNAL_JOB = "redraft."
"""Starts the names of the jobs that redraft runs for itself, such as a schedule's tick."""

# These shape the drafts or the verdict. The other fields only shape the timing. Stored rows
# carry a hash of them, so a field that is added here must leave that hash alone at its default.
_SHAPES_THE_RESULT = {
    "threshold",
    "max_attempts",
    "feedback",
    "relax",
    "plateau",
    "review_below",
    "candidates",
    "max_tokens",
    "max_cost",
}


def job_names(names: Iterable[str]) -> str:
    """The jobs as a message lists them: sorted, and without the internal ones."""
    return ", ".join(sorted({name for name in names if not name.startswith(INTERNAL_JOB)}))


class Recipe(Frozen):
    """What, besides its input, decides a session's result."""

    version: str
    policy: Policy
    model: str | None = None
    judge_model: str | None = None

    def stamp(self, overrides: Mapping[str, Any]) -> str:
        policy = self.policy.merged(overrides)
        # Through JSON and back, so that the default 1 and a given 1.0 are written alike.
        policy = Policy.model_validate_json(policy.model_dump_json())
        shaping = policy.model_dump_json(include=_SHAPES_THE_RESULT)
        models = policy.models or (self.model,)
        return digest(f"{self.version}|{models}|{self.judge_model}|{shaping}", 8)


class WorkerInfo(Frozen):
    """One live worker process."""

    name: str
    jobs: list[str]
    queues: list[str]
    concurrency: int
    active: int = 0


class QueueInfo(Frozen):
    name: str
    depth: int
    oldest_wait: float


class Overview(Frozen):
    """The whole namespace at a glance."""

    sessions: dict[str, int]
    """Stored sessions by status."""
    wrapping: int
    """Finished sessions whose post steps have yet to end."""
    queues: list[QueueInfo]
    workers: list[WorkerInfo]
    stalled: int
    """Sessions that are a minute overdue, or queued where no live worker listens."""
    counters: dict[str, float]
    """Running totals, named `what` or `what:job` or `what:job:label`."""

    def total(self, what: str, label: str | None = None) -> float:
        return sum(
            value
            for name, value in self.counters.items()
            if name.split(":")[0] == what and (label is None or name.endswith(f":{label}"))
        )


Positive = Annotated[float, Field(gt=0)]


class RateLimit(Frozen):
    """The most that the whole fleet may ask of one model."""

    model_config = ConfigDict(extra="forbid")

    requests_per_minute: Positive | None = None
    tokens_per_minute: Positive | None = None
    in_flight: Annotated[int, Field(gt=0)] | None = None


class Price(Frozen):
    """US dollars for a million tokens."""

    model_config = ConfigDict(extra="forbid")

    input: Annotated[float, Field(ge=0)]
    output: Annotated[float, Field(ge=0)]
