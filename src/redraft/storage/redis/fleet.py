"""Workers' heartbeats, what they say of their jobs, and the state of the server."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import NamedTuple

from redis.exceptions import ResponseError

from redraft.core.fleet import PRIVATE_QUEUE, WorkerInfo
from redraft.core.job_spec import Description, JobSpec
from redraft.storage.redis.rights import missing_rights
from redraft.storage.redis.scripts import Scalar, ScriptRunner, as_dict, milliseconds

_DUE_KINDS = {"b": "batch", "l": "line", "t": "schedule"}


def pump_errors(flat: Sequence[str]) -> dict[str, str]:
    """The due index's errors, each by what its due entry stands for, such as "batch b-12"."""
    errors = {}
    for entry, message in as_dict(flat).items():
        kind, _, name = entry.partition(":")
        if kind in _DUE_KINDS and name:
            errors[f"{_DUE_KINDS[kind]} {name}"] = message
        else:
            errors[f"session {entry}"] = message
    return errors


class JobWorker(NamedTuple):
    """What a live worker has said of one job."""

    name: str
    spec: JobSpec
    alive_until: float
    """Each heartbeat moves this on."""
    seconds_left: float


class Fleet:
    """What workers announce, and the counts of the whole namespace."""

    def __init__(self, scripts: ScriptRunner) -> None:
        self._scripts = scripts
        self._run = scripts.run

    async def announce(
        self,
        worker: str,
        info: WorkerInfo | None,
        jobs: Mapping[str, Description] | None = None,
        *,
        guest: bool = False,
    ) -> None:
        """Send a worker's heartbeat, perhaps with what it says of its `jobs`. No `info` unlists it."""
        jobs = jobs or {}
        specs = {name: job.spec.model_dump_json() for name, job in jobs.items()}
        taken: set[str] = set()  # a guest's job of the same name may have another type
        if guest and jobs:
            for other in await self.workers():
                if any(not queue.startswith(PRIVATE_QUEUE) for queue in other.queues):
                    taken.update(other.jobs)
        words: list[Scalar] = []
        for name, (spec, posts, draft_schema) in jobs.items():
            if name not in taken:
                words += (name, specs[name], posts, draft_schema, spec.input_type)
        await self._run(
            "fleet/announce",
            worker=worker,
            info=info.model_dump_json() if info else None,
            lease=milliseconds(self._scripts.settings.lease_seconds),
            guest=guest,
            described=json.dumps(specs) if specs else None,
            jobs=words,
        )

    async def draft_schema(self, job: str) -> str:
        """A job's `Description.draft_schema` as the last worker gave it. It is empty if none has."""
        stored, _ = await self._run("fleet/read_jobs", job=job, part="shape")
        return str(stored or "")

    async def input_changed_at(self, job: str) -> float:
        """When a worker last gave the job another type of input than it had. 0 if none has."""
        stored, _ = await self._run("fleet/read_jobs", job=job, part="input")
        return int(stored.partition(" ")[2]) / 1000 if stored else 0

    async def jobs(self) -> list[str]:
        """Every job that a worker has described, or that anything has been submitted to."""
        _, names = await self._run("fleet/read_jobs")
        return sorted({*names})

    async def workers(self) -> list[WorkerInfo]:
        """The live workers, by name."""
        workers, *_ = await self._run("fleet/read")
        found = (WorkerInfo.model_validate_json(each) for each in workers if each)
        return sorted(found, key=lambda worker: worker.name)

    async def specs(self, job: str, queue: str) -> tuple[JobSpec | None, list[JobWorker]]:
        """A job's spec as the last worker gave it, and the live workers that run it from a queue."""
        workers, last, described, now = await self._run("fleet/read", job=job)
        found = []
        for stored, (until, own) in zip(workers, described, strict=True):
            info = WorkerInfo.model_validate_json(stored) if stored else None
            spec = json.loads(own or "{}").get(job)
            if info and spec and queue in info.queues:
                left = (int(until) - now) / 1000
                found.append(
                    JobWorker(info.name, JobSpec.model_validate_json(spec), int(until) / 1000, left)
                )
        return JobSpec.model_validate_json(last) if last else None, found

    async def revoke(self, sign_in_id: str, seconds: float) -> None:
        """Remember for so long that a sign-in has been ended."""
        await self._run("fleet/revoked", sign_in_id=sign_in_id, keep=milliseconds(seconds))

    async def is_revoked(self, sign_in_id: str) -> bool:
        """Whether a sign-in has been ended."""
        return bool(await self._run("fleet/revoked", sign_in_id=sign_in_id))

    async def server(self) -> dict[str, str]:
        """Redis's INFO, the settings that matter, and the user's missing rights."""
        link, settings = self._scripts.link, self._scripts.settings
        facts: dict[str, str] = {}
        with suppress(ResponseError):  # hosted services turn CONFIG off, and fakeredis has no INFO
            info = await link.send(["INFO"])
            facts |= dict(line.split(":", 1) for line in info.splitlines() if ":" in line)
            facts |= as_dict(await link.send(["CONFIG", "GET", "appendfsync"]))
        if missing := await missing_rights(link.address, settings.namespace):
            facts["missing_rights"] = " ".join(missing)
        return facts
