"""A client's settings, and its store for whichever event loop is running."""

from __future__ import annotations

import asyncio
import os
import threading
import time
import weakref
from collections.abc import AsyncIterator, Callable, Iterable
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from redraft.core.change import Change
from redraft.core.errors import Unavailable
from redraft.core.fleet import DEFAULT_QUEUE, lack_of_workers
from redraft.core.record import Record
from redraft.core.result import Event
from redraft.storage.redis.address import Address
from redraft.storage.redis.scripts import Clock
from redraft.storage.store import Store, locate

if TYPE_CHECKING:
    from redraft.core.settings import Settings


def _close_all(stores: dict[asyncio.AbstractEventLoop, Store], owner: int) -> None:
    """For a client that was dropped without being closed."""
    for loop, store in stores.items():
        if os.getpid() == owner and loop.is_running():
            _closing.add(closing := asyncio.run_coroutine_threadsafe(store.close(), loop))
            closing.add_done_callback(_closing.discard)


_closing: set[Future[None]] = set()


class Connection:
    """What a client and its handles share: the settings, and a store for each event loop."""

    def __init__(
        self, settings: Settings, address: Address | None = None, clock: Clock | None = None
    ) -> None:
        self.settings = settings
        self.jobs: dict[str, Any] = {}
        """The jobs whose code is at hand, by name."""
        self.trusts_inputs = True
        self._address = address or (Address(settings.redis_url) if settings.redis_url else None)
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

        given = dict(settings or {}) | ({"redis_url": url} if url else {})
        given |= {"namespace": namespace} if namespace else {}
        made = cls(settings if settings and not (url or namespace) else Settings.load(**given))
        made.jobs = {job.name: job for job in jobs}
        made.trusts_inputs = trust_inputs
        return made

    @property
    def address(self) -> Address:
        """Where Redis is. Asking starts the embedded one, if that is what the client uses."""
        with self._lock:
            self._address = self._address or locate(self.settings)
        return self._address

    @property
    def store(self) -> Store:
        """The running loop's store. Sockets belong to one loop, so each loop gets its own."""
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

    async def lack_of_workers(self, queue: str | None = None, session: str = "") -> str:
        """That no worker serves a queue, or a session's. Empty if one does, or Redis does not say."""
        with suppress(Unavailable, TimeoutError):
            async with asyncio.timeout(1):
                if session:
                    queue = await self.store.sessions.queue_of(session)
                return lack_of_workers(queue or DEFAULT_QUEUE, await self.store.fleet.workers())
        return ""

    async def events(self, id: str, after: int, *, through_pauses: bool) -> AsyncIterator[Event]:
        """Each of a session's events after the one numbered `after`, as it happens."""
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
        return replace(change, tainted=True) if has_text and not self.trusts_inputs else change

    async def amend(self, id: str, rule: Callable[[Record], Change | None]) -> Record:
        """Applies `rule` to the session as it is, again if someone else got there first."""
        sessions = self.store.sessions
        while True:
            record = await sessions.read(id, drafts=True)
            change = rule(record.readable())
            if change is None:
                return record
            if await sessions.amend(record, change):
                return await sessions.read(id, drafts=True)
