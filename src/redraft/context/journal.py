"""A session's checkpoints, and the one way in which work is run once and checkpointed."""

from __future__ import annotations

import asyncio
import json
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass
from typing import Any

from redraft.session.change import Update
from redraft.session.formats import format_of
from redraft.session.frozen import Frozen
from redraft.session.limits import JOURNAL_FACTOR, MAX_CHECKPOINTS, TooLarge, encode
from redraft.session.setbacks import Fenced
from redraft.store.leases import Bill, Lease, Leases


@dataclass(frozen=True, slots=True)
class Checkpoint:
    """A value to store, with whatever must be written in the same step as it."""

    value: Any
    bill: Bill | None = None
    event: Mapping[str, Any] | None = None
    update: Update | None = None


class Journal:
    """The checkpoints of one session by key, as one pass sees them. Each write needs the lease."""

    def __init__(
        self, leases: Leases, lease: Lease, entries: dict[str, str], max_bytes: int
    ) -> None:
        self.max_bytes = max_bytes
        self.blamed: list[str] = []
        """Checkpoints that may have caused an error, and are dropped when the pass commits."""
        self._leases, self._lease, self._entries = leases, lease, entries
        self._size = sum(map(len, entries.values()))
        self._running: dict[str, asyncio.Future[None]] = {}

    def __contains__(self, key: str) -> bool:
        return key in self._entries

    def __getitem__(self, key: str) -> Any:
        return json.loads(self._entries[key])

    async def once(self, key: str, what: str, run: Callable[[], Awaitable[Checkpoint]]) -> Any:
        """The JSON value under `key`. If there is none yet, `run` makes it and it is stored first.

        The first pass and a replay both get the stored value, so they cannot differ. Parallel
        callers of one key take turns, and only the first runs it. Errors call the value `what`.
        """
        while key in self._running:
            await asyncio.wait([self._running[key]])
        if key not in self._entries:
            self._running[key] = asyncio.get_running_loop().create_future()
            try:
                await self._store(key, what, await run())
            finally:
                self._running.pop(key).set_result(None)
        return self[key]

    async def idle(self) -> None:
        """Wait until nothing runs under `once`. That work is being paid for, so it may finish."""
        while self._running:
            await asyncio.wait(self._running.values())

    async def save(
        self, *updates: Update, bill: Bill | None = None, event: Mapping[str, Any] | None = None
    ) -> None:
        """Write to the session in the middle of its pass. Raises `Fenced` if the lease is lost."""
        events = [json.dumps(event)] if event else ()
        if await self._leases.checkpoint(self._lease, *updates, events=events, bill=bill) != "ok":
            raise Fenced

    def log(self, **event: Any) -> None:
        """Add to the event log without waiting. It is sent before anything that follows it."""
        self._leases.checkpoint(self._lease, events=[json.dumps(event)]).cancel()

    async def _store(self, key: str, what: str, made: Checkpoint) -> None:
        value = made.value
        if isinstance(value, Frozen):
            value = value.model_dump(mode="json", exclude_defaults=True)
        try:
            stored = encode(value, what, self.max_bytes, wrapped=True)
            self._make_room(stored)
        except ValueError:
            await self.save(bill=made.bill)  # the call was paid for, though its value is refused
            raise
        updates = filter(
            None, (Update(journal={key: stored}, least_format=format_of(made.value)), made.update)
        )
        await self.save(*updates, bill=made.bill, event=made.event)
        self._entries[key] = stored

    def _make_room(self, stored: str) -> None:
        most = JOURNAL_FACTOR * self.max_bytes
        if len(self._entries) >= MAX_CHECKPOINTS or self._size + len(stored) > most:
            raise TooLarge(
                f"The session's checkpoints are over the limit of {MAX_CHECKPOINTS:,} entries "
                f"or {most:,} characters. Return references from steps, not large values."
            )
        self._size += len(stored)
