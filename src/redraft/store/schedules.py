"""Stored schedules and their ticks."""

from __future__ import annotations

from typing import NamedTuple

from redraft.session.schedule import Schedule
from redraft.store.runner import ScriptRunner
from redraft.store.scripts import as_dict, milliseconds


class StoredSchedule(NamedTuple):
    """A schedule as Redis holds it: its definition as JSON, its next tick and its last run."""

    definition: str
    next_tick: float
    last_session: str | None

    @property
    def schedule(self) -> Schedule:
        """The definition, parsed."""
        return Schedule.model_validate_json(self.definition)


class Schedules:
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
            schedule.model_dump_json(exclude_defaults=True),
            milliseconds(first_tick),
        )
        await self._run("schedule/put", name=schedule.name, definition=definition, next=first)

    async def remove(self, name: str) -> bool:
        return bool(await self._run("schedule/put", name=name))

    async def advance(self, name: str, tick: float, next_tick: float, session: str | None) -> None:
        times = {"from": milliseconds(tick), "next": milliseconds(next_tick)}
        await self._run("schedule/advance", name=name, session=session, **times)
