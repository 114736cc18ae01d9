"""A session's named checkpoints, as one pass sees them."""

from __future__ import annotations

import asyncio
import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from redraft.session.limits import JOURNAL_FACTOR, MAX_CHECKPOINTS, TooLarge, encode
from redraft.session.setbacks import Fenced
from redraft.store.leases import Bill, Lease, Leases


class Journal:
    def __init__(
        self, leases: Leases, lease: Lease, entries: dict[str, str], max_bytes: int
    ) -> None:
        self.entries = entries
        self.max_bytes = max_bytes
        self.doomed: list[str] = []
        """Replies that are blamed for an error, and are dropped when the pass commits."""
        self._leases, self._lease = leases, lease
        self._size = sum(map(len, entries.values()))
        self._busy: set[asyncio.Future[None]] = set()
        self._locks: dict[str, asyncio.Lock] = {}

    def __contains__(self, key: str) -> bool:
        return key in self.entries

    def __getitem__(self, key: str) -> Any:
        return json.loads(self.entries[key])

    async def put(
        self,
        key: str,
        value: Any,
        what: str,
        *,
        bill: Bill | None = None,
        event: Mapping[str, Any] | None = None,
        fields: Mapping[str, str] | None = None,
    ) -> None:
        """Store `value`, which errors call `what`. A `bill` is settled even if it is refused."""
        try:
            stored = encode(value, what, self.max_bytes, wrapped=True)
            self._make_room(stored)
        except ValueError:
            await self.save(bill=bill)
            raise
        await self.save({key: stored}, bill=bill, event=event, fields=fields)
        self.entries[key] = stored

    async def save(
        self,
        entries: Mapping[str, str] | None = None,
        *,
        bill: Bill | None = None,
        event: Mapping[str, Any] | None = None,
        fields: Mapping[str, str] | None = None,
    ) -> None:
        events = [json.dumps(event)] if event else ()
        saved = self._leases.checkpoint(
            self._lease, entries, events=events, fields=fields, bill=bill
        )
        if await saved != "ok":
            raise Fenced

    def log(self, **event: Any) -> None:
        """Add to the event log without waiting. It is sent before anything that follows it."""
        self._leases.checkpoint(self._lease, events=[json.dumps(event)]).cancel()

    def lock(self, key: str) -> asyncio.Lock:
        """Parallel callers of one `once` checkpoint take turns, so that only the first runs it."""
        return self._locks.setdefault(key, asyncio.Lock())

    @contextmanager
    def working(self) -> Iterator[None]:
        """Marks work that is being paid for, which the pass lets finish before it gives way."""
        done = asyncio.get_running_loop().create_future()
        self._busy.add(done)
        try:
            yield
        finally:
            self._busy.discard(done)
            done.set_result(None)

    async def idle(self) -> None:
        while self._busy:
            await asyncio.wait(self._busy)

    def _make_room(self, stored: str) -> None:
        most = JOURNAL_FACTOR * self.max_bytes
        if len(self.entries) >= MAX_CHECKPOINTS or self._size + len(stored) > most:
            raise TooLarge(
                f"The session's checkpoints are over the limit of {MAX_CHECKPOINTS:,} entries "
                f"or {most:,} characters. Return references from steps, not large values."
            )
        self._size += len(stored)
