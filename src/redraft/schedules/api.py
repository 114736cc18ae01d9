"""Adds, lists, pauses and removes schedules, and starts each tick that is due."""

from __future__ import annotations

import builtins
import logging
import os
from contextlib import suppress
from datetime import datetime
from pathlib import Path
from typing import Any
from zoneinfo import ZoneInfo

from redraft.core.errors import Conflict, InvalidInput, NotFound
from redraft.core.record import moment
from redraft.core.result import result_of
from redraft.files.decoding import read_toml
from redraft.jobs.requests import submission
from redraft.schedules.models import (
    TICK_JOB,
    Schedule,
    ScheduleRun,
    ScheduleStatus,
    Tick,
    cron_warning,
    parse_schedule,
)
from redraft.schedules.store import NEVER, ScheduleStore, StoredSchedule
from redraft.storage.connection import Connection
from redraft.storage.store import Store

log = logging.getLogger("redraft.schedules")

LATE_SECONDS = 60
"""A tick that no worker took up within this time counts as missed."""


class AsyncSchedules:
    """A namespace's schedules, as `client.schedules`. The workers keep their time."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection

    async def add(self, /, name: str, cron: str, **fields: Any) -> None:
        """Add a schedule, or replace the one called `name`.

        `fields` are the keys of a table in a schedules file, such as `file`, `out` and `policy`.
        Its paths are opened by the workers, from their folder.
        """
        fields = {k: os.fspath(v) if isinstance(v, os.PathLike) else v for k, v in fields.items()}
        schedule = parse_schedule({"name": name, "cron": cron, **fields})
        if warning := cron_warning(schedule.cron):
            raise InvalidInput(f"The schedule is not valid: {warning}")
        await _put(self._connection.store, schedule)

    async def load(self, path: str | os.PathLike[str] | None = None) -> None:
        """Make the schedules agree with a TOML file. Those that were added by `add` stay."""
        await load_file(self._connection.store, Path(path or self._connection.settings.schedules))

    async def list(self) -> builtins.list[ScheduleStatus]:
        """Every schedule by name, with its next tick and its latest runs."""
        store = self._connection.store
        _, stored = await store.of(ScheduleStore).read()
        ids = [id for each in stored.values() for id in each.runs]
        results = {run.id: result_of(run) for run in await store.sessions.read_many(ids)}

        def status(found: StoredSchedule) -> ScheduleStatus:
            zone = ZoneInfo(found.schedule.timezone)
            last = results.get(found.last_session or "")
            return ScheduleStatus.model_construct(
                **dict(found.schedule),
                next_tick=None if found.paused else datetime.fromtimestamp(found.next_tick, zone),
                paused=found.paused,
                last_session=found.last_session,
                last_status=last.status if last else None,
                runs=[ScheduleRun.of(results[id]) for id in found.runs if id in results],
            )

        return [*map(status, stored.values())]

    async def get(self, name: str) -> ScheduleStatus:
        """One of those. Raises `NotFound`."""
        for each in await self.list():
            if each.name == name:
                return each
        raise _not_found(name)

    async def run(self, name: str) -> str:
        """Start one run now, and give its session's id."""
        store = self._connection.store
        now, found = await self._stored(name)
        if await _still_going(store, found.last_session):
            raise Conflict(
                f"The last run of {name!r} is still going: session {found.last_session}."
            )
        session_id = await _submit_tick(store, found.schedule, now)
        while not await store.of(ScheduleStore).advance(name, found, found.next_tick, session_id):
            _, found = await self._stored(name)
        return session_id

    async def pause(self, name: str) -> None:
        """Let no tick start until `resume`. A run that is going on ends, and `run` still starts one."""
        schedules = self._connection.store.of(ScheduleStore)
        while not await schedules.advance(name, (await self._stored(name))[1], NEVER, None):
            pass
        await self._connection.store.sql.try_hand_over()

    async def resume(self, name: str) -> None:
        """Go on with a paused schedule from its next tick. Those that it has missed do not run."""
        now, found = await self._stored(name)
        if found.paused:
            next_tick = found.schedule.tick_after(now)
            await self._connection.store.of(ScheduleStore).advance(name, found, next_tick, None)

    async def remove(self, name: str) -> None:
        """Remove a schedule. One from the schedules file comes back when a worker starts."""
        if not await self._connection.store.of(ScheduleStore).remove(name):
            raise _not_found(name)

    async def _stored(self, name: str) -> tuple[float, StoredSchedule]:
        now, stored = await self._connection.store.of(ScheduleStore).read()
        if (found := stored.get(name)) is None:
            raise _not_found(name)
        return now, found


async def load_file(store: Store, path: Path) -> None:
    """Store a file's schedules, and remove those that an earlier version of the file had."""
    schedules = read_schedules(path)
    for schedule in schedules:
        if warning := cron_warning(schedule.cron):  # refusing it would keep a worker from starting
            log.warning("Schedule %s: %s", schedule.name, warning)
        await _put(store, schedule)
    _, stored = await store.of(ScheduleStore).read()
    for name in stored.keys() - {schedule.name for schedule in schedules}:
        if stored[name].schedule.from_file:
            await store.of(ScheduleStore).remove(name)


async def _still_going(store: Store, session_id: str | None) -> bool:
    """Whether the session of a schedule's last run has yet to settle."""
    runs = await store.sessions.read_many([session_id] if session_id else [])
    return any(not run.settled for run in runs)


async def _submit_tick(store: Store, schedule: Schedule, time: float) -> str:
    """Submit the session for one tick, and give its id.

    The id comes from the schedule's name and the tick's time, so the tick starts once however
    many workers see it come due.
    """
    tick = Tick(schedule=schedule, time=time).model_dump(mode="json", exclude_defaults=True)
    key = f"{schedule.name}@{moment(time):%Y-%m-%dT%H:%M:%SZ}"
    new = submission(store.settings, TICK_JOB, tick, {"key": key, "queue": schedule.queue})
    with suppress(Conflict):  # this tick has run, under an earlier definition of the schedule
        await store.sessions.submit(new)
    return new.id


async def _put(store: Store, schedule: Schedule) -> None:
    now, _ = await store.of(ScheduleStore).read()
    await store.of(ScheduleStore).put(schedule, schedule.tick_after(now))


def _not_found(name: str) -> NotFound:
    return NotFound(f"There is no schedule {name!r}.")


async def load_configured(store: Store) -> None:
    """Load the file that `REDRAFT_SCHEDULES` names, if there is one."""
    if store.settings.schedules.is_file():
        try:
            await load_file(store, store.settings.schedules)
        except InvalidInput as error:
            log.error("%s The stored schedules stay as they were.", error)


async def fire(store: Store, name: str) -> None:
    """Start the tick that is due, and move on to the first one after now."""
    now, stored = await store.of(ScheduleStore).read()
    if name not in stored or stored[name].next_tick > now:
        return
    found, run = stored[name], None
    schedule, time = found.schedule, found.next_tick
    if await _still_going(store, found.last_session):
        log.warning("Schedule %s skips a tick: its last run is still going.", name)
    elif schedule.missed == "skip" and now - time > LATE_SECONDS:
        log.warning("Schedule %s skips the ticks that it missed.", name)
    else:
        run = await _submit_tick(store, schedule, time)
    await store.of(ScheduleStore).advance(name, found, schedule.tick_after(now), run)


def read_schedules(path: Path) -> list[Schedule]:
    """The file's schedules. Each table is one, named by its heading."""
    tables = read_toml(path)
    for name, fields in tables.items():
        if not isinstance(fields, dict):
            raise InvalidInput(f"{path}: '{name}' must be under a heading, such as [nightly].")
    return [
        parse_schedule(
            fields | {"name": name, "from_file": True}, f"The schedule [{name}] in {path}"
        )
        for name, fields in tables.items()
    ]
