"""Lets a process's first calls to a model out in growing waves.

A provider's limit shows only in its refusals, and hundreds of calls sent at once would nearly all
be refused before the first of those came back.
"""

from __future__ import annotations

import asyncio
import math
from collections import deque
from time import monotonic

_FIRST_WAVE, _IDLE_SECONDS = 6, 15
_FIRST_REST, _REST = 0.25, 0.08
"""The first wave has to connect, too."""
_SHORTEST_RUN, _LONGEST_RUN = 4, 10


class Withdrawn(Exception):
    """A call was not sent, because the provider refused others while it waited for its turn."""


class Ramp:
    """The turns of one process's calls to one model."""

    def __init__(self) -> None:
        self.is_overrun = False
        """The latest refusal was one of a run that chance does not explain."""
        self._used = self._widens_at = -math.inf
        self._allowed = self._sent = self._stops = 0
        self._refused: deque[int] = deque(maxlen=10 * _LONGEST_RUN)

    async def turn(self, delay: float) -> int:
        """Wait for this call's turn, and for at least `delay` seconds. Gives its number, or raises `Withdrawn`."""
        stops = self._stops
        if monotonic() - self._used > _IDLE_SECONDS:
            self._allowed, self._sent, self._widens_at = _FIRST_WAVE, 0, monotonic() + _FIRST_REST
            self._refused.clear()
        self._used = monotonic()
        if delay:
            await asyncio.sleep(delay)
        while wait := self._time_to_room():
            await asyncio.sleep(wait)
            if self._stops != stops:
                raise Withdrawn
        self._sent += 1
        return self._sent

    def refused(self, number: int) -> None:
        """Note a refusal. The more calls there have been, the longer the runs that come by chance."""
        self._refused.append(number)
        run = min(_SHORTEST_RUN + number // 12, _LONGEST_RUN)
        self.is_overrun = (
            self._most_within(run, number) >= run or self._most_within(run + 2, number) > run
        )
        if self.is_overrun:
            self.stop()

    def stop(self) -> None:
        """Withdraw the calls that are waiting for their wave. The fleet's pace takes over from here."""
        self._stops += 1

    def _most_within(self, calls: int, number: int) -> int:
        """The most refusals among any so many calls in a row that include this one."""
        refused = {each for each in self._refused if abs(each - number) < calls}
        starts = range(number - calls + 1, number + 1)
        return max(len(refused.intersection(range(first, first + calls))) for first in starts)

    def _time_to_room(self) -> float:
        """Each rest counts from when its wave really left, so a busy process does not skip any."""
        if self._sent < self._allowed:
            return 0
        if (now := monotonic()) < self._widens_at:
            return self._widens_at - now
        self._allowed += max(2, self._allowed - 3 * len(self._refused))
        self._widens_at = now + _REST
        return 0
