"""How fast and how wide the fleet calls one model, learned from what the provider does.

These rules make a `Pace` from the last one and from an event. Redis holds one for each model that
has given trouble, and lua/lib/pacing.lua applies it. Times are seconds on Redis's clock.
"""

from __future__ import annotations

import math
from typing import Literal, NamedTuple

from redraft.core.validation import Replaceable

LONGEST_WAIT = 120.0
"""A provider that asks for a longer wait than this is probed before it is over."""
_LONGEST_OWN_WAIT = 5.0
"""A longer wait holds back every call to the model, and not only the one that was refused."""
RECOVERY, _DOUBLED_AFTER, _LEVEL_FOR = 15.0, 8.4, 4.0
"""A rate grows from its last cut, slowly at first, and is dropped after `RECOVERY` seconds."""

_FIRST_LONG_PROBE, _LAST_LONG_PROBE, _LONGEST_RATE_PROBE = 30.0, 300.0, 5.0
_FAILURES_TO_CLOSE, _PROBES_TO_BE_DOWN = 3, 4
_SLOWEST, _WIDEST = 0.2, 2000
_REVIEW_SECONDS, _RECOUNT_SECONDS = 0.25, 0.5
# Providers also turn calls away at random. A rate that was cut for each would sink to nothing.
_TOLERANCE, _FIRST_TOLERANCE, _FUTILE_CUTS = 0.08, 0.5, 3
_MOST_MARKS, _FEW_A_SECOND = 16, 8

Promptness = Literal["prompt", "slow", "queued"]
_OVERHEAD_TOKENS = 50
"""A call takes about as long before its first token as for this many of them."""


class CallCount(NamedTuple):
    """A time, and a count of calls by then."""

    at: float
    calls: int


class Traffic(NamedTuple):
    """What Redis has counted of a model's calls."""

    now: float
    sent: int = 0
    lately: CallCount = CallCount(0, 0)
    """The calls that had been sent a few seconds ago, or when the sending began."""
    answered_at: float = 0
    answered_from: float = 0
    """When the latest call to get an answer began."""
    in_flight: int = 0
    waiting: int = 0
    """Sessions that stand in line for the model."""


class Cut(NamedTuple):
    """The last cut of a rate, with the counts of calls as they stood."""

    at: float = 0
    accepted: int = 0
    refusals: int = 0
    defied: int = 0
    """The refusals so soon after it that the rate had hardly grown."""
    futile: int = 0
    """How many more of the cuts before it were defied than were not."""
    guessed_from: int = 0
    guessed_over: float = 0
    """A first rate is the calls accepted since that count, over these seconds."""


class Pace(Replaceable):
    """What has been learned of one model."""

    rate: float | None = None
    """Calls a second, as they stood at `grows_from`."""
    grows_from: float = 0
    width: int | None = None
    """Calls in flight."""
    closed_until: float = 0
    probing: bool = False
    """After `closed_until`, one call goes at a time, until one is answered."""
    down: bool = False
    """It is closed for an outage or a long wait, and not just for a moment."""
    why: str | None = None
    review_at: float | None = None
    """The answer to the first call after this time should be followed by `answered`."""

    refusals: int = 0
    highest: int = 0
    """The number of the latest call that was refused."""
    marks: tuple[CallCount, ...] = ()
    """The last refusals, each with the calls that had been accepted before it."""
    run_began: float = 0
    run_length: int = 0
    """The last refusals, between which no call was accepted."""
    debt: float = 0
    """The refusals beyond those that the accepted calls make up for."""
    debt_from: int = 0
    tolerance: float = _TOLERANCE
    """The refusals that one accepted call makes up for."""
    cut: Cut = Cut()

    failures: int = 0
    """In a row, with no answer between them."""
    failing_since: float = 0
    failed_at: float = 0
    failed_for: str | None = None
    """The one session that all of those were for, if it was only one."""
    probes: int = 0
    resized_at: float = 0

    @property
    def accepted(self) -> int:
        """The calls that were accepted before the latest refusal."""
        return self.highest - self.refusals

    def rate_at(self, now: float) -> float | None:
        """The rate with its growth, which finds out whether a limit has risen or gone."""
        age = max(0, now - self.grows_from)
        if not self.rate or age >= RECOVERY:
            return None
        return self.rate * math.pow(2, (age / _DOUBLED_AFTER) ** 4)


def probe_delay(failures: int, failing_for: float) -> float:
    """The wait before the next try. It stays short, so that the end of an outage is soon noticed."""
    return min(0.5 * 2.0 ** min(max(0, failures - 1), 9), max(4.0, failing_for / 30), 60)


def refused(
    pace: Pace,
    traffic: Traffic,
    call: CallCount,
    *,
    began: float,
    wait: float | None,
    why: str,
    in_a_run: bool = False,
) -> Pace:
    """The pace after a rate limit turned away a `call` that was admitted at `began`, and asked for a `wait`.

    `call` is when it was sent, and the calls sent by then. With `in_a_run`, its worker has had so many
    refusals in a row that they cannot be chance.
    """
    now = traffic.now
    pace = recounted(
        pace.replace(refusals=pace.refusals + 1, highest=max(pace.highest, call.calls), why=why),
        traffic,
    )
    if wait is not None and wait > LONGEST_WAIT:
        if pace.down and began < pace.failed_at:
            return pace
        pace = _one_more_failure(pace, traffic)
        probe = min(wait, _FIRST_LONG_PROBE * 2 ** min(pace.failures - 1, 9), _LAST_LONG_PROBE)
        return _closed(pace, now + probe, why, down=True)

    # A short wait holds back the whole fleet only if its pace is far off, or no other call gets through.
    if wait is None:
        wait = 1
    is_short = wait <= 1
    until = max(pace.closed_until, now + wait)
    if began < (pace.failed_at if pace.probing else pace.cut.at):  # it was on its way already
        return pace if is_short else pace.replace(closed_until=until)

    if not (pace.probing or pace.rate_at(now)):
        pace = pace.replace(rate=None)
    # Calls that have long been below the limit would measure too little. A used-up window may be a minute long.
    if pace.probes and traffic.waiting:
        memory = 65.0
    elif pace.rate:
        memory = RECOVERY
    else:
        memory = 2
    if now - max(pace.failed_at, pace.closed_until) > memory:
        pace = pace.replace(marks=(), probes=0)
    pace = _one_more_failure(pace, traffic)
    if not pace.probing:
        pace = _with_refusal(pace, call)
        is_stuck = pace.run_length >= 3 and call.at - pace.run_began > 0.5
        is_too_many = pace.debt > _bearable_debt(pace, traffic) or (in_a_run and not pace.rate)
        is_far_off = is_too_many and not pace.rate and len(pace.marks) < _MOST_MARKS
        if is_too_many and pace.cut.at <= pace.run_began:
            pace = _cut(pace, traffic, call)
        # The first rate is right only once the calls that were withdrawn are counted.
        if is_far_off:
            until = max(until, now + _RECOUNT_SECONDS)
        if not is_stuck:
            is_alone = not (pace.rate or traffic.in_flight or traffic.waiting)
            is_believed = is_alone or wait > _LONGEST_OWN_WAIT or (pace.rate and not is_short)
            return pace.replace(closed_until=until) if is_far_off or is_believed else pace
    # Nothing gets through: a window is used up, and only time helps.
    probes = pace.probes + 1 if pace.probing else 1
    down = probes >= _PROBES_TO_BE_DOWN
    delay = min(probe_delay(probes, now - pace.failing_since), _LONGEST_RATE_PROBE)
    return _closed(
        pace.replace(probes=probes),
        now + (max(wait, delay) if is_short or down else wait),
        why,
        down=down,
    )


def ignored(pace: Pace, call: CallCount) -> Pace:
    """The pace after a refusal that was the call's own fault. It only must not count as accepted."""
    cut = pace.cut._replace(refusals=pace.cut.refusals + 1)
    return pace.replace(refusals=pace.refusals + 1, highest=max(pace.highest, call.calls), cut=cut)


def recounted(pace: Pace, traffic: Traffic) -> Pace:
    """The pace after a call was refused or withdrawn.

    The calls of a burst come back in any order, so the count of those accepted is right only in the end.
    """
    pace = pace.replace(highest=min(pace.highest, traffic.sent))
    pace = pace.replace(
        marks=tuple(CallCount(each.at, min(each.calls, pace.accepted)) for each in pace.marks)
    )
    if pace.rate and pace.cut.guessed_over and traffic.now - pace.cut.at < 1:
        return pace.replace(rate=min(pace.rate, _guess(pace, pace.cut, traffic)))
    return pace


def failed(
    pace: Pace, traffic: Traffic, *, began: float, session: str, wait: float | None, why: str
) -> Pace:
    """The pace after a call met an outage. One session's failures alone may be its own."""
    if pace.down and began < pace.failed_at:
        return pace
    pace = _one_more_failure(pace, traffic)
    pace = pace.replace(
        failed_for=session if pace.failures == 1 or pace.failed_for == session else None
    )
    # While most of the latest calls are still under way, the few that failed fast say little.
    is_general = pace.failures >= max(_FAILURES_TO_CLOSE, traffic.in_flight) and not pace.failed_for
    if not (pace.probing or is_general):
        return pace
    probes = pace.probes + 1 if pace.down else 1
    probe = max(
        probe_delay(probes, traffic.now - pace.failing_since), min(wait or 0, _FIRST_LONG_PROBE)
    )
    # The time that an outage takes says nothing of the rate limit.
    return _closed(pace.replace(marks=(), probes=probes), traffic.now + probe, why, down=True)


def crowded(pace: Pace, traffic: Traffic, *, began: float, crowd: int) -> Pace:
    """The pace after a call that stood long in the server's own queue, as one of a `crowd`."""
    crowd = max(crowd, min(traffic.in_flight, 2 * crowd))
    if began < pace.resized_at or crowd < 2:
        return pace
    width = max(1, min(pace.width or _WIDEST, crowd) // 2)
    return pace.replace(width=width, resized_at=traffic.now, review_at=traffic.now)


def used_up(pace: Pace, traffic: Traffic, *, wait: float) -> Pace:
    """The pace after a reply's headers said that nothing is left for `wait` seconds."""
    # A rate that is known spends the allowance as it comes in.
    if pace.rate_at(traffic.now) or pace.probing:
        return pace
    why = "The provider says that its rate limit is used up. redraft goes on when there is room."
    return pace.replace(closed_until=max(pace.closed_until, traffic.now + min(wait, 60)), why=why)


def answered(pace: Pace, traffic: Traffic, *, began: float, prompt: bool) -> Pace:
    """The pace after an answer: open again if it was a probe's and, if it was `prompt`, wider."""
    now = traffic.now
    if pace.probing:
        if began < pace.failed_at:
            return pace
        if pace.rate and pace.cut.guessed_over and pace.marks:
            # The allowance that the first rate was guessed from had to last until now.
            cut = pace.cut._replace(guessed_over=pace.cut.guessed_over + began - pace.cut.at)
            lasting = max(1.2 * _guess(pace, cut, traffic), pace.rate / 12)
            pace = pace.replace(rate=min(pace.rate, lasting))
        if pace.rate and pace.accepted <= pace.cut.guessed_from:  # it was guessed from nothing
            pace = pace.replace(rate=None)
        grows_from = max(pace.failed_at, now - _LONGEST_RATE_PROBE)
        pace = pace.replace(
            probing=False, down=False, closed_until=now, failures=0, grows_from=grows_from
        )
    if pace.width and prompt and traffic.waiting and began >= pace.resized_at:
        width = pace.width + 1 + pace.width // 3
        pace = pace.replace(width=width if width < _WIDEST else None, resized_at=now)
    return pace.replace(review_at=now + _REVIEW_SECONDS if pace.width else None)


def _one_more_failure(pace: Pace, traffic: Traffic) -> Pace:
    goes_on = pace.failures and (pace.probing or traffic.answered_at <= pace.failed_at)
    return pace.replace(
        failures=pace.failures + 1 if goes_on else 1,
        failing_since=pace.failing_since if goes_on else traffic.now,
        failed_at=traffic.now,
    )


def _closed(pace: Pace, until: float, why: str, *, down: bool) -> Pace:
    return pace.replace(closed_until=until, probing=True, down=down, why=why, review_at=0)


def _with_refusal(pace: Pace, call: CallCount) -> Pace:
    mark, marks = CallCount(call.at, pace.accepted), pace.marks
    goes_on = bool(marks) and mark.calls <= marks[-1].calls
    # Until refusals have gone on for some seconds, only a great many of them are worth slowing down for.
    is_early = not pace.rate and len(marks) < _MOST_MARKS
    tolerance = max(pace.tolerance, _FIRST_TOLERANCE) if is_early else pace.tolerance
    is_close = len(marks) > 1 and mark.at - marks[-2].at < 0.5
    kept = marks[:-1] if is_close else marks[1 - _MOST_MARKS :]
    cut = pace.cut
    if cut.at + 0.5 < call.at < pace.grows_from + _LEVEL_FOR:
        cut = cut._replace(defied=cut.defied + 1)
    return pace.replace(
        cut=cut,
        debt=max(0, pace.debt - tolerance * max(0, mark.calls - pace.debt_from)) + 1,
        debt_from=mark.calls,
        marks=(*kept, mark),
        run_began=pace.run_began if goes_on else call.at,
        run_length=pace.run_length + 1 if goes_on else 1,
    )


def _bearable_debt(pace: Pace, traffic: Traffic) -> float:
    """The more calls there are, the more refusals come together by chance."""
    if pace.rate:
        has_grown = (pace.rate_at(traffic.now) or 0) > 1.1 * pace.rate
        has_seen_chance = pace.cut.defied or pace.tolerance != _TOLERANCE
        if has_grown and pace.rate < _FEW_A_SECOND and not has_seen_chance:
            return 0  # its growth explains the refusal, and each is a large share of so few calls
        return 0.5 + pace.tolerance * (9 + min(pace.rate, 60))
    return 12 + traffic.in_flight / 3  # calls that left together are refused in any order


def _cut(pace: Pace, traffic: Traffic, call: CallCount) -> Pace:
    """The pace after too many refusals. If cut after cut has not ended them, the rate is not their cause."""
    now, last, present = traffic.now, pace.cut, pace.rate_at(traffic.now)
    accepted, refusals = pace.accepted - last.accepted, pace.refusals - last.refusals
    # A rate that is truly too high has a far greater share refused than chance does.
    level_for = min(now, pace.grows_from + _LEVEL_FOR) - last.at - 0.5
    is_defied = last.defied > max(0, _TOLERANCE * (pace.rate or 0) * level_for)
    is_futile = is_defied and accepted > 1.5 * refusals
    futile = last.futile + 1 if is_futile else max(0, last.futile - 1)
    if present and is_futile and futile >= _FUTILE_CUTS:
        return pace.replace(
            tolerance=max(_FIRST_TOLERANCE, 2.5 * refusals / accepted),
            cut=last._replace(futile=0, defied=0),
            debt=0,
            grows_from=now - _DOUBLED_AFTER,
        )
    cut, grows_from = Cut(now, pace.accepted, pace.refusals, futile=futile), now
    if pace.rate and present:
        rate = min(_next_rate(pace, pace.rate, present), 0.97 * present)
        if last.guessed_over and now - last.at < _LEVEL_FOR and rate < 0.6 * pace.rate:
            grows_from -= _LEVEL_FOR + 1  # so short a time may measure too little
    else:  # this is too high if the provider had saved up an allowance. The next refusals will tell
        start = max(0, traffic.lately.calls - pace.refusals + round(pace.debt))
        cut = cut._replace(
            guessed_from=start, guessed_over=max(1, call.at - traffic.lately.at - 0.5)
        )
        rate = _guess(pace, cut, traffic)
    return pace.replace(
        rate=max(_SLOWEST, rate), grows_from=grows_from, cut=cut, debt=0, tolerance=_TOLERANCE
    )


def _next_rate(pace: Pace, before: float, present: float) -> float:
    """What was measured since the cut to the rate `before`, raised where that is likely too little."""
    rate = _measured_limit(pace) or _backed_off(pace, before)
    if pace.marks[-2:][0].at < pace.closed_until:  # the wait may have been longer than it had to be
        rate = max(rate, min(1.25 * rate, 0.85 * before), before / 4)
    elif rate > 1.06 * before:  # a window's allowance was partly unused
        rate += (rate - before) / 2
    if present > 2 * before:  # it has had to grow far, so the average says little
        rate = max(rate, min(present / 2, 4 * before))
    was_a_close_guess = pace.cut.guessed_over and rate > 0.75 * before
    if was_a_close_guess and pace.run_length < 2:
        rate = max(rate, 0.92 * before)
    # If most calls get through, a stop before them says little.
    if pace.probes and pace.run_length < 3:
        rate = max(rate, 0.6 * before)
    return rate


def _guess(pace: Pace, cut: Cut, traffic: Traffic) -> float:
    return max(_SLOWEST, max(1, traffic.sent - pace.refusals - cut.guessed_from) / cut.guessed_over)


def _measured_limit(pace: Pace) -> float | None:
    """The provider's limit, if the refusals lie far enough apart to show it.

    At each refusal nothing was left of the allowance, so what was accepted between two of them is
    what the provider grants in that time.
    """
    last = pace.marks[-1]
    spans = [(last.at - each.at, last.calls - each.calls) for each in reversed(pace.marks[:-1])]
    usable = [(seconds, calls) for seconds, calls in spans if seconds >= 0.9 and calls > 0]
    if not usable:
        return None
    ample = [(seconds, calls) for seconds, calls in usable if seconds >= 1.9 and calls >= 8]
    seconds, calls = ample[0] if ample else usable[-1]
    return (0.98 * calls + 0.3) / seconds  # part of a call's allowance was left each time


def _backed_off(pace: Pace, rate: float) -> float:
    """The rate less the share that was refused since a recent cut, or else a little less."""
    accepted = max(0, pace.accepted - pace.cut.accepted)
    refusals = pace.refusals - pace.cut.refusals
    is_recent = pace.marks[-1].at - pace.cut.at < 2
    if not is_recent:
        return rate * 0.85
    return rate * max(0.3, min(0.85, accepted / (accepted + refusals)))


class Latency:
    """One model's recent times, against the best that it has shown.

    Without this, a slow server given many calls would start each one too late to finish it, and
    every call would be paid for and thrown away.
    """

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
        if share < 1 / 16 or (self._slowness < 2 and share < 1 / 2):
            return "prompt"
        return "slow"
