"""Stored schedules and their ticks."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

from redraft.store.scripts import as_dict, milliseconds

if TYPE_CHECKING:
    from redraft.store.store import Store


class StoredSchedule(NamedTuple):
    definition: str
    next_tick: float
    last_session: str | None


class Schedules:
    def __init__(self, store: Store) -> None:
        self._run = store.run

    async def read(self) -> tuple[float, dict[str, StoredSchedule]]:
        """Redis's clock, and every schedule by name."""
        now, definitions, ticks = await self._run("read_schedules")
        found, ticks = {}, as_dict(ticks)
        for name, definition in sorted(as_dict(definitions).items()):
            next_tick, _, last = ticks[name].partition(" ")
            found[name] = StoredSchedule(definition, int(next_tick) / 1000, last or None)
        return now / 1000, found

    async def put(self, name: str, definition: str, first_tick: float) -> None:
        first = milliseconds(first_tick)
        await self._run("put_schedule", name=name, definition=definition, next=first)

    async def remove(self, name: str) -> bool:
        return bool(await self._run("put_schedule", name=name))

    async def advance(self, name: str, tick: float, next_tick: float, session: str | None) -> None:
        times = {"from": milliseconds(tick), "next": milliseconds(next_tick)}
        await self._run("advance_schedule", name=name, session=session, **times)
