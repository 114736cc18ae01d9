"""A random sample of a batch's rows, and what it says of the whole."""

from __future__ import annotations

import math
import statistics
from collections.abc import Sequence

from pydantic import Field

from redraft.session.attempt import Usage
from redraft.session.frozen import Frozen
from redraft.session.intervals import Range, Z, wilson
from redraft.session.result import Result
from redraft.session.status import Status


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
        sum(
            (a.finished_at - a.started_at).total_seconds()
            for a in each.attempts[before[each.session_id].attempts :]
        )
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
