"""Narrows the calls in flight to a model whose queue is longer than the timeout.

Without this, a slow server given many calls would start each one too late to finish it, and every
call would be paid for and thrown away.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from time import monotonic

_NEVER = float("-inf")


class Congestion:
    """Halves a model's limit when calls time out, and adds one for each call with time to spare."""

    def __init__(self) -> None:
        self.limits: dict[str, int] = {}
        self._calls: Counter[str] = Counter()
        self._cut_at: dict[str, float] = {}

    @contextmanager
    def calling(self, model: str, timeout: float) -> Iterator[None]:
        """Time one call, and adjust the model's limit by how it went."""
        self._calls[model] += 1
        began, crowd = monotonic(), self._calls[model]
        try:
            yield
        except BaseException:
            # Calls that began before the last cut say nothing about the new limit.
            if monotonic() - began > timeout / 2 and began > self._cut_at.get(model, _NEVER):
                self.limits[model] = max(1, max(crowd, self._calls[model]) // 2)
                self._cut_at[model] = monotonic()
            raise
        else:
            if model in self.limits and monotonic() - began < timeout / 2:
                self.limits[model] += 1
        finally:
            self._calls[model] -= 1
