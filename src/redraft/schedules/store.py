"""Stored schedules and their ticks."""

from __future__ import annotations

from typing import NamedTuple

from redraft.schedules.models import Schedule
from redraft.storage.redis.scripts import as_dict, milliseconds
from redraft.storage.store import Store

NEVER = 200_000_000_000
_MOST_RUNS = 20


class StoredSchedule(NamedTuple):
    """A schedule as Redis holds it, with its next tick and its last run."""

    definition: str
    next_tick: float
    last_session: str | None
    runs: tuple[str, ...] = ()
    """The sessions of its latest runs, the last first."""

    @property
    def paused(self) -> bool:
        """A paused schedule's next tick never comes."""
        return self.next_tick >= NEVER

    @property
    def schedule(self) -> Schedule:
        """The definition. It is parsed only now, so that a damaged one troubles no other."""
        return Schedule.model_validate_json(self.definition)


class ScheduleStore:
    """The scripts in lua/."""

    def __init__(self, store: Store) -> None:
        self._run, self._sql = store.scripts.run, store.sql

    async def read(self) -> tuple[float, dict[str, StoredSchedule]]:
        """Redis's clock, and every schedule by name."""
        now, definitions, ticks = await self._run("schedules/read")
        found, ticks = {}, as_dict(ticks)
        for name, definition in sorted(as_dict(definitions).items()):
            next_tick, _, last = ticks[name].partition(" ")
            earlier = ticks.get(f"{name} runs", "")
            runs = dict.fromkeys([*last.split(), *earlier.split()])
            found[name] = StoredSchedule(definition, int(next_tick) / 1000, last or None, (*runs,))
        return now / 1000, found

    async def put(self, schedule: Schedule, first_tick: float) -> None:
        """Store a schedule. Storing the same one again leaves its next tick alone."""
        await self._run(
            "schedules/put",
            name=schedule.name,
            definition=schedule.model_dump_json(exclude_defaults=True),
            next=milliseconds(first_tick),
            never=NEVER * 1000,
        )
        await self._sql.try_hand_over()

    async def remove(self, name: str) -> bool:
        """Remove a schedule. False if there was none."""
        existed = await self._run("schedules/put", name=name)
        await self._sql.try_hand_over()
        return bool(existed)

    async def advance(
        self, name: str, was: StoredSchedule, next_tick: float, run: str | None
    ) -> bool:
        """Give a schedule its next tick, and any new `run`. False if someone else has moved it on."""
        runs = [*dict.fromkeys(filter(None, [run, *was.runs]))][:_MOST_RUNS]
        times = {"from": milliseconds(was.next_tick), "next": milliseconds(next_tick)}
        paused = next_tick >= NEVER
        return bool(
            await self._run("schedules/advance", name=name, runs=runs, paused=paused, **times)
        )
