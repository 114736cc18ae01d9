"""Finds the session that kills its process, without failing those that died with it.

A crash counts against every session in the process. One that is on its last chance runs apart
from other suspects, and is failed only after a crash in which nothing else was running.
"""

from __future__ import annotations

import asyncio
from typing import TYPE_CHECKING, Literal

if TYPE_CHECKING:
    from redraft.session.record import Record

Isolation = Literal["shared", "solo"]
LINE = "suspects"


def crashes(record: Record) -> int:
    return int(record.fields.get("crashes", 0))


def convicted(record: Record, max_crashes: int) -> bool:
    return record.fields.get("guilty") == "solo" and crashes(record) >= max_crashes


def suspected(record: Record, max_crashes: int) -> bool:
    return crashes(record) >= max(1, max_crashes - 1)


class Quarantine:
    """Knows which passes are running job code in this process."""

    def __init__(self) -> None:
        self.open = asyncio.Event()
        """Clear while a suspect has, or waits for, the process to itself."""
        self.open.set()
        self._running: set[object] = set()
        self._suspect: object | None = None
        self._empty = asyncio.Event()

    @property
    def occupied(self) -> bool:
        return self._suspect is not None

    async def admit(self, run: object) -> None:
        while not self.open.is_set():
            await self.open.wait()
        self._running.add(run)

    async def isolate(self, run: object, record: Record) -> Isolation:
        """Draining a busy process is costly, so that waits until a suspect has crashed it once."""
        self._suspect = run
        if self._running and "guilty" not in record.fields:
            self._running.add(run)
            return "shared"
        self.open.clear()
        while self._running:
            self._empty.clear()
            await self._empty.wait()
        return "solo"

    def release(self, run: object) -> None:
        self._running.discard(run)
        if not self._running:
            self._empty.set()
        if run is self._suspect:
            self._suspect = None
            self.open.set()
