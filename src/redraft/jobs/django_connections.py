"""Looks after the database connections that a job's functions open through Django's ORM.

Django gives each thread a connection and closes it when a request ends. A worker has a thousand
threads and no requests, so it takes that duty over. Without Django, none of this does anything.
"""

from __future__ import annotations

import re
import sys
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any

from redraft.core.interruptions import RetryLater

MOST_CONNECTIONS = 10
"""So many of a process's plain functions may be connected at once."""

_WAIT_SECONDS = 60
_HAS_SESSION_STATE = re.compile(
    r"(?i)^\s*(set|listen|prepare|create\s+temp)|advisory_lock|set_config|get_lock"
)
_permits = threading.BoundedSemaphore(MOST_CONNECTIONS)
_current: ContextVar[_Connections | None] = ContextVar("django_connections", default=None)


class _Connections:
    """Those of one call of a plain function, one for each of Django's databases."""

    def __init__(self, wrappers: list[Any], caller: _Connections | None) -> None:
        self.wrappers, self.thread = wrappers, threading.current_thread()
        self._has_permit = self._is_pinned = False
        # A `ctx.step` inside a transaction must not wait for the permit that its own caller holds.
        self._caller = caller
        self._cursors = weakref.WeakSet[Any]()
        for each in wrappers:
            methods = type(each)
            each.connect = partial(self._connect, partial(methods.connect, each))
            each.close = partial(self._close, partial(methods.close, each))
            each.cursor = partial(self._cursor, partial(methods.cursor, each))
            each.chunked_cursor = partial(self._cursor, partial(methods.chunked_cursor, each))

    def close(self) -> None:
        """Close them all, and give the permit back."""
        try:
            for each in self.wrappers:
                each.close()
        finally:
            self._give_back()

    def close_if_idle(self) -> None:
        """Close them, unless that would end a transaction, a cursor, a lock or a setting."""
        open = [each for each in self.wrappers if each.connection is not None]
        if not (self._is_pinned or self._cursors) and all(each.autocommit for each in open):
            self.close()

    def note_statement(self, execute: Callable[..., Any], sql: Any, *more: Any) -> Any:
        """One of Django's `execute_wrapper`s."""
        if _HAS_SESSION_STATE.search(str(sql)):
            self._is_pinned = True
        return execute(sql, *more)

    def is_admitted(self) -> bool:
        """Whether it or its caller has a permit."""
        return self._has_permit or bool(self._caller and self._caller.is_admitted())

    def _connect(self, connect: Callable[[], None]) -> None:
        if not self.is_admitted():
            if not _permits.acquire(timeout=_WAIT_SECONDS):
                raise RetryLater("Other jobs hold all of this worker's connections of Django's.")
            self._has_permit = True
        try:
            connect()
        finally:
            self._give_back_if_closed()

    def _close(self, close: Callable[[], None]) -> None:
        try:
            close()
        finally:
            self._give_back_if_closed()

    def _cursor(self, open: Callable[[], Any]) -> Any:
        cursor = open()
        self._cursors.add(cursor)
        return cursor

    def _give_back_if_closed(self) -> None:
        if all(each.connection is None for each in self.wrappers):
            self._give_back()

    def _give_back(self) -> None:
        if self._has_permit:
            self._has_permit = False
            _permits.release()


@contextmanager
def managed() -> Iterator[None]:
    """For the thread of a plain function: it takes its turn to connect, and leaves nothing open."""
    db = _django_db()
    if db is None:
        yield
        return
    connections = _Connections(db.connections.all(), _current.get())
    _current.set(connections)
    with ExitStack() as ending:
        ending.callback(connections.close)
        for each in connections.wrappers:
            ending.enter_context(each.execute_wrapper(connections.note_statement))
        try:
            yield
        except (db.OperationalError, db.InterfaceError) as error:
            _wait_if_down(error)
            raise


def before_a_wait() -> None:
    """A plain function is about to wait for a model, so others may use its turn meanwhile."""
    connections = _current.get()
    if connections and connections.thread is threading.current_thread():
        connections.close_if_idle()


async def after_async_error(error: Exception) -> None:
    """Django's async queries share one thread, whose connection would stay dead for good."""
    db = _django_db()
    if db and isinstance(error, db.OperationalError | db.InterfaceError):
        await sys.modules["asgiref.sync"].sync_to_async(_wait_if_down)(error)


def _wait_if_down(error: Exception) -> None:
    """A database that is away is no fault of the session's, so that spends none of its errors."""
    for each in sys.modules["django.db"].connections.all(initialized_only=True):
        if each.errors_occurred and (each.connection is None or not each.is_usable()):
            each.close()
            raise RetryLater(f"Django's database is unavailable: {error}") from error


def _django_db() -> Any:
    db = sys.modules.get("django.db")
    if db and hasattr(db, "connections") and sys.modules["django.conf"].settings.configured:
        return db
    return None
