"""Backs up a deployment as one SQLite file, and restores one, whichever database it uses."""

from __future__ import annotations

import os
from collections.abc import Callable
from contextlib import closing, suppress
from pathlib import Path
from typing import TYPE_CHECKING

from sqlalchemy import Connection, delete, insert, select, update

from redraft.core.errors import Conflict, InvalidInput, Unavailable
from redraft.core.ids import random_id
from redraft.storage import ownership
from redraft.storage.recovery import filling, recover
from redraft.storage.redis.address import Address
from redraft.storage.redis.filling import Filler
from redraft.storage.sql.database import Database, file_url, long, schema_of, upgrade
from redraft.storage.sql.sessions import count as count_sessions
from redraft.storage.sql.tables import SCHEMA, deployment, metadata, uploads
from redraft.storage.store import Store

if TYPE_CHECKING:
    from redraft.core.settings import Settings

_ROWS_AT_ONCE = 200


async def back_up(store: Store, path: Path) -> int:
    """Write everything to a file, which is whole or untouched. Gives how many sessions it has.

    What only Redis has goes to the database first, so one snapshot of that covers both.
    """
    database = await store.sql.database()
    if path.is_dir() or (database.file and path.resolve() == database.file.resolve()):
        raise InvalidInput(f"Cannot write {path}: it is a folder, or the database itself.")
    if path.exists() and path.stat().st_size and not await _is_a_backup(path):
        raise InvalidInput(f"{path} is not a backup, so it is not replaced. Give another name.")
    await store.sessions.purge_expired()
    await store.sessions.copy_open()
    partial = Database(file_url(path.with_name(f".{path.name}.{random_id(4)}")))
    assert partial.file
    try:
        await ownership.prepare(partial)
        count = await partial.write(_copy, database.connect)
        await partial.read(lambda db: db.exec_driver_sql("PRAGMA journal_mode = DELETE").all())
        partial.close()
        os.replace(partial.file, path)
    finally:
        partial.close()
        partial.file.unlink(missing_ok=True)
    return count


async def restore(address: Address, settings: Settings, path: Path | None, *, force: bool) -> int:
    """Fill the database from a backup, if one is given, and Redis from the database.

    Gives how many sessions there are. It needs `force` to replace anything.
    """
    backup = await _opened(path, settings.namespace) if path else None
    probe = Filler(address, settings, None, "any")
    try:
        _, known = await probe.scripts.read_database()
        found = None if backup else await ownership.file_in_the_folder(settings, address)
        database = Database(found or ownership.database_url(settings, address, known))
        if await probe.has_live_workers():
            raise Conflict("Workers are running. Stop them before a restore.")
        has_work = int(await probe.command("HGET", "stats", "submitted") or 0)
    finally:
        await probe.close()
    try:
        if backup and force:
            await ownership.set_aside_if_damaged(database)
        await ownership.prepare(database)
        is_used = await database.read(ownership.is_used)
        if not (backup or is_used):
            raise InvalidInput(f"The database at {database} is empty. Give a backup's file.")
        if not force and (has_work or (backup and is_used)):
            raise Conflict(
                "This deployment has data of its own, which a restore would replace. "
                "Back that up, and add --force."
            )
        if not backup:
            await database.read(_check_namespace, settings.namespace, str(database))
        if found:
            database = ownership.under_its_usual_name(database, settings, address)
        async with filling(address, settings, migrates=True, again=True) as filler:
            assert filler
            await filler.note(step="empty")
            try:
                if backup:
                    await database.write(_replace, backup.connect, address.identity)
            except Unavailable:  # the database is as it was, so Redis stays as it was too
                await filler.command("HDEL", "database", "step")
                await filler.note(
                    **{name: known[name] for name in known.keys() & {"step", "ready"}}
                )
                raise
            id = await ownership.join(database, address, settings.namespace, take_over=True)
            await filler.note(id=id, location=str(database))
            await recover(filler, database)
        return await database.read(count_sessions)
    finally:
        database.close()
        if backup:
            backup.close()


async def _is_a_backup(path: Path) -> bool:
    with closing(Database(file_url(path), is_backup=True)) as file, suppress(Unavailable):
        return bool(await file.read(schema_of))
    return False


async def _opened(path: Path, namespace: str) -> Database:
    """A backup, with the present schema."""
    not_one = InvalidInput(f"{path} is not a backup of redraft, or is damaged.")
    if not path.is_file():
        raise InvalidInput(f"There is no file {path}.")
    backup = Database(file_url(path), is_backup=True)
    try:
        schema = await backup.read(schema_of)
        if schema is None or not await backup.read(ownership.passes_check):
            raise not_one
        await backup.read(_check_namespace, namespace, str(path))
        if schema != SCHEMA:
            await backup.write(upgrade)
    except Unavailable:
        raise not_one from None
    return backup


def _check_namespace(db: Connection, namespace: str, location: str) -> None:
    if (found := db.scalar(select(deployment.c.namespace))) != namespace:
        raise InvalidInput(
            f"{location} is of the namespace '{found}'. Set REDRAFT_NAMESPACE to that."
        )


@long
def _replace(db: Connection, connect: Callable[[], Connection], address: str) -> None:
    for table in metadata.sorted_tables:
        db.execute(delete(table))
    _copy(db, connect)
    db.execute(update(deployment).values(redis=address))


@long
def _copy(target: Connection, connect: Callable[[], Connection]) -> int:
    """Copy every table, as it is at one moment."""
    with connect() as source:
        if source.dialect.name == "sqlite":
            source.exec_driver_sql("BEGIN")
        else:
            source.execution_options(isolation_level="REPEATABLE READ")
        for table in metadata.sorted_tables:
            at_once = 1 if table is uploads else _ROWS_AT_ONCE
            rows = source.execute(select(table).execution_options(yield_per=at_once))
            for part in rows.mappings().partitions():
                target.execute(insert(table), [dict(row) for row in part])
    return count_sessions(target)
