"""Which database is a deployment's own.

Redis names it, and it names the deployment. So no process moves results into a database that the
others do not read, such as a file that vanishes with its container.
"""

from __future__ import annotations

import os
from collections.abc import Mapping
from contextlib import closing, suppress
from pathlib import Path
from typing import TYPE_CHECKING

from sqlalchemy import URL, Connection, insert, select, update

from redraft.core.errors import InvalidInput, RedraftError, Unavailable
from redraft.core.ids import random_id
from redraft.storage.redis.address import Address
from redraft.storage.sql.database import (
    DAMAGED,
    Database,
    file_url,
    long,
    parse_url,
    schema_of,
    upgrade,
)
from redraft.storage.sql.tables import SCHEMA, deployment, redis_keys, sessions, users

if TYPE_CHECKING:
    from redraft.core.settings import Settings


def database_url(settings: Settings, address: Address, known: Mapping[str, str]) -> URL:
    """The database to use, given what Redis has `known` of it, which is nothing at first."""
    if settings.database_url:
        return parse_url(settings.database_url)
    named = known.get("location", "")
    if named.startswith("postgresql:"):
        raise RedraftError(f"The database is at {named}. Set REDRAFT_DATABASE_URL to reach it.")
    own = address.database_file(settings.data_dir, settings.namespace)
    if own is None:
        raise RedraftError(
            f"Redis at {address} is on another host, so a file on this one cannot hold its results. "
            "Set REDRAFT_DATABASE_URL to a Postgres that every process can reach."
        )
    # A project's folder may have been moved or copied, with its own file in it.
    if named and not address.is_embedded and (Path(named).exists() or not own.exists()):
        return file_url(Path(named))
    return file_url(own)


async def check_own(database: Database, address: Address, known: Mapping[str, str]) -> None:
    """Raises unless the database is the one that Redis names, and brings its schema up to date."""
    if database.file and not database.file.exists():
        raise not_ours(database, address, known)
    schema, id, addresses = await database.read(_owner)
    if id != known["id"]:
        raise not_ours(database, address, known)
    if schema != SCHEMA:
        await database.write(upgrade)
    if address.identity not in addresses:
        await database.write(_note_address, address.identity)


async def check_none_left_behind(
    settings: Settings, address: Address, known: Mapping[str, str]
) -> None:
    """Raises if Redis was emptied, and a process in another folder then gave it a new database.

    This folder's results would be paid for again, with no sign of why.
    """
    own = address.database_file(settings.data_dir, settings.namespace)
    if settings.database_url or own is None or not own.exists():
        return
    if file_url(own).database == known["location"]:
        return
    with closing(Database(file_url(own))) as database:
        _, id, _ = await database.read(_owner)
        if id != known["id"] and await database.read(is_used):
            raise RedraftError(
                f"This folder's results are in {database}, but Redis at {address} has lost its data "
                f"since, and now keeps its results at {known['location']}. To go back to this "
                "folder's, run `redraft restore`. To do without them, move that file away."
            )


def not_ours(database: Database, address: Address, known: Mapping[str, str]) -> RedraftError:
    """The error for a database that is not the one which Redis names."""
    if str(database) == known.get("location"):
        return RedraftError(
            f"Redis at {address} keeps its results in the database at {database}, which is missing "
            "or has been replaced. Put it back, or run `redraft restore --force BACKUP`."
        )
    return RedraftError(
        f"The database at {database} is empty or another deployment's. Redis at {address} keeps its "
        f"results at {known.get('location')}. Set REDRAFT_DATABASE_URL to that."
    )


async def join(database: Database, address: Address, namespace: str, *, take_over: bool) -> str:
    """Make the database that of an empty Redis, and give the deployment's id."""
    await prepare(database)
    return await database.write(_join, str(database), address.identity, namespace, take_over)


async def prepare(database: Database) -> None:
    """Give the database its tables, and for SQLite first its file, which only its owner may read."""
    if database.file:
        folder = database.file.parent
        with suppress(OSError):  # SQLite then says what is wrong
            if not folder.exists():
                folder.mkdir(mode=0o700, parents=True)
                (folder / ".gitignore").write_text("*\n")
            if not database.file.exists():
                database.file.touch(mode=0o600)
    await database.write(upgrade)


async def file_in_the_folder(settings: Settings, address: Address) -> URL | None:
    """The default file that has results. It is named after its Redis, which may have been another."""
    own = address.database_file(settings.data_dir, settings.namespace)
    if settings.database_url or own is None or address.is_embedded:
        return None
    used = []
    for file in sorted(own.parent.glob(f"{settings.namespace}-{'[0-9a-f]' * 8}.sqlite")):
        with closing(Database(file_url(file))) as database:
            if await database.read(is_used):
                used.append(file)
    if own in used:
        return file_url(own)
    if len(used) > 1:
        raise InvalidInput(
            f"Several databases have results: {', '.join(map(str, used))}. Move all but one away."
        )
    return file_url(used[0]) if used else None


def under_its_usual_name(database: Database, settings: Settings, address: Address) -> Database:
    """Rename the file after this Redis, so that it is found again if this one loses its data too."""
    own = address.database_file(settings.data_dir, settings.namespace)
    assert own
    database.close()
    if database.url != file_url(own):
        _move(database, own)
    return Database(file_url(own))


def _move(database: Database, to: Path) -> None:
    database.close()
    for suffix in ("-wal", "-shm", ""):
        Path(f"{to}{suffix}").unlink(missing_ok=True)
        with suppress(FileNotFoundError):
            os.replace(f"{database.file}{suffix}", f"{to}{suffix}")


async def set_aside_if_damaged(database: Database) -> None:
    """Rename a damaged SQLite file, since a restore cannot write to it."""
    if not (database.file and database.file.exists()):
        return
    try:
        if await database.read(passes_check):
            return
    except Unavailable as error:
        if DAMAGED not in str(error):
            raise
    _move(database, database.file.with_name(f"damaged-{database.file.name}"))


@long
def passes_check(db: Connection) -> bool:
    """Whether a SQLite file is undamaged."""
    return bool(db.exec_driver_sql("PRAGMA quick_check").scalar() == "ok")


def is_used(db: Connection) -> bool:
    """Whether a database has anything of its users'."""
    is_kept = redis_keys.c.name.not_in(["stats", "recipes", "posts"])
    queries = select(sessions.c.id), select(users.c.name), select(redis_keys.c.name).where(is_kept)
    return bool(schema_of(db)) and any(db.execute(each.limit(1)).first() for each in queries)


def _owner(db: Connection) -> tuple[str | None, str | None, list[str]]:
    """The schema's number, the deployment's id, and each address that its Redis has had."""
    schema = schema_of(db)
    row = db.execute(select(deployment.c.id, deployment.c.redis)).first() if schema else None
    if row is None:
        return schema, None, []
    return schema, row.id, row.redis.splitlines()


def _note_address(db: Connection, address: str) -> None:
    db.execute(update(deployment).values(redis=deployment.c.redis + f"\n{address}"))


def _join(db: Connection, location: str, address: str, namespace: str, take_over: bool) -> str:
    row, id = db.execute(select(deployment).with_for_update()).first(), random_id(8)
    if row is None:
        names = {"id": id, "namespace": namespace, "redis": address}
        db.execute(insert(deployment).values(**names, revision=0, history_through=0))
        return id
    if row.namespace != namespace:  # the ids of sessions and batches are made from it
        raise RedraftError(
            f"The database at {location} is another deployment's, whose namespace is "
            f"'{row.namespace}'. Set REDRAFT_NAMESPACE to that, or give this one its own database."
        )
    if take_over:
        db.execute(update(deployment).values(id=id, redis=address))
        return id
    if address not in row.redis.splitlines():
        raise RedraftError(
            f"The database at {location} is another deployment's, whose Redis is at "
            f"{row.redis.splitlines()[-1]}. If this Redis replaces that one, run `redraft restore`."
        )
    return str(row.id)
