"""Finds the session that kills its process, without failing those that died with it.

A crash counts against every session in the process. One that is on its last chance runs apart
from most other suspects, and is failed only after a crash in which nothing else was running.
"""

from __future__ import annotations

import asyncio

from redraft.core.change import Isolation
from redraft.core.record import Record

WAIT_QUEUE = "suspects"
"""Where a suspect waits for a process that has room for it."""
_MOST_SUSPECTS = 32


def has_crashed_alone(record: Record, max_crashes: int) -> bool:
    """Whether it has used up its crashes, the last of them with the process to itself."""
    return record.crashed_in == "solo" and record.crashes >= max_crashes


def suspected(record: Record, max_crashes: int) -> bool:
    """Whether it is on its last chance, and so must run apart from other suspects."""
    return record.crashes >= max(1, max_crashes - 1)


class Quarantine:
    """Knows which runs are in job code in this process."""

    def __init__(self) -> None:
        self.open = asyncio.Event()
        """Clear while a suspect has, or waits for, the process to itself."""
        self.open.set()
        self._running: set[object] = set()
        self._suspects: set[object] = set()
        self._solo: object | None = None
        self._room = 1
        """One more for each suspect that has done no harm, because a kill from outside makes hundreds."""
        self._empty = asyncio.Event()

    def has_room_for(self, record: Record) -> bool:
        """Whether this suspect may run here now."""
        room = 1 if record.crashed_in or self._solo else self._room
        return len(self._suspects) < room

    async def admit(self, run: object) -> None:
        """Wait until a run that is no suspect may run."""
        while not self.open.is_set():
            await self.open.wait()
        self._running.add(run)

    async def isolate(self, run: object, record: Record) -> Isolation:
        """Admit a suspect, and say whether it shares the process or has it alone.

        Draining a busy process is costly, so that waits until the suspect has crashed it once.
        """
        self._suspects.add(run)
        if (self._running or self._room > 1) and record.crashed_in is None:
            self._running.add(run)
            return "shared"
        self._solo = run
        self.open.clear()
        while self._running:
            self._empty.clear()
            await self._empty.wait()
        return "solo"

    def release(self, run: object) -> None:
        """Note that a run runs no more job code."""
        self._running.discard(run)
        if not self._running:
            self._empty.set()
        if run in self._suspects:
            self._suspects.remove(run)
            self._room = min(self._room + 1, _MOST_SUSPECTS)
        if run is self._solo:
            self._solo = None
            self.open.set()
