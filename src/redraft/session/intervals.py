"""Estimates with their 95% intervals."""

from __future__ import annotations

import math
from functools import lru_cache

from redraft.session.frozen import Frozen

Z = 1.96
_TAIL = 0.025


class Range(Frozen):
    """An estimate, with the bounds of its 95% interval."""

    estimate: float
    low: float
    high: float


def wilson(hits: int, count: int) -> Range:
    """A share with Wilson's interval, which stays honest near 0 and 1."""
    share, spread = hits / count, Z**2 / count
    middle = (share + spread / 2) / (1 + spread)
    half = math.sqrt(spread * (share * (1 - share) + spread / 4)) / (1 + spread)
    return Range(estimate=share, low=max(0.0, middle - half), high=min(1.0, middle + half))


def exact_share(hits: int, count: int) -> Range:
    """A share with Clopper and Pearson's interval.

    It is wider than Wilson's, which covers 95% only on average: this does so for every true share.
    """
    return Range(estimate=hits / count, low=_low(hits, count), high=1 - _low(count - hits, count))


@lru_cache(4096)
def _low(hits: int, count: int) -> float:
    """The share at which this many hits or more have a chance of `_TAIL`."""
    ways = {
        n: math.lgamma(count + 1) - math.lgamma(n + 1) - math.lgamma(count - n + 1)
        for n in range(hits, count + 1)
    }
    low, high = 0.0, hits / count
    while high - low > 1e-7:
        share = (low + high) / 2
        hit, miss = math.log(share), math.log1p(-share)
        chance = sum(math.exp(log + n * hit + (count - n) * miss) for n, log in ways.items())
        low, high = (share, high) if chance < _TAIL else (low, share)
    return low
