"""Tells from its answers' times whether calls are standing in a server's own queue.

Without this, a slow server given many calls would start each one too late to finish it, and every
call would be paid for and thrown away.
"""

from __future__ import annotations

from typing import Literal

Promptness = Literal["prompt", "slow", "queued"]
_OVERHEAD_TOKENS = 50
"""A call takes about as long before its first token as for this many of them."""


class Latency:
    """One model's recent times, against the best that it has shown."""

    def __init__(self) -> None:
        self._best = float("inf")
        self._slowness = 1.0

    def judge(self, seconds: float, output_tokens: int, timeout: float) -> Promptness:
        """Note an answer. It is `queued` only if answers are both slow for this model and near the timeout."""
        each = max(seconds, 0.001) / (output_tokens + _OVERHEAD_TOKENS)
        self._best = min(each, self._best * 1.002)  # the best fades, since a model's speed changes
        self._slowness += (min(each / self._best, 10) - self._slowness) / 4
        share = seconds / timeout
        if (self._slowness > 3 and share > 1 / 8) or (self._slowness > 1.5 and share > 1 / 2):
            return "queued"
        return "prompt" if share < 1 / 16 or (self._slowness < 2 and share < 1 / 2) else "slow"
