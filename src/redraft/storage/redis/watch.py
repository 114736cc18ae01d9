"""Wakes readers when a session changes, over one shared pub/sub connection."""

from __future__ import annotations

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from redis.asyncio.connection import AbstractConnection

from redraft.storage.redis.address import Address
from redraft.storage.redis.link import BROKEN, pack

RECHECK_SECONDS = 5.0
"""A connection can die without a sign, so readers also look again this often."""


class Watch:
    """One reader's interest in one session."""

    def __init__(self, *, every_event: bool) -> None:
        self.every_event = every_event
        self.changed = asyncio.Event()

    async def wait(self, seconds: float) -> None:
        """Wait for a change, or for at most `seconds`.

        Returns first when the subscription holds, so a read that follows can miss nothing.
        """
        timer = asyncio.get_running_loop().call_later(
            min(seconds, RECHECK_SECONDS), self.changed.set
        )
        try:
            await self.changed.wait()
        finally:
            timer.cancel()
        self.changed.clear()


class Watcher:
    """The subscriptions of one event loop."""

    def __init__(self, address: Address, namespace: str) -> None:
        self._address = address
        self._prefix = f"{namespace}:changed:"
        self._watches: dict[str, set[Watch]] = {}
        self._commands: asyncio.Queue[bytes] = asyncio.Queue()
        self._task: asyncio.Task[None] | None = None

    @contextmanager
    def watch(self, session_id: str, *, every_event: bool = False) -> Iterator[Watch]:
        """Watch a session for settling or, with `every_event`, for any event."""
        channel, watch = self._prefix + session_id, Watch(every_event=every_event)
        self._watches.setdefault(channel, set()).add(watch)
        self._commands.put_nowait(pack(("SUBSCRIBE", channel)))
        if self._task is None or self._task.done():
            self._task = asyncio.create_task(self._listen())
        try:
            yield watch
        finally:
            self._watches[channel].discard(watch)
            if not self._watches[channel]:
                del self._watches[channel]
                self._commands.put_nowait(pack(("UNSUBSCRIBE", channel)))

    async def close(self) -> None:
        """End the subscriptions."""
        if self._task:
            self._task.cancel()
            await asyncio.wait([self._task])

    async def _listen(self) -> None:
        while self._watches:
            connection = self._address.connection()
            try:
                await connection.connect()  # type: ignore[no-untyped-call]
                self._commands = asyncio.Queue()
                for channel in self._watches:
                    self._commands.put_nowait(pack(("SUBSCRIBE", channel)))
                async with asyncio.TaskGroup() as both:
                    both.create_task(self._write(connection))
                    both.create_task(self._read(connection))
            except* BROKEN:
                await asyncio.sleep(0.2)
            finally:
                with suppress(*BROKEN):
                    await connection.disconnect(nowait=True)

    async def _write(self, connection: AbstractConnection) -> None:
        while True:
            await connection.send_packed_command(await self._commands.get(), False)

    async def _read(self, connection: AbstractConnection) -> None:
        while True:
            kind, channel, news = await connection.read_response()
            for watch in self._watches.get(channel, ()):
                if kind == "subscribe" or news == "settled" or watch.every_event:
                    watch.changed.set()
