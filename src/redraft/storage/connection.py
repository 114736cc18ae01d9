"""A client's settings, and its store for whichever event loop is running."""

from __future__ import annotations

import asyncio
import logging
import math
import os
import threading
import time
import weakref
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import replace
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

from redraft.core.change import Change
from redraft.core.errors import Unavailable
from redraft.core.fleet import DEFAULT_QUEUE, PRIVATE_QUEUE, lack_of_workers
from redraft.core.record import Record
from redraft.core.result import Event
from redraft.storage.redis.address import Address
from redraft.storage.redis.scripts import Clock
from redraft.storage.store import Store, locate

if TYPE_CHECKING:
    from redraft.core.settings import Settings

log = logging.getLogger("redraft.client")
_LOOK_SECONDS = 60


def _close_all(stores: dict[asyncio.AbstractEventLoop, Store], owner: int) -> None:
    """For a client that was dropped without being closed."""
    for loop, store in stores.items():
        if os.getpid() == owner and loop.is_running():
            _closing.add(closing := asyncio.run_coroutine_threadsafe(store.close(), loop))
            closing.add_done_callback(_closing.discard)


_closing: set[Future[None]] = set()


class StandIn(NamedTuple):
    """A test harness, as a plain client sees it."""

    connection: Connection
    run: Callable[[], Awaitable[None]]
    """Does the work of a worker, for a caller that is about to wait."""


class Connection:
    """What a client and its handles share: the settings, and a store for each event loop."""

    stand_in: ClassVar[StandIn | None] = None
    """While a test has one, every client that was given no URL and no settings uses its store."""

    def __init__(
        self, settings: Settings, address: Address | None = None, clock: Clock | None = None
    ) -> None:
        self._settings = settings
        self._is_plain = False
        """It was given no URL and no settings, so a test's `stand_in` applies."""
        self.expects_workers = True
        self._looked_for_workers: dict[str, float] = {}
        self.jobs: dict[str, Any] = {}
        """The jobs whose code is at hand, by name."""
        self.trusts_inputs = True
        if address is None and settings.redis_url:
            address = Address(settings.redis_url)  # so that a bad URL is refused at once
        self._address = address
        self._clock = clock
        self._stores: dict[asyncio.AbstractEventLoop, Store] = {}
        self._lock = threading.Lock()
        weakref.finalize(self, _close_all, self._stores, os.getpid())

    @classmethod
    def of(
        cls,
        url: str | None,
        namespace: str | None,
        settings: Settings | None,
        jobs: Iterable[Any] = (),
        trust_inputs: bool = True,
    ) -> Connection:
        """From a client's arguments. `url` and `namespace` win over `settings`."""
        from redraft.core.settings import Settings

        overrides = {}
        if url:
            overrides["redis_url"] = url
        if namespace:
            overrides["namespace"] = namespace
        if settings and not overrides:
            made = cls(settings)
        else:
            made = cls(Settings.load(**(dict(settings or {}) | overrides)))
        made.jobs = {job.name: job for job in jobs}
        made.trusts_inputs = trust_inputs
        made._is_plain = not (url or settings)
        return made

    @property
    def _stand_in(self) -> StandIn | None:
        return Connection.stand_in if self._is_plain else None

    @property
    def settings(self) -> Settings:
        """The client's settings."""
        return self._stand_in.connection.settings if self._stand_in else self._settings

    @property
    def address(self) -> Address:
        """Where Redis is. Asking starts the embedded one, if that is what the client uses."""
        if self._stand_in:
            return self._stand_in.connection.address
        with self._lock:
            if self._address is None:
                self._address = locate(self.settings)
        return self._address

    @property
    def store(self) -> Store:
        """The running loop's store. Sockets belong to one loop, so each loop gets its own."""
        if self._stand_in:
            return self._stand_in.connection.store
        loop = asyncio.get_running_loop()
        if (store := self._stores.get(loop)) is None:
            store = Store(self.address, self.settings, clock=self._clock)
            with self._lock:
                for closed in [each for each in self._stores if each.is_closed()]:
                    del self._stores[closed]
                self._stores[loop] = store
        return store

    async def close(self) -> None:
        """Close the running loop's store."""
        if store := self._stores.pop(asyncio.get_running_loop(), None):
            await store.close()

    async def settled(self, id: str, timeout: float | None) -> Record:
        """Waits until the session is final or paused, through any outage of Redis or the database."""
        await self.before_a_wait()
        store = self.store
        deadline = None if timeout is None else time.monotonic() + timeout
        with store.watcher.watch(id) as watch:
            while True:
                await watch.wait(60 if deadline is None else deadline - time.monotonic())
                record = None
                # The last look may run a little over, so that a timeout of 0 still looks once.
                left = None if deadline is None else max(deadline - time.monotonic(), 1)
                why = "Redis is unavailable."
                try:
                    async with asyncio.timeout(left):
                        record = await store.sessions.read(id, drafts=True)
                except (Unavailable, TimeoutError) as error:
                    why = str(error) or why
                if record and record.settled:
                    return record
                if deadline is not None and time.monotonic() >= deadline:
                    if record:
                        lack = await self.lack_of_workers(session=id)
                        why = f"it is {record.standing}. {lack or record.error or ''}".rstrip()
                    raise TimeoutError(f"Session {id} did not settle in {timeout:g} s: {why}")

    async def before_a_wait(self) -> None:
        """Run the open work of a test harness, which has no worker to do so during a wait."""
        if self._stand_in:
            await self._stand_in.run()

    async def submitted(self, job: Any, queue: str) -> None:
        """Warn if no worker would read a submit. One may yet start, so it is no error."""
        if self._stand_in and not isinstance(job, str):
            self._stand_in.connection.jobs[job.name] = job
        if self._stand_in or not self.expects_workers or queue.startswith(PRIVATE_QUEUE):
            return
        now = time.monotonic()
        if now < self._looked_for_workers.get(queue, -math.inf) + _LOOK_SECONDS:
            return
        self._looked_for_workers[queue] = now
        lack = await self.lack_of_workers(queue)
        if lack and self.settings.redis_url:
            log.warning("The submit is stored, but nothing runs yet. %s", lack)
        elif lack:
            log.warning(
                "REDRAFT_REDIS_URL is not set, so the submit went to an embedded Redis in %s, which "
                "only a worker that uses the same folder reads. %s",
                self.settings.data_dir.resolve(),
                lack,
            )

    async def lack_of_workers(self, queue: str | None = None, session: str = "") -> str:
        """A message that no worker serves a queue, or a session's. Empty if one does, or Redis does not say."""
        with suppress(Unavailable, TimeoutError):
            async with asyncio.timeout(1):
                if session:
                    queue = await self.store.sessions.queue_of(session)
                return lack_of_workers(queue or DEFAULT_QUEUE, await self.store.fleet.workers())
        return ""

    async def events(self, id: str, after: int, *, through_pauses: bool) -> AsyncIterator[Event]:
        """Each of a session's events after the one numbered `after`, as it happens."""
        await self.before_a_wait()
        store = self.store
        with store.watcher.watch(id, every_event=True) as watch:
            while True:
                await watch.wait(60)
                try:
                    log = await store.sessions.events(id, after)
                except Unavailable:
                    continue
                for event in log.events:
                    after = event.id
                    yield event
                if log.ended(through_pauses=through_pauses):
                    return

    def marked(self, change: Change, has_text: bool) -> Change:
        """The change, with a mark if it brings text that this client does not trust."""
        if has_text and not self.trusts_inputs:
            return replace(change, tainted=True)
        return change

    async def apply_change(self, id: str, rule: Callable[[Record], Change | None]) -> Record:
        """Applies `rule` to the session as it is, again if someone else got there first."""
        sessions = self.store.sessions
        while True:
            record = await sessions.read(id, drafts=True)
            change = rule(record.readable())
            if change is None:
                return record
            if await sessions.apply_change(record, change):
                return await sessions.read(id, drafts=True)
