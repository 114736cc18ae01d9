"""Fills an empty or outdated Redis from the database, or joins a new one to it.

Until that is done, Redis refuses every other script. A process that is killed at it leaves the
rest to the next one.
"""

from __future__ import annotations

import asyncio
import json
import logging
from collections import Counter, defaultdict
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager
from typing import TYPE_CHECKING, Any

from sqlalchemy import Connection, func, select

from redraft.core.errors import RedraftError
from redraft.core.ids import random_id
from redraft.storage import counters, ownership
from redraft.storage.hand_over import SqlStore
from redraft.storage.redis.address import Address
from redraft.storage.redis.filling import Filler
from redraft.storage.redis.scripts import Clock
from redraft.storage.sessions import Sessions
from redraft.storage.sql import sessions as queries
from redraft.storage.sql.database import Database
from redraft.storage.sql.saving import last_saved
from redraft.storage.sql.tables import history, redis_keys, sessions

if TYPE_CHECKING:
    from redraft.core.settings import Settings

log = logging.getLogger("redraft.store")

_NEVER = 200_000_000_000_000
"""The next tick of a paused schedule."""
_KEYS_AT_ONCE, _ENTRIES_AT_ONCE = 100, 1000


async def claim(
    address: Address,
    settings: Settings,
    clock: Clock | None = None,
    database: Database | None = None,
    *,
    migrates: bool = False,
) -> int | None:
    """Make Redis ready, or wait until another process has. Gives how many sessions were migrated, if any.

    A process that has been using a `database` goes on with it.
    """
    migrates = migrates or address.is_embedded
    async with filling(address, settings, clock, migrates=migrates) as filler:
        if filler is None:
            return None
        own = database or Database(ownership.database_url(settings, address, filler.known))
        try:
            id = await ownership.join(own, address, settings.namespace, take_over=False)
            await filler.note(id=id, location=str(own))
            migrated = None
            if filler.known.get("step") == "migrate":
                from redraft.storage.migration import migrate

                migrated = await migrate(filler, own)
            await recover(filler, own)
        finally:
            own.close()
    return migrated


@asynccontextmanager
async def filling(
    address: Address,
    settings: Settings,
    clock: Clock | None = None,
    *,
    migrates: bool = False,
    again: bool = False,
) -> AsyncIterator[Filler | None]:
    """The sole right to fill Redis, for a block. None if it is ready, and is not to be filled `again`."""
    filler = Filler(address, settings, clock, random_id(8))
    try:
        while (reply := await filler.take_turn(migrates=migrates, again=again)) == "busy":
            await asyncio.sleep(0.02)
        if reply == "old":
            raise RedraftError(
                f"Redis at {address} has the data of an earlier release. "
                "Stop that release's workers, and run `redraft migrate`."
            )
        if reply == "ready":
            yield None
        else:
            async with filler.keeping_turn():
                yield filler
    finally:
        await filler.close()


async def recover(filler: Filler, database: Database) -> None:
    """Give Redis the batches, budgets, schedules and open sessions that the database has."""
    if filler.known.get("step") == "catch_up":
        log.warning("Redis has come back with older data than the database has.")
        await _save_what_is_newer(filler, database)
        await filler.note(step="empty")
    if filler.known.get("step") == "empty":
        await filler.empty_redis()
    _, revision = await database.read(last_saved)
    submitted = await database.read(_last_number)
    await filler.note(revision=str(revision), collected=str(revision))
    accounts = await _put_keys(filler, database)
    await filler.command("HSET", "stats", "submitted", submitted)

    sql = SqlStore(filler.scripts, database)
    await Sessions(filler.scripts, sql).copy_open()
    counted = counters.counters_of(await database.read(queries.counted, counters.GROUPS))
    for name, names in accounts.items():
        if name.startswith("batch:"):
            names = counters.of_a_batch(names, counted[name])
        await filler.put(name, {each: str(counted[name][each]) for each in names})
    await filler.finish()
    if submitted:
        log.info("Redis has been filled from the database at %s.", database)


async def _save_what_is_newer(filler: Filler, database: Database) -> None:
    """Of a Redis that has lost its latest writes, hand over the sessions that those did not touch."""
    sql = SqlStore(filler.scripts, database)
    held = Sessions(filler.scripts, sql)
    after = int(filler.known.get("collected", 0))
    while part := await database.read(_entries_after, after):
        await filler.scripts.run("database/drop", ids=[*{e.session_id for e in part if e.stored}])
        purged = {each.session_id for each in part if each.kind == "purge" and not each.stored}
        await asyncio.gather(*(held.run_on(id, "session/purge", force=True) for id in purged))
        after = part[-1].id
    await _put_keys(filler, database)
    _, saved = await database.read(last_saved)
    _, known = await filler.scripts.read_database()
    latest = max(saved, int(known["revision"]))
    await filler.note(revision=str(latest), collected=str(latest))
    async for names in filler.names("session:*"):
        await held.touch([name.removeprefix("session:") for name in names])
        await sql.hand_over()
    await sql.hand_over()


async def _put_keys(filler: Filler, database: Database) -> dict[str, tuple[str, ...]]:
    """Put back all but the sessions. Gives the keys that count sessions, with their counters."""
    held: defaultdict[str, Counter[str]] = defaultdict(Counter)
    spenders: dict[str, dict[str, str]] = {}
    accounts: dict[str, tuple[str, ...]] = {"stats": counters.OF_ALL}
    after = ""
    while part := await database.read(_keys_after, after):
        for name, value in part.items():
            kind = name.partition(":")[0]
            await filler.command("DEL", name)
            if kind == "batch" and "pending" in value:  # its last rows may not have been saved
                value["applied"] = "-1"
            await filler.put(name, value)
            await _index(filler, name, value)
            if kind == "batch":
                spenders[name], accounts[name] = value, counters.of_a_batch(value)
            elif kind == "tenant":
                spenders[name], accounts[name] = value, counters.OF_A_TENANT
            elif kind == "call":
                batch = value["batch"]
                owner = f"batch:{batch}" if batch else f"tenant:{value.get('tenant')}"
                held[owner].update(tokens=int(value["tokens"]), cost=int(value["cost"]), calls=1)
        after = [*part][-1]
    for name, fields in spenders.items():
        await filler.put(name, _without_calls_in_flight(fields, held[name]))
    return accounts


def _without_calls_in_flight(fields: Mapping[str, str], deferred: Counter[str]) -> dict[str, str]:
    """An account's fields with the reservations of calls in flight as spent, since those may have been billed.

    Deferred calls keep their reservations.
    """
    changed = {"deferred": str(deferred["calls"])} if "deferred" in fields else {}
    for unit in ("tokens", "cost"):
        counted = int(fields.get(f"held_{unit}", 0)) + int(fields.get(f"spent_{unit}", 0))
        changed[f"held_{unit}"] = str(deferred[unit])
        changed[f"spent_{unit}"] = str(max(0, counted - deferred[unit]))
    return changed


async def _index(filler: Filler, name: str, value: Any) -> None:
    """Make the entries by which workers find a key."""
    kind, _, id = name.partition(":")
    if kind == "batch":
        await filler.command("ZADD", "batches", value.get("started", value.get("created", 0)), id)
        await filler.command("ZADD", "due", 0, f"b:{id}")
    elif kind == "dispatch":
        await filler.command("HDEL", name, "token", "until")
        await filler.command("ZADD", "dispatches", 0, id)
    elif kind == "call":
        await filler.command("SADD", f"away:{value['session']}", id)
        if "sent_in" not in value:
            await filler.command("ZADD", f"outbox:{value['owner']}", 0, value["entry"])
    elif kind == "ticks":
        for schedule, tick in value.items():
            if not schedule.endswith(" runs") and int(tick.split()[0]) < _NEVER:
                await filler.command("ZADD", "due", tick.split()[0], f"t:{schedule}")


def _last_number(db: Connection) -> int:
    return db.scalar(select(func.max(sessions.c.number))) or 0


def _entries_after(db: Connection, after: int) -> Sequence[Any]:
    """The next entries of the history, and whether each one's session is `stored`."""
    c = history.c
    stored = queries.is_stored(c.session_id).label("stored")
    query = select(c.id, c.session_id, c.kind, stored).where(c.id > after)
    return db.execute(query.order_by(c.id).limit(_ENTRIES_AT_ONCE)).all()


def _keys_after(db: Connection, after: str) -> dict[str, Any]:
    query = select(redis_keys).where(redis_keys.c.name > after).order_by(redis_keys.c.name)
    return {name: json.loads(value) for name, value in db.execute(query.limit(_KEYS_AT_ONCE))}
