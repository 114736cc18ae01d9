"""Lets a process's first calls to a model out in growing waves.

A provider's limit shows only in its refusals, and hundreds of calls sent at once would nearly all
be refused before the first of those came back.
"""

from __future__ import annotations

import asyncio
import math
from time import monotonic

_FIRST_WAVE, _IDLE_SECONDS = 6, 30
_FIRST_REST, _REST = 0.25, 0.08
"""The first wave has to connect, too."""


class Withdrawn(Exception):
    """A call was not sent, because the provider refused another while it waited for its turn."""


class Ramp:
    """The turns of one process's calls to one model."""

    def __init__(self) -> None:
        self._used = self._widens_at = -math.inf
        self._allowed = self._sent = self._refusals = 0

    async def turn(self, delay: float) -> None:
        """Wait for this call's turn, and for at least `delay` seconds. Raises `Withdrawn`."""
        refusals = self._refusals
        if monotonic() - self._used > _IDLE_SECONDS:
            self._allowed, self._sent, self._widens_at = _FIRST_WAVE, 0, monotonic() + _FIRST_REST
        self._used = monotonic()
        if delay:
            await asyncio.sleep(delay)
        while wait := self._time_to_room():
            await asyncio.sleep(wait)
            if self._refusals != refusals:
                raise Withdrawn
        self._sent += 1

    def refused(self) -> None:
        """Withdraw the calls that are waiting for their wave. The fleet's pace takes over from here."""
        self._refusals += 1

    def _time_to_room(self) -> float:
        """Each rest counts from when its wave really left, so a busy process does not skip any."""
        if self._sent < self._allowed:
            return 0
        if (now := monotonic()) < self._widens_at:
            return self._widens_at - now
        self._allowed, self._widens_at = 2 * self._allowed, now + _REST
        return 0
