"""What workers say about themselves and their jobs."""

from __future__ import annotations

import json
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Annotated, Any

from pydantic import ConfigDict, Field, ValidationError
from pydantic_core import to_json

from redraft.session.formats import field_format, stored_fields
from redraft.session.frozen import Frozen
from redraft.session.identity import digest
from redraft.session.policy import Policy

DEFAULT_QUEUE = "default"
PRIVATE_QUEUE = "redraft-run-"
"""Starts the name of a queue that one `redraft run` serves with its own worker."""
INTERNAL_JOB = "redraft."
"""Starts the names of the jobs that redraft runs for itself, such as a schedule's tick."""

# Every stored row carries a hash of these fields, which shape its drafts or its verdict. A change
# to this table, or to its order, would make an upgrade pay for every finished row again.
_STAMPED: dict[str, tuple[str, ...]] = {
    "threshold": (),
    "max_attempts": (),
    "feedback": (),
    "relax": ("step", "floor"),
    "plateau": ("min_gain", "patience"),
    "review_below": (),
    "candidates": (),
    "max_tokens": (),
    "max_cost": (),
}


def is_job_file(job: object) -> bool:
    """Whether what was given as a job is the path of a job file, and not a job's name."""
    return isinstance(job, str) and job.lower().endswith(".toml")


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
        """The hash by which a rerun tells whether a finished row was made by this recipe."""
        policy = self.policy.merged(overrides)
        # Validated again, so that the default 1 and a given 1.0 are written alike.
        fields = Policy.model_validate(policy.model_dump()).model_dump(mode="json")
        stamped = {
            name: {part: fields[name][part] for part in parts}
            if parts and fields[name]
            else fields[name]
            for name, parts in _STAMPED.items()
        }
        models = policy.models or (self.model,)
        return digest(f"{self.version}|{models}|{self.judge_model}|{to_json(stamped).decode()}", 8)

    def stored(self) -> str:
        """The recipe as JSON that producers of every release can read.

        Format 1 refuses a policy with anything that it does not know, so that stands beside it.
        """
        policy = stored_fields(self.policy)
        later = {
            name: policy.pop(name) for name in list(policy) if field_format(self.policy, name) > 1
        }
        fields = (
            stored_fields(self) | {"policy": policy} | ({"later_policy": later} if later else {})
        )
        return to_json(fields).decode()

    @classmethod
    def read(cls, stored: str) -> Recipe:
        """The reverse of `stored`, without whatever only a newer release knows."""
        fields = json.loads(stored)
        for name, value in fields.pop("later_policy", {}).items():
            with suppress(ValidationError):
                Policy.model_validate({name: value}, extra="ignore")
                fields["policy"][name] = value
        return cls.model_validate(fields, extra="ignore")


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
    """Stored sessions by status."""
    wrapping: int
    """Finished sessions whose post steps have yet to end."""
    queues: list[QueueInfo]
    workers: list[WorkerInfo]
    stalled: int
    """Sessions that are a minute overdue, or queued where no live worker listens."""
    counters: dict[str, float]
    """Running totals, named `what` or `what:job` or `what:job:label`."""
    pump_errors: dict[str, str] = Field(default_factory=dict)
    """What has come due but cannot be carried out, such as "batch b-12", with Redis's error."""

    def total(self, what: str, label: str | None = None) -> float:
        """The sum of a counter over all jobs, for one label or for all."""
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
