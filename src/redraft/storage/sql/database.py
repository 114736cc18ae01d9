"""Connections to SQLite or Postgres, used from async code, with errors that say what to do."""

from __future__ import annotations

import asyncio
import os
import threading
import weakref
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from datetime import datetime
from functools import cache, lru_cache, partial
from pathlib import Path
from typing import Any, Concatenate, ParamSpec, TypeVar

from sqlalchemy import URL, Connection, Engine, Table, create_engine, event, exc, inspect, make_url
from sqlalchemy.sql import Executable

from redraft.core.errors import InvalidInput, RedraftError, Unavailable, import_extra
from redraft.storage.sql.tables import SCHEMA, metadata

P = ParamSpec("P")
T = TypeVar("T")

PATIENCE_SECONDS = 9.0
"""A query that is not marked as long is given up after this, as when the database is frozen."""
_LOCK_SECONDS, _CONNECT_SECONDS, _AT_ONCE = 5, 4, 4
_ROWS_IN_A_STATEMENT = 32
_FORMS = "sqlite:///path/to/file or postgresql://user:password@host/database"
DAMAGED = "Its file is damaged. Run `redraft restore --force BACKUP`."
_CURES = {
    ("disk is full", "no space left", "could not extend"): "Free some space on its disk.",
    ("is locked", "lock timeout"): "Another program holds a lock on it. End that program.",
    ("not a database", "malformed"): DAMAGED,
    ("readonly database", "unable to open"): "Check that its folder is there, and is writable.",
}
_engines: weakref.WeakSet[Engine] = weakref.WeakSet()


def _close_idle_connections() -> None:
    """A SQLite connection that is carried into a forked child can damage its file."""
    for engine in list(_engines):
        engine.dispose()


os.register_at_fork(before=_close_idle_connections)


def parse_url(given: str) -> URL:
    """A database's URL with its driver, and for SQLite with an absolute path."""
    try:
        url = make_url(given)
    except (exc.ArgumentError, ValueError):
        raise InvalidInput(f"The database's URL is not valid. Use {_FORMS}.") from None
    kind = url.drivername.partition("+")[0]
    if kind in ("postgres", "postgresql"):
        return url.set(drivername="postgresql+psycopg")
    if kind != "sqlite" or url.database in (None, "", ":memory:"):
        raise InvalidInput(f"The database's URL is not valid. Use {_FORMS}.")
    return file_url(Path(str(url.database)))


def file_url(path: Path) -> URL:
    """The URL of a SQLite file."""
    return URL.create("sqlite", database=os.path.abspath(path))


class Database:
    """One database. Each query runs in a thread, as a function of a connection."""

    def __init__(self, url: URL, *, is_backup: bool = False) -> None:
        self.url = url
        self.file = Path(str(url.database)) if url.drivername == "sqlite" else None
        if is_backup:  # it is read as it is, and may be on a disk that cannot be written
            self._engine = create_engine(url)
        elif self.file:
            self._engine = _sqlite_engine(url)
        else:
            self._engine = _postgres_engine(url)
        self.connect = self._engine.connect
        self._slots = asyncio.Semaphore(_AT_ONCE)

    def __str__(self) -> str:
        if self.file:
            return str(self.file)
        host = self.url.host or self.url.query.get("host") or ""
        port = f":{self.url.port}" if self.url.port else ""
        options = f"?options={self.url.query['options']}" if "options" in self.url.query else ""
        return f"postgresql://{host}{port}/{self.url.database or ''}{options}"

    async def read(
        self, query: Callable[Concatenate[Connection, P], T], *args: P.args, **kwargs: P.kwargs
    ) -> T:
        """Run a function that only reads."""
        return await self._in_a_thread(query, lambda db: query(db, *args, **kwargs))

    async def write(
        self, query: Callable[Concatenate[Connection, P], T], *args: P.args, **kwargs: P.kwargs
    ) -> T:
        """Run a function as one transaction."""

        def transaction(db: Connection) -> T:
            if self.file:  # a reader that turns into a writer would not wait for the lock
                db.exec_driver_sql("BEGIN IMMEDIATE")
            value = query(db, *args, **kwargs)
            db.commit()
            return value

        return await self._in_a_thread(query, transaction)

    def close(self) -> None:
        """Close the connections. A later query opens one again."""
        self._engine.dispose()

    async def _in_a_thread(self, query: object, work: Callable[[Connection], T]) -> T:
        """The thread is a daemon, so that a frozen database cannot keep a process from ending."""
        loop = asyncio.get_running_loop()
        outcome: asyncio.Future[T] = loop.create_future()

        def finish(settle: Callable[[], None]) -> None:
            self._slots.release()
            if not outcome.done():
                settle()

        def run() -> None:
            try:
                with self._engine.connect() as db:
                    settle = partial(outcome.set_result, work(db))
            except (exc.DBAPIError, exc.TimeoutError) as error:
                settle = partial(outcome.set_exception, self._unavailable(error))
            except Exception as error:
                settle = partial(outcome.set_exception, error)
            with suppress(RuntimeError):  # the loop has been closed
                loop.call_soon_threadsafe(finish, settle)

        try:
            async with asyncio.timeout(None if hasattr(query, "is_long") else PATIENCE_SECONDS):
                await self._slots.acquire()
                threading.Thread(target=run, name="redraft-database", daemon=True).start()
                return await outcome
        except TimeoutError:
            raise Unavailable(
                f"The database at {self} is unavailable: no reply in {PATIENCE_SECONDS:g} s."
            ) from None

    def _unavailable(self, error: Exception) -> Unavailable:
        said = str(getattr(error, "orig", error)).partition("\n")[0].rstrip(".")
        cures = (cure for signs, cure in _CURES.items() if any(s in said.lower() for s in signs))
        return Unavailable(
            f"The database at {self} is unavailable: {said}. {next(cures, '')}".rstrip()
        )


def long(query: T) -> T:
    """Marks a query whose time grows with the data, so that it is never given up."""
    vars(query)["is_long"] = True
    return query


def _sqlite_engine(url: URL) -> Engine:
    # A cached statement keeps the texts that it last wrote, and each connection has its own caches.
    options = {"timeout": _LOCK_SECONDS, "cached_statements": 8}
    engine = create_engine(url, connect_args=options, hide_parameters=True, pool_use_lifo=True)

    @event.listens_for(engine, "connect")
    def set_up(connection: Any, record: object) -> None:
        # Redis forgets a result once it is committed here, so a commit must outlast a power cut.
        for pragma in ("journal_mode = WAL", "synchronous = FULL", "secure_delete = ON"):
            connection.execute(f"PRAGMA {pragma}")
        connection.execute("PRAGMA cache_size = -4000")  # 4 MB, for each of several connections
        connection.execute("PRAGMA journal_size_limit = 67108864")

    _engines.add(engine)
    return engine


def _postgres_engine(url: URL) -> Engine:
    import_extra("psycopg", "postgres")
    options = {"connect_timeout": _CONNECT_SECONDS, "prepare_threshold": None}
    engine = create_engine(
        url,
        connect_args={name: value for name, value in options.items() if name not in url.query},
        pool_pre_ping=True,
        pool_size=2,
        hide_parameters=True,
    )

    @event.listens_for(engine, "connect")
    def set_up(connection: Any, record: object) -> None:
        # A worker that is frozen in a hand-over must not keep the others out.
        connection.execute("SET idle_in_transaction_session_timeout = '15s'")
        connection.execute(f"SET lock_timeout = '{_LOCK_SECONDS}s'")
        connection.commit()

    _engines.add(engine)
    return engine


def insert(
    db: Connection, table: Table, rows: Sequence[Mapping[str, Any]], *, replace: bool = False
) -> None:
    """Add rows. One whose key is there already is passed over or, with `replace`, takes its place."""
    if not rows:
        return
    if db.dialect.name == "postgresql":
        db.execute(_postgres_insert(table, replace), rows)
        return
    # SQLite lets go of the GIL for each statement, and a busy worker is slow to give it back.
    columns = tuple(rows[0])
    times = [
        place for place, name in enumerate(columns) if table.c[name].type.python_type is datetime
    ]
    for start in range(0, len(rows), _ROWS_IN_A_STATEMENT):
        part = rows[start : start + _ROWS_IN_A_STATEMENT]
        values = [row[name] for row in part for name in columns]
        for place in times:
            each = slice(place, None, len(columns))
            values[each] = [time and time.isoformat(" ", "microseconds") for time in values[each]]
        db.exec_driver_sql(_sqlite_insert(table, columns, len(part), replace), tuple(values))


@lru_cache(256)
def _sqlite_insert(table: Table, columns: tuple[str, ...], rows: int, replace: bool) -> str:
    names = [f'"{name}"' for name in columns]
    values = ",".join([f"({','.join('?' * len(names))})"] * rows)
    conflict = "DO NOTHING"
    if replace:
        keys = table.primary_key.columns.keys()
        changes = (f"{name} = excluded.{name}" for name in names if name.strip('"') not in keys)
        conflict = f"({','.join(keys)}) DO UPDATE SET {','.join(changes)}"
    return f"INSERT INTO {table.name} ({','.join(names)}) VALUES {values} ON CONFLICT {conflict}"


@cache
def _postgres_insert(table: Table, replace: bool) -> Executable:
    from sqlalchemy.dialects.postgresql import insert

    statement, keys = insert(table), table.primary_key.columns
    if not replace:
        return statement.on_conflict_do_nothing()
    values = {c.name: statement.excluded[c.name] for c in table.c if c.name not in keys}
    return statement.on_conflict_do_update(index_elements=[*keys], set_=values)


def storable(text: str | None) -> str | None:
    """A text for a column. Postgres cannot hold the character NUL."""
    return text and text.replace("\0", "\ufffd")


def indexable(text: str | None) -> str | None:
    """A text for a column with an index. Postgres refuses an entry of more than 2,704 bytes."""
    return storable(text and text[:500])


def schema_of(db: Connection) -> str | None:
    """The number of the database's schema, or None if it has none of redraft's."""
    if not inspect(db).has_table("redraft_schema"):
        return None
    return db.exec_driver_sql("SELECT version_num FROM redraft_schema").scalar()


@long
def upgrade(db: Connection) -> None:
    """Give the database the present schema."""
    if db.dialect.name == "postgresql":
        db.exec_driver_sql("SELECT pg_advisory_xact_lock(hashtext('redraft_schema'))")
    found = schema_of(db)
    if found is None:
        _create(db)
    elif found > SCHEMA:
        raise RedraftError(
            "A later release of redraft has upgraded the database. Install that one."
        )
    elif found < SCHEMA:
        migrate_schema(db)


def _create(db: Connection) -> None:
    """What the migrations would make of an empty database, without the time to load Alembic."""
    if taken := sorted({*inspect(db).get_table_names()} & metadata.tables.keys()):
        raise RedraftError(
            f"The database has another program's table named '{taken[0]}'. Give redraft a database "
            "of its own, or a schema: add ?options=-csearch_path=NAME to REDRAFT_DATABASE_URL."
        )
    metadata.create_all(db, checkfirst=False)
    db.exec_driver_sql("CREATE TABLE redraft_schema (version_num VARCHAR(32) PRIMARY KEY)")
    db.exec_driver_sql(f"INSERT INTO redraft_schema VALUES ('{SCHEMA}')")


def migrate_schema(db: Connection) -> None:
    """Run the migrations that the database lacks."""
    from alembic import command
    from alembic.config import Config

    config = Config(attributes={"connection": db})
    config.set_main_option("script_location", "redraft.storage.sql:migrations")
    command.upgrade(config, "head")
