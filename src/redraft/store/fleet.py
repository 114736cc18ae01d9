"""Workers' heartbeats, and the state of the whole namespace."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import NamedTuple

from redis.exceptions import ResponseError

from redraft.errors import Unavailable
from redraft.session.dispatch import Dispatch
from redraft.session.fleet import PRIVATE_QUEUE, Overview, QueueInfo, WorkerInfo
from redraft.session.recipe import Description, Recipe
from redraft.session.shape import Shape
from redraft.session.status import Status
from redraft.store.connection.rights import missing_rights
from redraft.store.runner import ScriptRunner
from redraft.store.scripts import as_dict, milliseconds

_NO_TOTALS = ("pumped_at", "leases_from", "roomy_until", "turn", "shared", "backlog", "size")
_DUE_KINDS = {"b": "batch", "l": "line", "t": "schedule"}


def pump_errors(flat: Sequence[str]) -> dict[str, str]:
    """The pump's errors, each by what its due entry stands for, such as "batch b-12"."""
    errors = {}
    for entry, message in as_dict(flat).items():
        kind, _, name = entry.partition(":")
        errors[
            f"{_DUE_KINDS[kind]} {name}" if kind in _DUE_KINDS and name else f"session {entry}"
        ] = message
    return errors


class JobWorker(NamedTuple):
    """What a live worker has said of one job."""

    name: str
    recipe: Recipe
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
        """Send a worker's heartbeat, perhaps with what it says of its `jobs`. No `info` is a farewell."""
        recipes = {name: job.recipe.model_dump_json() for name, job in (jobs or {}).items()}
        others = await self.workers() if guest and jobs else ()
        of_fleet = (w for w in others if any(not q.startswith(PRIVATE_QUEUE) for q in w.queues))
        taken = {job for worker in of_fleet for job in worker.jobs}
        await self._run(
            "fleet/announce",
            worker=worker,
            info=info.model_dump_json() if info else None,
            lease=milliseconds(self._scripts.settings.lease_seconds),
            guest=guest,
            described=json.dumps(recipes) if recipes else None,
            jobs=[
                word
                for name, (_, posts, shape) in (jobs or {}).items()
                if name not in taken  # a guest's job of the same name may have another type
                for word in (
                    name,
                    recipes[name],
                    int(posts),
                    shape.model_dump_json(exclude_defaults=True) if shape else "",
                )
            ],
        )

    async def shape(self, job: str) -> Shape | None:
        """A job's shape as the last worker gave it, or None if none has."""
        stored, _ = await self._run("fleet/read_jobs", job=job)
        return Shape.model_validate_json(stored) if stored else None

    async def jobs(self) -> list[str]:
        """Every job that a worker has described, or that anything has been submitted to."""
        _, names = await self._run("fleet/read_jobs")
        return sorted({*names})

    async def workers(self) -> list[WorkerInfo]:
        """The live workers, by name."""
        workers, *_ = await self._run("fleet/read")
        found = (WorkerInfo.model_validate_json(each) for each in workers if each)
        return sorted(found, key=lambda worker: worker.name)

    async def recipes(self, job: str, queue: str) -> tuple[Recipe | None, list[JobWorker]]:
        """A job's recipe as the last worker gave it, and the live workers that run it from a queue."""
        workers, last, described, now = await self._run("fleet/read", job=job)
        found = []
        for stored, (until, own) in zip(workers, described, strict=True):
            info = WorkerInfo.model_validate_json(stored) if stored else None
            recipe = json.loads(own or "{}").get(job)
            if info and recipe and queue in info.queues:
                left = (int(until) - now) / 1000
                found.append(JobWorker(info.name, Recipe.read(recipe), int(until) / 1000, left))
        return Recipe.read(last) if last else None, found

    async def overview(self) -> Overview:
        """The namespace at a glance."""
        statuses = [status.value for status in Status]
        stats, indexes, lanes, overdue, failing, owners, rows = await self._run(
            "fleet/read_overview", statuses=statuses
        )
        workers = await self.workers()
        counters = {
            name: float(value)
            for name, value in as_dict(stats).items()
            if name.partition(":")[0] not in _NO_TOTALS
        }
        sessions = {name: int(size) for name, size in as_dict(indexes).items()}
        for name in ("running", "waiting"):
            sessions[name] = max(0, int(counters.pop(name, 0)))
        sessions["queued"] = max(0, sessions["open"] - sessions["running"] - sessions["waiting"])
        served = {queue for worker in workers for queue in worker.queues}
        queues = [
            QueueInfo(
                name=name,
                depth=sum(depth for queue, depth, _ in lanes if queue == name),
                oldest_wait=max((ms / 1000 for queue, _, ms in lanes if queue == name), default=0),
            )
            for name in sorted(served | {lane[0] for lane in lanes})
        ]
        return Overview(
            sessions={status.value: sessions[status] for status in Status},
            rows=dict(zip(statuses, rows, strict=True)),
            wrapping=max(0, int(counters.pop("wrapping", 0))),
            queues=queues,
            workers=workers,
            stalled=overdue + sum(queue.depth for queue in queues if queue.name not in served),
            counters=counters,
            pump_errors=pump_errors(failing),
            at_provider=sorted(
                (each for state in owners for each in Dispatch.model_validate_json(state).shown),
                key=lambda each: each.since,
            ),
        )

    async def revoke(self, ticket: str, seconds: float) -> None:
        """Remember for so long that a sign-in has been ended."""
        await self._run("fleet/revoked", ticket=ticket, keep=milliseconds(seconds))

    async def is_revoked(self, ticket: str) -> bool:
        """Whether a sign-in has been ended."""
        return bool(await self._run("fleet/revoked", ticket=ticket))

    async def server(self) -> dict[str, str]:
        """Redis's INFO, the settings that matter, the user's missing rights and the room for rows."""
        link, settings = self._scripts.link, self._scripts.settings
        facts: dict[str, str] = {}
        with suppress(ResponseError):  # hosted services turn CONFIG off, and fakeredis has no INFO
            info = await link.send(["INFO"])
            facts |= dict(line.split(":", 1) for line in info.splitlines() if ":" in line)
            facts |= as_dict(await link.send(["CONFIG", "GET", "appendfsync"]))
        if missing := await missing_rights(link.address, settings.namespace):
            facts["missing_rights"] = " ".join(missing)
        with suppress(Unavailable):
            if room := await self._run("fleet/read_room", high_water=settings.memory_high_water):
                facts |= {"rows_that_fit": str(room[0]), "bytes_per_row": str(room[1])}
        return facts
