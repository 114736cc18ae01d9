"""`Client`, `Session` and `Batch`: the async classes' methods, run on a background event loop."""

from __future__ import annotations

import asyncio
import functools
import gc
import os
import threading
from collections.abc import AsyncIterator, Callable, Coroutine, Iterable, Iterator
from typing import (
    TYPE_CHECKING,
    Any,
    Concatenate,
    Generic,
    ParamSpec,
    Self,
    TypeVar,
    Unpack,
    cast,
    overload,
)

from redraft.batches.options import BatchOptions
from redraft.client.asynchronous import AsyncClient, AsyncSession, AsyncTenant
from redraft.client.batches import AsyncBatch
from redraft.compare.loading import loader_for
from redraft.core.result import DraftT as AnyDraftT, Event, Result
from redraft.files.rows import Table
from redraft.jobs.requests import AnyJob, DraftT, InputT, SubmitOptions
from redraft.schedules.api import AsyncSchedules
from redraft.storage.connection import Connection
from redraft.users.api import AsyncUsers

if TYPE_CHECKING:
    from redraft.compare.report import Comparison
    from redraft.core.settings import Settings
    from redraft.jobs.job import Job

P = ParamSpec("P")
T = TypeVar("T")
F = TypeVar("F", bound=Callable[..., Any])
_END: Any = object()


class _Background:
    """The thread whose event loop runs the blocking calls.

    A forked child has none of its parent's threads, so it starts its own.
    """

    def __init__(self) -> None:
        self._reset()
        os.register_at_fork(after_in_child=self._after_fork)

    def _after_fork(self) -> None:
        if self._loop:
            gc.freeze()  # collecting the parent's tasks here would close the parent's connections
        self._reset()

    def _reset(self) -> None:
        self._loop: asyncio.AbstractEventLoop | None = None
        self._lock = threading.Lock()

    def loop(self) -> asyncio.AbstractEventLoop:
        with self._lock:
            if self._loop is None:
                self._loop = asyncio.new_event_loop()
                threading.Thread(
                    target=self._loop.run_forever, name="redraft-client", daemon=True
                ).start()
            return self._loop


_background = _Background()


def wait_for(coroutine: Coroutine[Any, Any, T]) -> T:
    """Run a coroutine on the background loop, and give its value."""
    future = asyncio.run_coroutine_threadsafe(coroutine, _background.loop())
    try:
        return future.result()
    except BaseException:  # Ctrl-C must not leave the call running
        future.cancel()
        raise


def wait_to_the_end(
    coroutine: Coroutine[Any, Any, T], hurry: Callable[[], None] | None = None
) -> T:
    """Like `wait_for`, but after Ctrl-C it lets the coroutine tidy up.

    A second Ctrl-C does not wait, unless there is a way to `hurry` it.
    """
    begun, ended = threading.Event(), threading.Event()

    async def noting_its_end() -> T:
        begun.set()
        try:
            return await coroutine
        finally:
            ended.set()

    try:
        return wait_for(noting_its_end())
    finally:
        try:
            if begun.is_set():
                ended.wait()
        except KeyboardInterrupt:
            if hurry:
                hurry()
                ended.wait()
            raise


def blocking(
    method: Callable[Concatenate[Any, P], Coroutine[Any, Any, T]],
) -> Callable[Concatenate[Any, P], T]:
    """The same method, for a class that keeps the async object as `_async`."""

    @functools.wraps(method)
    def call(self: Any, /, *args: P.args, **kwargs: P.kwargs) -> T:
        return wait_for(method(self._async, *args, **kwargs))

    return call


def documented_as(method: Callable[..., Any]) -> Callable[[F], F]:
    """A decorator with which `help` shows the async method's arguments and docstring."""
    return cast(Callable[[F], F], functools.wraps(method, assigned=["__doc__"]))


def takes_arguments_of(
    method: Callable[Concatenate[Any, P], Any],
) -> Callable[[Callable[..., T]], Callable[Concatenate[Any, P], T]]:
    """Like `documented_as`, and type checkers also see the async method's arguments."""
    return documented_as(method)


def iterate(items: AsyncIterator[T]) -> Iterator[T]:
    """An async iterator's items, for plain code."""

    async def step() -> T:
        return await anext(items, _END)

    while (item := wait_for(step())) is not _END:
        yield item


class Session(Generic[DraftT]):
    """A handle on one session. `created` is False if the submit found it already there."""

    def __init__(self, session: AsyncSession[DraftT]) -> None:
        self._async = session
        self.id, self.created = session.id, session.created

    def __repr__(self) -> str:
        return f"<Session {self.id}>"

    def get(self) -> Result[DraftT]:
        """The session as it is now."""
        return wait_for(self._async.get())

    def wait(self, timeout: float | None = None) -> Result[DraftT]:
        """Returns when the session is final or paused. Raises `TimeoutError` after `timeout`."""
        return wait_for(self._async.wait(timeout))

    def cancel(self) -> Result[DraftT]:
        """Stop the session, keeping its best draft. A final one stays as it is."""
        return wait_for(self._async.cancel())

    def events(self, after: int = 0, *, through_pauses: bool = False) -> Iterator[Event]:
        """Each event after the one numbered `after`, until the session is final or paused."""
        return iterate(self._async.events(after, through_pauses=through_pauses))

    log = blocking(AsyncSession.log)
    messages = blocking(AsyncSession.messages)


class Batch(Generic[AnyDraftT]):
    """A handle on one batch. `submitted` says what the submit that made the handle did."""

    def __init__(self, batch: AsyncBatch[AnyDraftT]) -> None:
        self._async = batch
        self.id, self.name, self.submitted = batch.id, batch.name, batch.submitted

    def __repr__(self) -> str:
        return f"<Batch {self.name}>"

    status = blocking(AsyncBatch.status)
    wait = blocking(AsyncBatch.wait)
    pause = blocking(AsyncBatch.pause)
    resume = blocking(AsyncBatch.resume)
    cancel = blocking(AsyncBatch.cancel)
    reprocess = blocking(AsyncBatch.reprocess)
    page = blocking(AsyncBatch.page)
    export = blocking(AsyncBatch.export)
    to_pandas = blocking(AsyncBatch.to_pandas)
    purge = blocking(AsyncBatch.purge)
    audit = blocking(AsyncBatch.audit)
    report = blocking(AsyncBatch.report)
    comparison = blocking(AsyncBatch.comparison)
    projection = blocking(AsyncBatch.projection)
    recount = blocking(AsyncBatch.recount)
    move = blocking(AsyncBatch.move)

    def results(self) -> Iterator[Result[AnyDraftT]]:
        """Every row's result, in input order."""
        self.status()
        page = self.page(limit=200)
        yield from page
        while page.cursor:
            page = self.page(limit=200, cursor=page.cursor)
            yield from page


class Tenant:
    """A handle on one tenant. A tenant needs no setting up: a submit or a budget makes it."""

    def __init__(self, tenant: AsyncTenant) -> None:
        self._async, self.name = tenant, tenant.name

    def __repr__(self) -> str:
        return f"<Tenant {self.name}>"

    status = blocking(AsyncTenant.status)
    usage = blocking(AsyncTenant.usage)
    set_budget = blocking(AsyncTenant.set_budget)
    list = blocking(AsyncTenant.list)
    purge = blocking(AsyncTenant.purge)


class Schedules:
    """A namespace's schedules, as `client.schedules`. The workers keep their time."""

    def __init__(self, schedules: AsyncSchedules) -> None:
        self._async = schedules

    add = blocking(AsyncSchedules.add)
    load = blocking(AsyncSchedules.load)
    list = blocking(AsyncSchedules.list)
    get = blocking(AsyncSchedules.get)
    run = blocking(AsyncSchedules.run)
    pause = blocking(AsyncSchedules.pause)
    resume = blocking(AsyncSchedules.resume)
    remove = blocking(AsyncSchedules.remove)


class Users:
    """The users of the HTTP API and the console, as `client.users`."""

    def __init__(self, users: AsyncUsers) -> None:
        self._async = users

    add = blocking(AsyncUsers.add)
    list = blocking(AsyncUsers.list)
    remove = blocking(AsyncUsers.remove)


class SharingClient(AsyncClient):
    """An async client on a connection that something else has made, such as a `Client`."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection


class Client:
    """Submits sessions, reads them, and acts for the people in their loop. It needs no job code.

    Without `url` it uses `REDRAFT_REDIS_URL`, and without that the embedded Redis. One client can
    serve many threads, and survives a fork. With `jobs`, a reviewer's edit is also held to their
    validators and gates. Without `trust_inputs`, no worker opens a path or a URL as an image for
    what this client submits.
    """

    def __init__(
        self,
        url: str | None = None,
        *,
        namespace: str | None = None,
        settings: Settings | None = None,
        jobs: Iterable[Job[Any, Any]] = (),
        trust_inputs: bool = True,
    ) -> None:
        self._use(Connection.of(url, namespace, settings, jobs, trust_inputs))

    def _use(self, connection: Connection) -> None:
        self._connection, self._async = connection, SharingClient(connection)

    @property
    def address(self) -> str:
        """Where Redis is, with no password. Asking starts the embedded Redis, if that is used."""
        return self._async.address

    @property
    def schedules(self) -> Schedules:
        """The schedules: `add`, `load`, `list`, `run`, `pause`, `resume` and `remove`."""
        return Schedules(self._async.schedules)

    @property
    def users(self) -> Users:
        """The users of the HTTP API and the console: `add`, `list` and `remove`."""
        return Users(self._async.users)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    @overload
    def submit(
        self, job: Job[InputT, DraftT], input: InputT, **options: Unpack[SubmitOptions]
    ) -> Session[DraftT]: ...
    @overload
    def submit(self, job: str, input: Any, **options: Unpack[SubmitOptions]) -> Session[Any]: ...
    @documented_as(AsyncClient.submit)
    def submit(self, job: Any, input: Any, **options: Unpack[SubmitOptions]) -> Session[Any]:
        """Start a session, or find the one with the same job, key and input."""
        return Session(wait_for(self._async.submit(job, input, **options)))

    @takes_arguments_of(AsyncClient.submit_batch)
    def submit_batch(self, job: AnyJob, rows: Iterable[Any], **options: Any) -> Batch:
        """Submit inputs as one batch."""
        # The rows are read in the caller's thread: a database cursor may work in no other.
        loader = loader_for(self._connection, job, rows, BatchOptions.of(**options))
        try:
            wait_for(loader.begin())
            for row in loader.rows:
                if loader.take(row):
                    wait_for(loader.send())
            return Batch(AsyncBatch(self._connection, *wait_for(loader.finish())))
        except BaseException as error:
            wait_for(loader.broken_off(error))
            raise

    @takes_arguments_of(AsyncClient.compare)
    def compare(self, jobs: Any, rows: Any, **options: Any) -> Comparison:
        """Run each job on each model, on the same rows, and wait for the table."""
        rows = [*rows] if isinstance(rows, Iterator) else rows  # a cursor is read in this thread
        return wait_for(self._async.compare(jobs, rows, **options))

    def session(self, id: str) -> Session[Any]:
        """A handle on a session that was submitted earlier."""
        return Session(self._async.session(id))

    def session_for(self, job: AnyJob, key: str, *, tenant: str | None = None) -> Session[Any]:
        """A handle on the session that was submitted to `job` under `key`."""
        return Session(self._async.session_for(job, key, tenant=tenant))

    def batch(self, name: str) -> Batch:
        """A handle on a batch, by its name or its id."""
        return Batch(self._async.batch(name))

    def batch_for(self, job: AnyJob, rows: Table, *, tenant: str | None = None) -> Batch:
        """A handle on the batch that a job has, or would get, for the file that `rows` are read from."""
        return Batch(wait_for(self._async.batch_for(job, rows, tenant=tenant)))

    def tenant(self, name: str) -> Tenant:
        """A handle on a tenant: its usage, its budget and its sessions."""
        return Tenant(self._async.tenant(name))

    close = blocking(AsyncClient.close)
    get = blocking(AsyncClient.get)
    wait = blocking(AsyncClient.wait)
    cancel = blocking(AsyncClient.cancel)
    purge = blocking(AsyncClient.purge)
    list = blocking(AsyncClient.list)
    find = blocking(AsyncClient.find)
    search = blocking(AsyncClient.search)
    sign_out = blocking(AsyncClient.sign_out)
    is_signed_out = blocking(AsyncClient.is_signed_out)
    ping = blocking(AsyncClient.ping)
    server_info = blocking(AsyncClient.server_info)
    retry_failed = blocking(AsyncClient.retry_failed)
    redeliver = blocking(AsyncClient.redeliver)
    troubles = blocking(AsyncClient.troubles)
    overview = blocking(AsyncClient.overview)
    review = blocking(AsyncClient.review)
    inbox = blocking(AsyncClient.inbox)
    inbox_counts = blocking(AsyncClient.inbox_counts)
    export_inbox = blocking(AsyncClient.export_inbox)
    apply_inbox = blocking(AsyncClient.apply_inbox)
    draft_schema = blocking(AsyncClient.draft_schema)
    draft_checks = blocking(AsyncClient.draft_checks)
    undo = blocking(AsyncClient.undo)
    answer = blocking(AsyncClient.answer)
    approve = blocking(AsyncClient.approve)
    retry = blocking(AsyncClient.retry)
    reject = blocking(AsyncClient.reject)
    advance = blocking(AsyncClient.advance)
    back = blocking(AsyncClient.back)
    push = blocking(AsyncClient.push)
    break_out = blocking(AsyncClient.break_out)
    restart = blocking(AsyncClient.restart)
    batches = blocking(AsyncClient.batches)
    history = blocking(AsyncClient.history)
    spend = blocking(AsyncClient.spend)
    backup = blocking(AsyncClient.backup)
    restore = blocking(AsyncClient.restore)
    migrate = blocking(AsyncClient.migrate)
    database = blocking(AsyncClient.database)
