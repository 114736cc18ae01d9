"""Moves what is at rest from Redis to the database.

Redis marks what has changed. A hand-over reads that, commits it, and only then lets Redis forget it.
It can be killed at any point, and any process may do one, also at the same time as another.
"""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, Concatenate, ParamSpec, TypeVar

from sqlalchemy import Connection

from redraft.core.errors import RedraftError, Unavailable
from redraft.storage import ownership
from redraft.storage.redis.scripts import ScriptRunner, as_dict
from redraft.storage.sql.database import Database
from redraft.storage.sql.saving import Unsaved, Value, check_writable, last_saved, save
from redraft.storage.sql.sessions import StoredSession

P = ParamSpec("P")
T = TypeVar("T")

_ERASE_SECONDS = 60


class SqlStore:
    """The deployment's database, which is found and checked when it is first needed."""

    def __init__(self, scripts: ScriptRunner, database: Database | None = None) -> None:
        self.opened = database
        self._scripts, self._erases_at = scripts, 0
        self._opening, self._handing_over = asyncio.Lock(), asyncio.Lock()

    async def database(self) -> Database:
        """The database. Raises `RedraftError` if the settings name another one than Redis does."""
        async with self._opening:
            if self.opened is None:
                self.opened = await self._open()
        return self.opened

    async def read(
        self, query: Callable[Concatenate[Connection, P], T], *args: P.args, **kwargs: P.kwargs
    ) -> T:
        """Run a function that only reads. The database may lack the latest changes."""
        return await (await self.database()).read(query, *args, **kwargs)

    async def read_fresh(
        self, query: Callable[Concatenate[Connection, P], T], *args: P.args, **kwargs: P.kwargs
    ) -> T:
        """As `read`, once the database has all that has happened so far."""
        await self.hand_over()
        return await self.read(query, *args, **kwargs)

    async def write(
        self, query: Callable[Concatenate[Connection, P], T], *args: P.args, **kwargs: P.kwargs
    ) -> T:
        """Run a function as one transaction. Only a hand-over writes sessions and the history."""
        return await (await self.database()).write(query, *args, **kwargs)

    async def now(self) -> float:
        """Redis's clock."""
        now, _ = await self._scripts.read_database()
        return now / 1000

    async def hand_over(self, *, in_turn: bool = False) -> None:
        """Hand over all that is marked by now. With `in_turn`, not if another worker is at it."""
        async with self._handing_over:
            id, latest = await self.read(last_saved)
            began = None
            while reply := await self._scripts.run(
                "database/collect", database=id, saved=latest, in_turn=in_turn and began is None
            ):
                if reply == "behind":  # the next script waits until Redis has caught up
                    continue
                oldest_left, unsaved = int(reply[0]), _unsaved(*reply[1:])
                if began is None:
                    began = unsaved.revision
                latest = await self._save(unsaved)
                if latest == unsaved.revision:
                    await self._release(unsaved)
                    if not 0 < oldest_left < began:
                        return

    async def try_hand_over(self) -> None:
        """For a caller whose change is safe in Redis. If this fails, a worker does it later."""
        with suppress(Unavailable):
            await self.hand_over()

    async def check(self) -> None:
        """Raises unless the database takes results, and else clears any note that it does not."""
        await self.write(check_writable)
        await self._scripts.run("database/note", over="problem")

    async def note_problem(self, error: Exception) -> None:
        """Say why the database takes nothing, where operators look. The next hand-over clears it."""
        await self._scripts.run("database/note", fields={"problem": str(error)})

    async def erase_deleted(self) -> None:
        """After a purge, take its text out of the logs that SQLite and an embedded Redis keep."""
        await self._scripts.run("database/note", over="unerased")
        is_erased = False
        try:
            await self.hand_over()
            self._scripts.link.address.rewrite_log()
            database = await self.database()
            is_erased = database.file is None or await database.read(_empty_the_log)
        finally:
            if not is_erased:
                await self._scripts.run("database/note", fields={"unerased": "1"})

    async def erase_if_due(self) -> None:
        """Erase what an expiry or a failed try has left, but only once a minute, because it is slow."""
        now, known = await self._scripts.read_database()
        if now >= self._erases_at and "unerased" in known:
            self._erases_at = now + _ERASE_SECONDS * 1000
            await self.erase_deleted()

    def close(self) -> None:
        """Close the connections."""
        if self.opened:
            self.opened.close()

    async def _open(self) -> Database:
        address, settings = self._scripts.link.address, self._scripts.settings
        _, known = await self._scripts.read_database()
        database = Database(ownership.database_url(settings, address, known))
        try:
            await ownership.check_own(database, address, known)
            await ownership.check_none_left_behind(settings, address, known)
        except RedraftError:
            database.close()
            raise
        if database.file and known["location"] != str(database):
            await self._scripts.run("database/note", fields={"location": str(database)})
        return database

    async def _save(self, unsaved: Unsaved) -> int:
        latest = await self.write(save, unsaved)
        if latest is None:
            database, self.opened = await self.database(), None
            database.close()
            _, known = await self._scripts.read_database()
            raise ownership.not_ours(database, self._scripts.link.address, known)
        return latest

    async def _release(self, unsaved: Unsaved) -> None:
        at_rest, still_open = [], []
        for each in unsaved.sessions:
            if each.at_rest or not each.fields:
                backlog = each.fields.get("batch", "") if "spilled" in each.fields else ""
                at_rest += [each.id, backlog]
            else:
                still_open.append(each.id)
        await self._scripts.run(
            "database/release",
            revision=unsaved.revision,
            through=unsaved.entries[-1][0] if unsaved.entries else None,
            names=[*unsaved.keys],
            open=still_open,
            at_rest=at_rest,
        )


def _unsaved(
    revision: str,
    deployment: str,
    sessions: Sequence[Any],
    others: Sequence[Any],
    entries: Sequence[Any],
) -> Unsaved:
    """From the reply of lua/database/collect.lua."""
    copies = [
        StoredSession(
            id,
            as_dict(fields),
            attempts,
            drafts,
            as_dict(checkpoints),
            events,
            bool(rests),
            counters,
        )
        for id, fields, attempts, drafts, checkpoints, events, counters, rests in sessions
    ]
    keys: dict[str, Value] = {}
    for name, kind, words in others:
        keys[name] = as_dict(words) if kind == "hash" else words
    history = [(int(id.partition("-")[0]), as_dict(fields)) for id, fields in entries]
    return Unsaved(int(revision), deployment, copies, keys, history)


def _empty_the_log(db: Connection) -> bool:
    """False if a reader still needs the log. Writers wait as long as this does, so it is brief."""
    usual = db.exec_driver_sql("PRAGMA busy_timeout").scalar()
    db.exec_driver_sql("PRAGMA busy_timeout = 1000")
    try:
        return not db.exec_driver_sql("PRAGMA wal_checkpoint(TRUNCATE)").scalar()
    finally:
        db.exec_driver_sql(f"PRAGMA busy_timeout = {usual}")
