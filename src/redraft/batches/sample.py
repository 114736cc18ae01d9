"""A random sample of a batch's rows, and what it says of the whole, with 95% intervals."""

from __future__ import annotations

import math
import statistics
from collections.abc import Sequence
from functools import lru_cache

from pydantic import Field

from redraft.core.attempt import Usage, seconds_of
from redraft.core.result import Result
from redraft.core.status import Status
from redraft.core.validation import Frozen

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


class Picked(Frozen):
    """One row of a sample, with what it had used and done before."""

    id: str
    usage: Usage = Field(default_factory=Usage)
    attempts: int = 0


class Sample(Frozen):
    """The rows that a submit picked at random from those that had work to do."""

    picked: list[Picked]
    rows: int
    """All rows of the input."""
    to_run: int
    """Those that had work to do."""
    passed: int
    """Those of the others that have passed."""


class Projection(Frozen):
    """A sample's results, and what running the whole input would come to.

    The ranges are None until a row of the sample has ended.
    """

    results: list[Result]
    rows: int
    to_run: int
    """The rows that had work to do, the sample's included. The totals are for these."""
    pass_rate: Range | None = None
    """The share of all rows that will have passed."""
    tokens: Range | None = None
    cost: Range | None = None
    seconds: Range | None = None
    """The time for which attempts would run, spread over `concurrency` slots."""
    concurrency: int


def project(sample: Sample, results: Sequence[Result], concurrency: int) -> Projection:
    """What the rows of the sample that have ended say of the whole input."""
    before = {each.id: each for each in sample.picked}
    ended = [each for each in results if each.done or each.status is Status.PAUSED]
    projection = Projection(
        results=[*results], rows=sample.rows, to_run=sample.to_run, concurrency=concurrency
    )
    if not ended and sample.to_run:
        return projection
    used = [each.usage - before[each.session_id].usage for each in ended]
    seconds = [
        sum(stage.seconds for stage in each.stages.values())
        + seconds_of(each.attempts[before[each.session_id].attempts :])
        for each in ended
    ]
    passes = _count(sum(each.passed for each in ended), len(ended), sample.to_run)
    slots = max(1, min(concurrency, sample.to_run))
    return projection.model_copy(
        update={
            "pass_rate": Range(
                **{name: (sample.passed + rows) / max(1, sample.rows) for name, rows in passes}
            ),
            "tokens": _total([each.tokens for each in used], sample.to_run),
            "cost": _total([each.cost for each in used], sample.to_run),
            "seconds": _total([each / slots for each in seconds], sample.to_run),
        }
    )


def _count(hits: int, count: int, population: int) -> Range:
    """The sample's own hits are certain, so only the other rows widen the range."""
    share = wilson(hits, count) if count else Range(estimate=0, low=0, high=0)
    return Range(**{name: hits + part * (population - count) for name, part in share})


def _total(values: Sequence[float], population: int) -> Range:
    count, known = len(values), sum(values)
    rest = population - count
    if not rest:
        return Range(estimate=known, low=known, high=known)
    mean = known / count
    # A small sample may hold none of the rare rows that take every attempt. One made-up row at
    # three times the mean keeps the range from closing when all are alike.
    deviation = statistics.stdev([*values, 3 * mean])
    student = Z + 2.5 / count + 8 / count**2  # within 3% of Student's t
    half = student * deviation * math.sqrt(rest * population / count)
    return Range(
        estimate=known + mean * rest,
        low=known + max(0.0, mean * rest - half),
        high=known + mean * rest + half,
    )
