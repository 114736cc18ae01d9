"""How fast and how wide the fleet calls one model, learned from what the provider does.

These rules make a `Pace` from the last one and from an event. Redis holds one for each model that
has given trouble, and lua/lib/pacing.lua applies it. Times are seconds on Redis's clock.
"""

from __future__ import annotations

from typing import NamedTuple

from redraft.session.frozen import Replaceable

LONGEST_WAIT = 120.0
"""A provider that asks for a longer wait than this is probed before it is over."""

_FIRST_LONG_PROBE, _LAST_LONG_PROBE = 30.0, 300.0
_FAILURES_TO_CLOSE, _PROBES_TO_BE_DOWN = 3, 4
_SLOWEST, _FASTEST, _WIDEST = 1 / 60, 5000.0, 2000
_REVIEW_SECONDS, _QUIET_SECONDS = 0.25, 30
# Providers also turn calls away at random. A rate that was cut for each would sink to nothing.
_TOLERANCE, _MOST_TOLERANCE, _FUTILE_CUTS = 0.08, 1.0, 3


class Mark(NamedTuple):
    """A time, and a count of calls by then."""

    at: float
    calls: int


class Traffic(NamedTuple):
    """What Redis has counted of a model's calls."""

    now: float
    sent: int = 0
    lately: Mark = Mark(0, 0)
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
    before: float | None = None
    accepted: int = 0
    refusals: int = 0
    futile: int = 0
    """The cuts in a row after which refusals went on as before."""
    guessed_from: int = 0
    guessed_over: float = 0
    """A first rate is the calls accepted since that count, over these seconds."""


class Pace(Replaceable):
    """What has been learned of one model."""

    rate: float | None = None
    """Calls a second."""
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
    marks: tuple[Mark, ...] = ()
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
    climbs: int = 0
    """Since the last cut. Each is steeper than the one before."""
    climbed_at: float = 0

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


def probe_delay(failures: int, failing_for: float) -> float:
    """The wait before the next try. It stays short, so that the end of an outage is soon noticed."""
    return min(0.5 * 2.0 ** min(max(0, failures - 1), 9), max(4.0, failing_for / 30), 60)


def refused(
    pace: Pace, traffic: Traffic, call: Mark, *, began: float, wait: float | None, why: str
) -> Pace:
    """The pace after a rate limit turned away a `call` that was admitted at `began`, and asked for a `wait`.

    `call` is when it was sent, and the calls sent by then.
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

    # A short wait holds back the whole fleet only when its pace is far off. Else that call alone waits.
    wait, is_short = 1 if wait is None else wait, wait is None or wait <= 1
    until = max(pace.closed_until, now + wait)
    if began < (pace.failed_at if pace.probing else pace.cut.at):  # it was on its way already
        return pace if is_short else pace.replace(closed_until=until)

    is_far_off = not pace.rate and now - pace.failed_at > _QUIET_SECONDS
    # Calls that have long been below the limit would measure too little. A used-up window may be a minute long.
    memory = 65 if pace.probes and traffic.waiting else max(2, 4 / (pace.rate or 2))
    if now - max(pace.failed_at, pace.closed_until) > memory:
        pace = pace.replace(marks=(), probes=0)
    pace = _one_more_failure(pace, traffic)
    if not pace.probing:
        pace = _with_refusal(pace, call)
        is_stuck = pace.run_length >= 3 and call.at - pace.run_began > 0.5
        bearable = 1.5 + pace.tolerance * (12 + min(pace.rate or 0, 50))
        is_first_guess = not pace.rate and call.calls - traffic.lately.calls > 2
        if (pace.debt > bearable or is_first_guess) and pace.cut.at <= pace.run_began:
            pace = _cut(pace, traffic, call)
            is_far_off = not pace.cut.before
        if not is_stuck:
            return pace.replace(closed_until=until) if is_far_off or not is_short else pace
    # Nothing gets through: a window is used up, and only time helps.
    probes = pace.probes + 1 if pace.probing else 1
    down, delay = probes >= _PROBES_TO_BE_DOWN, probe_delay(probes, now - pace.failing_since)
    return _closed(
        pace.replace(probes=probes, cut=pace.cut._replace(futile=0), tolerance=_TOLERANCE),
        now + (max(wait, delay) if is_short or down else wait),
        why,
        down=down,
    )


def ignored(pace: Pace, call: Mark) -> Pace:
    """The pace after a refusal that was the call's own fault. It only must not count as accepted."""
    cut = pace.cut._replace(refusals=pace.cut.refusals + 1)
    return pace.replace(refusals=pace.refusals + 1, highest=max(pace.highest, call.calls), cut=cut)


def recounted(pace: Pace, traffic: Traffic) -> Pace:
    """The pace after a call was refused or withdrawn.

    The calls of a burst come back in any order, so the count of those accepted is right only in the end.
    """
    pace = pace.replace(highest=min(pace.highest, traffic.sent))
    pace = pace.replace(
        marks=tuple(Mark(each.at, min(each.calls, pace.accepted)) for each in pace.marks)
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
    if pace.rate or pace.probing:  # a rate that is known spends the allowance as it comes in
        return pace
    why = "The provider says that its rate limit is used up. redraft goes on when there is room."
    return pace.replace(closed_until=max(pace.closed_until, traffic.now + min(wait, 60)), why=why)


def answered(pace: Pace, traffic: Traffic, *, began: float, prompt: bool) -> Pace:
    """The pace after an answer: open again if it was a probe's, a little faster and, if it was `prompt`, wider."""
    now = traffic.now
    if pace.probing:
        if began < pace.failed_at:
            return pace
        if pace.rate and pace.cut.guessed_over and pace.marks and not pace.climbs:
            # The allowance that the first rate was guessed from had to last until now.
            cut = pace.cut._replace(guessed_over=pace.cut.guessed_over + began - pace.cut.at)
            pace = pace.replace(rate=min(pace.rate, 1.2 * _guess(pace, cut, traffic)))
        pace = pace.replace(probing=False, down=False, closed_until=now, failures=0, climbed_at=now)
    if pace.width and prompt and traffic.waiting and began >= pace.resized_at:
        width = pace.width + 1 + pace.width // 3
        pace = pace.replace(width=width if width < _WIDEST else None, resized_at=now)
    # A rate that nobody is waiting for has not been put to the test, so it does not grow.
    calls = 4 if pace.climbs or pace.cut.guessed_over else 25  # a measured rate is kept for a while
    if (
        pace.rate
        and traffic.waiting
        and now - pace.climbed_at >= max(1, min(calls / pace.rate, 60))
    ):
        rate = pace.rate * (1 + min(0.3, 0.02 * 1.5 ** min(pace.climbs, 9)))
        pace = pace.replace(
            rate=rate if rate < _FASTEST else None, climbs=pace.climbs + 1, climbed_at=now
        )
    return pace.replace(review_at=now + _REVIEW_SECONDS if pace.rate or pace.width else None)


def _one_more_failure(pace: Pace, traffic: Traffic) -> Pace:
    goes_on = pace.failures and (pace.probing or traffic.answered_at <= pace.failed_at)
    return pace.replace(
        failures=pace.failures + 1 if goes_on else 1,
        failing_since=pace.failing_since if goes_on else traffic.now,
        failed_at=traffic.now,
    )


def _closed(pace: Pace, until: float, why: str, *, down: bool) -> Pace:
    return pace.replace(closed_until=until, probing=True, down=down, why=why, review_at=0)


def _with_refusal(pace: Pace, call: Mark) -> Pace:
    mark, marks = Mark(call.at, pace.accepted), pace.marks
    goes_on = bool(marks) and mark.calls <= marks[-1].calls
    return pace.replace(
        debt=max(0, pace.debt - pace.tolerance * max(0, mark.calls - pace.debt_from)) + 1,
        debt_from=mark.calls,
        marks=(
            *(marks[:-1] if len(marks) > 1 and mark.at - marks[-2].at < 0.5 else marks[-15:]),
            mark,
        ),
        run_began=pace.run_began if goes_on else call.at,
        run_length=pace.run_length + 1 if goes_on else 1,
    )


def _cut(pace: Pace, traffic: Traffic, call: Mark) -> Pace:
    """The pace after too many refusals. If cut after cut has not ended them, the rate is not their cause."""
    now, last = traffic.now, pace.cut
    fell = bool(pace.rate and last.before and pace.rate < 0.97 * last.before)
    # A rate that is truly too high has a far greater share refused than chance does.
    is_mild = pace.accepted - last.accepted > 1.5 * (pace.refusals - last.refusals)
    futile = last.futile + 1 if fell and is_mild and now - last.at >= 0.5 else 0
    if futile >= _FUTILE_CUTS and pace.tolerance < _MOST_TOLERANCE:
        return pace.replace(
            tolerance=2 * pace.tolerance, cut=last._replace(futile=1), debt=0, climbs=4
        )
    cut = Cut(now, pace.rate, pace.accepted, pace.refusals, futile)
    if pace.rate:
        rate = min(_measured_limit(pace) or _backed_off(pace, pace.rate), 0.97 * pace.rate)
        if pace.marks[0].at < pace.closed_until:  # the wait may have been longer than it had to be
            rate = max(rate, min(1.25 * rate, 0.85 * pace.rate), pace.rate / 4)
    else:  # this is too high if the provider had saved up an allowance. The next refusals will tell
        start = traffic.lately.calls - pace.refusals + round(pace.debt)
        cut = cut._replace(
            guessed_from=start, guessed_over=max(1, call.at - traffic.lately.at - 0.5)
        )
        rate = _guess(pace, cut, traffic)
    return pace.replace(
        rate=max(_SLOWEST, rate), cut=cut, climbs=0, climbed_at=now, debt=0, review_at=now
    )


def _guess(pace: Pace, cut: Cut, traffic: Traffic) -> float:
    return max(1, traffic.sent - pace.refusals - cut.guessed_from) / cut.guessed_over


def _measured_limit(pace: Pace) -> float | None:
    """The provider's limit, if the refusals lie far enough apart to show it.

    At each refusal nothing was left of the allowance, so what was accepted between two of them is
    what the provider grants in that time.
    """
    last = pace.marks[-1]
    spans = [(last.at - each.at, last.calls - each.calls) for each in reversed(pace.marks[:-1])]
    if not (spans := [span for span in spans if span[0] >= 0.9 and span[1] > 0]):
        return None
    seconds, calls = next((span for span in spans if span[0] >= 1.9 and span[1] >= 8), spans[-1])
    return 0.99 * calls / seconds


def _backed_off(pace: Pace, rate: float) -> float:
    """The rate less the share that was refused since a recent cut, or else a little less."""
    accepted, refusals = (
        max(0, pace.accepted - pace.cut.accepted),
        pace.refusals - pace.cut.refusals,
    )
    is_recent = pace.marks[-1].at - pace.cut.at < 2
    return rate * (max(0.3, min(0.85, accepted / (accepted + refusals))) if is_recent else 0.85)
