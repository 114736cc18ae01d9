"""Which of a batch's rows may start now, and when a batch should stop by itself.

`next_step` is the rule over a batch's counters, and lua/feed.lua applies it. It gives ceilings and
not amounts, so two workers that feed one batch at once do no harm.
"""

from __future__ import annotations

import asyncio
import math
from collections import Counter
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, fields
from typing import Literal

from redraft.batches.applying import finish_submit
from redraft.batches.store import BatchStore
from redraft.core.attempt import Attempt
from redraft.core.errors import Unavailable
from redraft.core.status import Status
from redraft.core.validation import clip
from redraft.delivery.rules import MOST_CALLS, Owner
from redraft.storage.store import Store

FIRST_WAVE = 40
_MOST_SENT, _MOST_BLOCKED, _SPARE = 500, 200, 2
_MOST_DEFERRED = 10 * MOST_CALLS
_BREAKER_FAILURES, _BREAKER_ROWS = 20, 500
_LARGE_BATCH, _FEWEST_TRIAL_ROWS, _MOST_TRIAL_ROWS, _TRIAL_SECONDS = 200, 30, 100, 60
_FIRST_WAVE_WITH_EXAMPLES, _TRIAL_ROWS_WITH_EXAMPLES = 16, 150

_ROWS_TO_READ = 200


@dataclass(frozen=True, slots=True)
class Counts:
    """A running batch's counters. storage/README.md explains each."""

    rows: int = 0
    sent: int = 0
    running: int = 0
    blocked: int = 0
    stumbled: int = 0
    fresh: int = 0
    late: int = 0
    passed: int = 0
    paused: int = 0
    good: int = 0
    bad: int = 0
    retried: int = 0
    spent: int = 0
    first_wave: int = 0
    deferred: int = 0
    target: int = 0
    exhausted: int = 0
    working: int = 0
    max_tokens: int = 0
    max_cost: int = 0
    spent_tokens: int = 0
    spent_cost: int = 0
    row_tokens: int = 0
    row_cost: int = 0
    row_lines: int = 0
    has_stages: bool = False
    has_examples: bool = False
    breaker: bool = False
    sealed: bool = False
    has_budget: bool = False
    sample_only: bool = False
    in_rounds: bool = False
    """Its calls go into provider batches."""
    seconds: float = 0
    """Since it was last started or resumed."""

    @property
    def sound(self) -> int:
        """The rows that speak against the breaker. In a pipeline, a good first stage is not enough."""
        return self.passed + self.paused + self.exhausted if self.has_stages else self.good

    @classmethod
    def of(cls, stored: Mapping[str, str], now: float) -> Counts:
        """From a batch's stored fields."""
        numbers = {
            each.name: max(0, int(stored.get(each.name, 0)))
            for each in fields(cls)
            if each.type == "int"
        }
        return cls(
            **numbers | {"rows": sum(int(stored.get(status, 0)) for status in Status)},
            has_stages="pipeline" in stored,
            has_examples="examples" in stored,
            breaker="breaker" in stored,
            sealed="sealed" in stored,
            has_budget="max_tokens" in stored or "max_cost" in stored,
            sample_only=stored.get("admits") == "sample",
            in_rounds="deferred" in stored and now < Owner.of(stored, has_backlog=True).live_at,
            seconds=now - int(stored.get("started", 0)) / 1000,
        )


@dataclass(frozen=True, slots=True)
class Feed:
    """Let rows in, until `most_sent` are queued or `most_out` are queued, running or held up."""

    rows: Literal["sample", "first_attempts", "retries", "retries_first", "any", "last"]
    """Which rows, and in what order. `any` puts first attempts first, and `last` takes them from the end."""
    most_sent: int
    most_out: int | None = None


@dataclass(frozen=True, slots=True)
class Trip:
    """Pause the batch: its rows mostly fail, or none can pass."""

    why: Literal["failing", "hopeless"]


def next_step(counts: Counts) -> Feed | Trip:
    """What to do with a running batch now."""
    c = counts
    if c.breaker and _mostly_fail(c):
        return Trip("failing")
    unproven = c.breaker and c.rows >= _LARGE_BATCH and not (c.passed or c.paused or c.sample_only)
    if unproven and c.spent >= _trial_rows(c):
        return Trip("hopeless")

    most_sent = _MOST_SENT if c.blocked - c.stumbled < _MOST_BLOCKED else 0
    window = _window(c)
    if c.sample_only:
        return Feed("sample", most_sent, window)
    if not c.in_rounds:
        if window and _is_full_of_failures(c, window):
            # Some rows from far away show whether it is these rows or the model.
            return Feed("last", most_sent, c.stumbled + _SPARE)
        if unproven:  # the early rows use all their attempts first, to show whether any can pass
            enough = c.good >= _trial_rows(c) and c.seconds < _TRIAL_SECONDS
            return Feed("retries" if enough else "retries_first", most_sent, window)
    if c.target:  # a row that has been paid for in part is the nearest to passing
        return Feed("retries_first", most_sent, window)
    # A budget that runs out should leave a draft for every row, and not three for some.
    first_attempts_remain = c.fresh > c.late or not c.sealed
    if c.has_budget and first_attempts_remain:
        return Feed("first_attempts", most_sent, window)
    return Feed("any", most_sent, window)


def _mostly_fail(c: Counts) -> bool:
    failures, watched = _BREAKER_FAILURES, _BREAKER_ROWS
    # Rows that fail end a round before those that pass, so all of a wave must count.
    if c.in_rounds:
        failures = max(failures, _trial_rows(c) // 2 + 1)
        watched = 2 * MOST_CALLS
    return c.bad >= failures and c.bad > c.sound and c.bad + c.sound <= watched


def _trial_rows(c: Counts) -> int:
    """How many rows must use all their attempts, with no pass, before the batch counts as hopeless."""
    if c.in_rounds:
        return min(c.rows, MOST_CALLS)
    if c.has_examples:  # a single pass may turn it round
        return _TRIAL_ROWS_WITH_EXAMPLES
    return min(_MOST_TRIAL_ROWS, max(_FEWEST_TRIAL_ROWS, c.rows // 10))


def _window(c: Counts) -> int | None:
    """How many rows may be out at once. It widens with each answer, so the breaker has rows left to save."""
    answered = c.good + c.retried
    if c.in_rounds:  # an answer takes hours, so the first wave is a whole provider batch
        most = _MOST_DEFERRED
        if c.breaker:
            most = min(most, MOST_CALLS + 2 * answered)
        return max(0, most - c.deferred) + c.blocked
    if c.has_examples:  # rows that start together can learn nothing from each other
        return (c.first_wave or _FIRST_WAVE_WITH_EXAMPLES) + answered // 4
    if c.first_wave or c.breaker:
        return (c.first_wave or FIRST_WAVE) + 2 * answered
    return None


def _is_full_of_failures(c: Counts, window: int) -> bool:
    """Whether the window is taken up by rows whose calls keep failing, and may still be exceeded."""
    out = c.sent + c.running + c.working + c.blocked
    return out >= window and out - c.stumbled < _SPARE and c.stumbled < window + FIRST_WAVE


def most_begun(counts: Counts) -> int | None:
    """How many rows of a pipeline may be under way: those that its budget can finish and its target needs."""
    c, limits = counts, []
    if c.max_tokens:
        limits.append((c.max_tokens - c.spent_tokens) // c.row_tokens if c.row_tokens else 1)
    if c.max_cost:
        limits.append((c.max_cost - c.spent_cost) // c.row_cost if c.row_cost else 1)
    if c.target and not c.sample_only:
        limits.append(math.ceil((c.target - c.passed - c.paused) / max(1, c.row_lines)))
    return max(1, min(limits)) if limits and c.has_stages else None


def failing_message(counts: Counts, last_error: str) -> str:
    """Why a batch whose rows mostly fail is paused."""
    return (
        f"{counts.bad} of the first {counts.bad + counts.sound} rows failed. The last: {last_error}"
    )


def hopeless_message(counts: Counts, best_attempts: Iterable[Attempt]) -> str:
    """Why a batch in which nothing passes is paused, with the check that most of these attempts fail."""
    attempts = list(best_attempts)
    failed = Counter(name for each in attempts for name in _failed_checks(each))
    message = f"None of the first {counts.spent} rows passed with all its attempts."
    if failed:
        name, rows = failed.most_common(1)[0]
        message += f" {rows} of {len(attempts)} fail '{name}'."
        said = [
            each.feedback for each in attempts if each.feedback and name in _failed_checks(each)
        ]
        if said:
            message += f" For example: {clip(said[0], 300)}"
    return f"{message}\nChange the prompt, the check or the model, or submit it with --no-breaker."


def _failed_checks(attempt: Attempt) -> list[str]:
    if attempt.flaw:
        return [f"usable reply ({attempt.flaw})"]
    lowest = min(attempt.scores.values(), default=1)
    names = [
        name
        for name, score in attempt.scores.items()
        if score < 1 and (score < attempt.threshold or score == lowest)
    ]
    # Where each row has its own terms, as in "contains:cat", only the kind of check is common to them.
    return list(dict.fromkeys([*names, *(name.partition(":")[0] for name in names)]))


async def feed(store: Store, id: str, fields: Mapping[str, str], now: float) -> str | None:
    """Take the next step for a batch that has these stored fields. Gives an error that is news."""
    try:
        await _step(store, id, fields, now)
    except Exception as error:  # one damaged batch must not hold up the others
        if await store.scripts.run("batches/note_feed_error", id=id, message=str(error)):
            return str(error)
    return None


def needs_the_database(fields: Mapping[str, str]) -> bool:
    """Whether a batch that is due has something for `serve_due_batch` to do."""
    return (
        "pending" in fields
        or fields.get("state") == "stopping"
        or fields.get("spilled", "0") != "0"
        or fields.get("woken", "0") != "0"
    )


async def serve_due_batch(store: Store, id: str, fields: Mapping[str, str]) -> None:
    """Do what a batch needs of the database. It is apart from `feed`, which must not wait for that."""
    if "pending" in fields:
        await finish_submit(store, id, wait=False)
    for name in fields:
        if name.startswith("woken:"):
            await store.sessions.wake(name.removeprefix("woken:"), id)
    if fields["state"] == "stopping":
        await store.of(BatchStore).close_rows(id)
    elif fields["state"] == "running" and fields.get("admits") != "none":
        await store.of(BatchStore).fetch_spilled(id)


async def _step(store: Store, id: str, fields: Mapping[str, str], now: float) -> None:
    if fields["state"] != "running" or fields.get("admits") == "none":
        return
    counts = Counts.of(fields, now)
    step, starts = next_step(counts), fields.get("starts")
    if isinstance(step, Feed):
        await store.scripts.run(
            "batches/feed",
            id=id,
            starts=starts,
            rows=step.rows,
            most_sent=step.most_sent,
            most_out=step.most_out,
            most_begun=most_begun(counts),
        )
        return
    if step.why == "failing":
        message = failing_message(counts, fields.get("last_error", ""))
    else:
        attempts = []
        with suppress(Unavailable, TimeoutError):  # the batch must stop, with examples or without
            async with asyncio.timeout(2):
                attempts = await _best_of_early_rows(store, id)
        message = hopeless_message(counts, attempts)
    await store.scripts.run("batches/feed", id=id, starts=starts, trip=message)


async def _best_of_early_rows(store: Store, id: str) -> list[Attempt]:
    ids, _ = await store.of(BatchStore).rows(id, None, _ROWS_TO_READ)
    rows = await store.sessions.read_many(ids)
    rows += await store.sessions.read_many([stage for row in rows for stage in row.stage_ids])
    ended = (each for each in rows if each.status is Status.EXHAUSTED)
    return [each.attempt(best.number) for each in ended if (best := each.progress.best)]
