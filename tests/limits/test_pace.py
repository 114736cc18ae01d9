"""The rules that find a provider's pace, against simulated providers."""

import heapq
import itertools
import math
import random
from copy import copy

import pytest

from redraft.limits import pace as rules
from redraft.limits.pace import CallCount, Pace, Traffic
from redraft.llm.gateway import Ramp
from tests.support.limits import Bucket, Fixed, Random, Sliding


def simulate(limiter, seconds, *, retry_after, latency=0.3, sizes=(1,), change=None, log=None):
    """A fleet that always has work, for 300 calls a second. It admits them as lua/lib/pacing.lua does.

    Gives the amount that was accepted, and the numbers of replies and refusals. `log` gets the time
    of each call, and whether it was refused.
    """
    pace, luck, order, events = Pace(), random.Random(1), itertools.count(), []
    start = now = next_call = 1000.4
    sent = amount = replies = refusals = answered_at = 0
    lately, ramp = [CallCount(now, 0)] * 2, Ramp()
    while (now := now + 0.002) < start + seconds:
        limiter = (change and change(now - start)) or limiter
        if now - lately[1].at > 2:
            lately = [lately[1], CallCount(now, sent)]
        while events and events[0][0] <= now:
            _, _, began, call, wait = heapq.heappop(events)
            answered_at = answered_at if wait else now
            traffic = Traffic(now, sent, lately[0], answered_at, waiting=9)
            if wait:
                said = {"exact": wait, "whole": math.ceil(wait), "none": None}[retry_after]
                ramp.refused(call.calls)
                pace = rules.refused(
                    pace, traffic, call, began=began, wait=said, why="", in_a_run=ramp.is_overrun
                )
            elif pace.review_at is not None and now >= pace.review_at:
                pace = rules.answered(pace, traffic, began=began, prompt=True)
        while now >= pace.closed_until and next_call - now <= (0.1 if pace.rate_at(now) else 0):
            call = CallCount(max(next_call, now), sent := sent + 1)
            next_call = call.at + 1 / min(pace.rate_at(now) or 300, 300)
            if pace.probing:
                pace = pace.replace(closed_until=now + 10)
            size = luck.choice(sizes)
            wait = limiter.take(call.at + luck.uniform(0, 0.001), size) or None
            amount, replies, refusals = (
                amount + size * (not wait),
                replies + (not wait),
                refusals + bool(wait),
            )
            if log is not None:
                log.append((call.at - start, bool(wait)))
            heapq.heappush(
                events, (call.at + (0.02 if wait else latency), next(order), now, call, wait)
            )
    return amount, replies, refusals


@pytest.mark.parametrize("retry_after", ["exact", "whole", "none"])
@pytest.mark.parametrize("kind", [Bucket, Fixed, Sliding])
@pytest.mark.parametrize(
    ("rate", "window", "seconds", "sizes"),
    [
        (5, 1, 40, (1,)),
        (40, 1, 30, (1,)),
        (20, 5, 150, (1,)),
        (2000, 5, 150, (60, 100, 140)),
    ],
)
def test_the_fleet_uses_most_of_a_limit_that_it_was_not_told(
    kind, rate, window, seconds, sizes, retry_after
):
    amount, replies, refusals = simulate(
        kind(rate, window), seconds, retry_after=retry_after, sizes=sizes
    )
    assert amount / (rate * seconds) >= 0.85
    assert refusals / replies < 0.2


@pytest.mark.parametrize("kind", [Bucket, Fixed, Sliding])
def test_so_it_does_of_a_limit_for_each_minute(kind):
    _, replies, refusals = simulate(kind(2, 60), 400, retry_after="whole")
    assert replies >= 0.85 * 800 and refusals / replies < 0.2


@pytest.mark.parametrize("share", [0.03, 0.15])
@pytest.mark.parametrize("retry_after", ["exact", "whole"])
@pytest.mark.parametrize("seconds", [5, 60])
def test_refusals_at_random_do_not_wear_the_rate_down(share, retry_after, seconds):
    clean = simulate(Random(0), seconds, retry_after=retry_after)[1]
    for seed in range(3):
        assert simulate(Random(share, seed), seconds, retry_after=retry_after)[1] > 0.7 * clean


@pytest.mark.parametrize("retry_after", ["whole", "none"])
@pytest.mark.parametrize(
    ("before", "begins", "ends"),
    [(Random(0), 0, 10), (Random(0), 5, 15), (Random(0), 5, 200), (Bucket(2), 20, 20)],
    ids=["from the start", "midway", "for minutes", "a limit is lifted"],
)
def test_the_pace_is_back_within_15_seconds_of_the_last_refusal(before, begins, ends, retry_after):
    def change(time):
        return Random(0) if time > ends else time > begins and Random(1)

    simulate(copy(before), ends + 20, retry_after=retry_after, change=change, log=(log := []))
    last = max(time for time, refused in log if refused)
    assert sum(last + 15 <= time < last + 16 for time, _ in log) >= 245


def test_random_refusals_after_a_stop_do_not_keep_the_rate_down():
    for seed in range(1, 4):
        noise = Random(0.15, seed)
        change = lambda time: noise if time > 15 else time > 5 and Random(1)  # noqa: B023, E731
        simulate(Random(0), 50, retry_after="whole", change=change, log=(log := []))
        assert sum(time > 45 for time, _ in log) > 1000


def test_a_limit_that_is_lowered_is_found():
    narrower = Bucket(5)
    _, replies, refusals = simulate(
        Bucket(50), 60, retry_after="exact", change=lambda t: t > 20 and narrower
    )
    assert replies > 0.9 * (50 * 20 + 5 * 40) and refusals / replies < 0.2


def test_a_limit_that_is_raised_is_found():
    wider = Bucket(50)
    _, replies, _ = simulate(Bucket(5), 90, retry_after="exact", change=lambda t: t > 20 and wider)
    assert replies > 5 * 20 + 50 * 45


def test_an_outage_closes_a_model_only_if_several_sessions_meet_it():
    pace = Pace()
    for now in range(1, 9):
        pace = rules.failed(pace, Traffic(now), began=now, session="a", wait=None, why="")
    assert not pace.probing
    busy = rules.failed(pace, Traffic(10, in_flight=30), began=9, session="b", wait=None, why="")
    assert not busy.probing
    pace = rules.failed(pace, Traffic(10), began=9, session="b", wait=None, why="")
    assert (pace.down, pace.closed_until) == (True, 10.5)
    assert rules.answered(
        pace, Traffic(11), began=9, prompt=True
    ).down  # it began before the outage
    assert not rules.answered(pace, Traffic(16), began=15, prompt=True).probing


def test_a_wait_of_a_day_is_probed_within_minutes():
    pace, now, waits = Pace(), 0, []
    for _ in range(6):
        pace = rules.refused(pace, Traffic(now), CallCount(now, 1), began=now, wait=86400, why="")
        waits.append(pace.closed_until - now)
        now = pace.closed_until
    assert waits == [30, 60, 120, 240, 300, 300]
