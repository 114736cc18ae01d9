"""A worker's duties for schedules: load the schedules file, and start each tick that is due."""

from __future__ import annotations

import logging

from redraft.client.schedules import load_file, still_going, submit_tick
from redraft.errors import InvalidInput
from redraft.store.store import Store

log = logging.getLogger("redraft.schedules")

LATE_SECONDS = 60
"""A tick that no worker took up within this time counts as missed."""


async def load_configured(store: Store) -> None:
    """Load the file that `REDRAFT_SCHEDULES` names, if there is one."""
    if store.settings.schedules.is_file():
        try:
            await load_file(store, store.settings.schedules)
        except InvalidInput as error:
            log.error("%s The stored schedules stay as they were.", error)


async def fire(store: Store, name: str) -> None:
    """Start the tick that is due, and move on to the first one after now."""
    now, stored = await store.schedules.read()
    if name not in stored or stored[name].next_tick > now:
        return
    found, run = stored[name], None
    schedule, time = found.schedule, found.next_tick
    if await still_going(store, found.last_session):
        log.warning("Schedule %s skips a tick: its last run is still going.", name)
    elif schedule.missed == "skip" and now - time > LATE_SECONDS:
        log.warning("Schedule %s skips the ticks that it missed.", name)
    else:
        run = await submit_tick(store, schedule, time)
    await store.schedules.advance(name, found, schedule.tick_after(now), run)
