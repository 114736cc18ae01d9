"""A batch's rules, against simulated batches."""

import random
from collections import Counter
from dataclasses import dataclass

import pytest

from redraft.batches.feeding import FIRST_WAVE, Counts, Trip, next_step

ATTEMPTS = 3


@dataclass
class Row:
    number: int
    tries: int = 0
    stumbles: int = 0
    place: str = "backlog"
    until: int = 0


def simulate(size, outcome, **terms):
    """Feeds rows as lua/batch/feed.lua does. A call takes one tick, and a backoff two.

    `outcome` gives "pass", "miss", "fail" or "stumble" for a row. Gives the trip, the rows and the calls in order.
    """
    rows, since_start, calls = [Row(n) for n in range(size)], Counter(), []
    for tick in range(300):
        for row in rows:
            if row.place == "running":
                _end_call(row, outcome(row), since_start, tick)
                calls.append((tick, row.number, row.tries))
            elif row.place in ("backoff", "blocked") and row.until <= tick:
                row.place = "backlog" if row.place == "backoff" else "running"
        places = Counter(row.place for row in rows)
        open_rows = [row for row in rows if row.place not in ("passed", "exhausted", "failed")]
        if not open_rows:
            break
        counts = Counts(
            rows=size,
            running=places["running"],
            blocked=places["blocked"],
            passed=places["passed"],
            stumbled=sum(bool(row.stumbles) for row in open_rows),
            fresh=sum(not row.tries for row in open_rows),
            late=sum(not row.tries and row.stumbles > 1 for row in open_rows),
            seconds=tick,
            **since_start,
            **{"breaker": True, "sealed": True} | terms,
        )
        if isinstance(step := next_step(counts), Trip):
            return step, rows, calls
        room = min(step.most_sent, (step.most_out or 10**9) - counts.running - counts.blocked)
        first = [row for row in rows if row.place == "backlog" and not row.tries]
        retries = sorted(
            (row for row in rows if row.place == "backlog" and row.tries), key=lambda row: row.tries
        )
        order = {
            "first_attempts": first,
            "retries": retries[::-1],
            "retries_first": retries[::-1] + first,
            "any": first + retries,
            "last": first[::-1] + retries,
        }
        for row in order[step.rows][: max(0, room)]:
            row.place = "running"
    return None, rows, calls


def _end_call(row, outcome, since_start, tick):
    if outcome == "stumble":
        row.place, row.stumbles, row.until = "blocked", row.stumbles + 1, tick + 2
    elif outcome == "fail":
        row.place = "failed"
        since_start["bad"] += 1
    else:
        since_start["retried" if row.tries else "good"] += 1
        row.tries, row.stumbles, row.until = row.tries + 1, 0, tick + 2
        row.place = (
            "passed" if outcome == "pass" else "backoff" if row.tries < ATTEMPTS else "exhausted"
        )
        since_start["spent"] += row.place == "exhausted"


def by_chance(seed, **shares):
    luck = random.Random(seed)
    return lambda row: luck.choices([*shares], [*shares.values()])[0]


def test_the_window_starts_small_and_soon_is_wide():
    _, _, calls = simulate(3000, lambda row: "pass")
    assert list(Counter(tick for tick, *_ in calls).values())[:4] == [FIRST_WAVE, 120, 360, 500]


@pytest.mark.parametrize("seed", range(5))
def test_a_batch_that_mostly_fails_is_stopped_early_and_one_that_partly_fails_is_not(seed):
    trip, _, calls = simulate(3000, by_chance(seed, fail=9, **{"pass": 1}))
    assert trip == Trip("failing") and len(calls) <= 100
    assert simulate(1000, by_chance(seed, fail=1, **{"pass": 4}))[0] is None


def test_a_large_batch_in_which_nothing_passes_is_stopped_and_a_small_one_is_not():
    trip, _, calls = simulate(5000, lambda row: "miss")
    assert trip == Trip("hopeless") and len(calls) < 600
    assert simulate(150, lambda row: "miss")[0] is None


@pytest.mark.parametrize("seed", range(5))
def test_one_in_which_few_pass_or_only_late_runs_on(seed):
    assert simulate(1000, by_chance(seed, miss=97, **{"pass": 3}))[0] is None
    assert simulate(1000, lambda row: "pass" if row.tries == ATTEMPTS - 1 else "miss")[0] is None


def test_under_a_budget_first_attempts_go_before_retries():
    _, _, calls = simulate(1000, lambda row: "miss" if row.number % 2 else "pass", has_budget=True)
    assert [tries for *_, tries in calls[:1000]] == [1] * 1000


@pytest.mark.parametrize(
    "poison", [range(1), range(60), range(0, 600, 2)], ids=["one", "the first", "half"]
)
def test_rows_that_never_get_an_answer_hold_up_no_other(poison):
    def outcome(row):
        return (
            ("stumble" if row.stumbles < 50 else "fail")
            if row.number in poison
            else "pass"
            if row.tries
            else "miss"
        )

    _, rows, calls = simulate(600, outcome, has_budget=True)
    assert all(row.place == "passed" for row in rows if row.number not in poison)
    assert max(tick for tick, number, _ in calls if number not in poison) < 50


def test_an_outage_touches_few_rows():
    _, rows, _ = simulate(300, lambda row: "stumble")
    assert sum(bool(row.stumbles) for row in rows) <= 2 * FIRST_WAVE + 2
