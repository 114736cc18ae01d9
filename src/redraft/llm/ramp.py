"""Lets a process's first calls to a model out in growing waves.

A provider's limit shows only in its refusals, and hundreds of calls sent at once would nearly all
be refused before the first of those came back.
"""

from __future__ import annotations

import asyncio
import math
from time import monotonic

_FIRST_WAVE, _DOUBLING_SECONDS, _IDLE_SECONDS = 8, 0.08, 30


class Withdrawn(Exception):
    """A call was not sent, because the provider refused another while it waited for its turn."""


class Ramp:
    """The turns of one process's calls to one model."""

    def __init__(self) -> None:
        self._began = self._used = -math.inf
        self._calls = self._refusals = 0

    async def turn(self, delay: float) -> None:
        """Wait for this call's turn, and for at least `delay` seconds. Raises `Withdrawn`."""
        now, refusals = monotonic(), self._refusals
        if now - self._used > _IDLE_SECONDS:
            self._began, self._calls = now, 0
        self._used, self._calls = now, self._calls + 1
        wave = max(0, math.ceil(math.log2(self._calls / _FIRST_WAVE)))
        if (wait := max(delay, self._began + wave * _DOUBLING_SECONDS - now)) > 0:
            await asyncio.sleep(wait)
            if self._refusals != refusals:
                raise Withdrawn

    def refused(self) -> None:
        """Withdraw the calls that are waiting. The fleet's pace takes over from here."""
        self._refusals += 1
