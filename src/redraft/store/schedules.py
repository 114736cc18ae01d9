"""Stored schedules and their ticks."""

from __future__ import annotations

import json
from typing import NamedTuple

from redraft.session.formats import FORMAT
from redraft.session.schedule import Schedule, read_schedule
from redraft.store.runner import ScriptRunner
from redraft.store.scripts import as_dict, milliseconds


class StoredSchedule(NamedTuple):
    """A schedule as Redis holds it, with its next tick and its last run."""

    definition: str
    next_tick: float
    last_session: str | None

    @property
    def schedule(self) -> Schedule:
        """The definition. It is parsed only now, so that a damaged one troubles no other."""
        return read_schedule(self.definition)

    @property
    def newer(self) -> bool:
        """Whether only a newer release can carry it out."""
        return bool(json.loads(self.definition).get("format", 1) > FORMAT)


class Schedules:
    """The scripts in lua/schedule/."""

    def __init__(self, scripts: ScriptRunner) -> None:
        self._run = scripts.run

    async def read(self) -> tuple[float, dict[str, StoredSchedule]]:
        """Redis's clock, and every schedule by name."""
        now, definitions, ticks = await self._run("schedule/read")
        found, ticks = {}, as_dict(ticks)
        for name, definition in sorted(as_dict(definitions).items()):
            next_tick, _, last = ticks[name].partition(" ")
            found[name] = StoredSchedule(definition, int(next_tick) / 1000, last or None)
        return now / 1000, found

    async def put(self, schedule: Schedule, first_tick: float) -> None:
        """Store a schedule. Storing the same one again leaves its next tick alone."""
        definition, first = (
            schedule.stored(),
            milliseconds(first_tick),
        )
        await self._run("schedule/put", name=schedule.name, definition=definition, next=first)

    async def remove(self, name: str) -> bool:
        """Remove a schedule. False if there was none."""
        return bool(await self._run("schedule/put", name=name))

    async def advance(self, name: str, tick: float, next_tick: float, session: str | None) -> None:
        """Move a schedule on from `tick`, unless another worker has."""
        times = {"from": milliseconds(tick), "next": milliseconds(next_tick)}
        await self._run("schedule/advance", name=name, session=session, **times)
