"""Tells a fault of one row from a fault of the server or the account, by evidence.

An outage must cost a session nothing, however long it lasts. But some inputs make a server crash,
hang or refuse every time, and those must end. So a failure counts against the row only if the
model has answered another call since the last one. Where there are no others, a canary stands in.
"""

from __future__ import annotations

from typing import NamedTuple

from redraft.core.progress import FailedCalls
from redraft.limits.pace import Pace, Traffic
from redraft.llm.errors import Kind

MOST_STRIKES: dict[Kind, int] = {
    "unavailable": 12,
    "crash": 8,
    "lost": 5,
    "timeout": 3,
    "crowded": 3,
    "denied": 3,
    "rejected": 1,
    "refused": 12,
}
ANSWERED, SILENT = "answered", "silent"
"""What a canary can meet, besides an error that an input could cause."""
SHORT_DOUBT, _USUAL_DOUBT, _LONGEST_DOUBT = 5, 60, 600
_CANARY_STRIKES = 3
_MOST_TIMEOUTS, _FEW_REFUSALS = 6, 3
_WAIT_TO_BE_ALONE = 60


class Failure(NamedTuple):
    """One failed call. `call` tells it from the session's other calls."""

    call: str
    model: str
    kind: Kind
    began: float
    crowd: int
    """The calls in flight to the model when it began, itself included."""
    error: str = ""
    """A digest of the provider's words, which is the same for the same error."""


def needs_canary(
    before: FailedCalls | None,
    failure: Failure,
    pace: Pace,
    traffic: Traffic,
    *,
    failed_before: bool,
) -> bool:
    """Whether other calls show too little to judge a failure, and it is time to find out.

    A server in trouble may answer a canary and nothing else, so it is given time to recover. It gets
    the most if the trouble began for several rows at once, and no later call has been answered.
    """
    before = _so_far(before, failure, traffic)
    if _has_proof(before, failure, traffic) or failure.kind == "crowded":
        return False
    if failure.kind == "rejected":
        return True
    if failure.kind == "timeout":
        return before.count > 0
    if before.proofs or failed_before or failure.kind == "denied":
        patience = SHORT_DOUBT
    elif pace.down and traffic.answered_from < before.since:
        patience = _LONGEST_DOUBT
    else:
        patience = _USUAL_DOUBT
    return failing_for(before, pace, traffic) >= patience


def failing_for(failed_calls: FailedCalls, pace: Pace, traffic: Traffic) -> float:
    """The seconds for which this call has been failing or, if that is longer, its model has been down."""
    since = min(failed_calls.since, pace.failing_since) if pace.down else failed_calls.since
    return traffic.now - since


def after_failure(
    before: FailedCalls | None,
    failure: Failure,
    traffic: Traffic,
    *,
    down: bool,
    canary: str | None,
) -> FailedCalls:
    """The failed calls with one more, given whether the model is `down`, and what any `canary` met."""
    before = _so_far(before, failure, traffic)
    after = before.replace(
        model=failure.model,
        at=traffic.now,
        count=before.count + 1,
        error=failure.error,
        refusals=0,
        crowd=max(failure.crowd, traffic.in_flight + 1),
    )
    # A server that gives the row one error every time, and the canary another, does tell them apart.
    is_told_apart = failure.error == before.error and canary not in (failure.error, SILENT)
    if canary not in (None, ANSWERED) and not is_told_apart:
        return after.replace(strikes=0, proofs=0, timeouts=0, suspect=False, alone_until=0)

    if failure.kind in ("timeout", "crowded"):  # other calls may be the cause of these
        proof = canary is None and not down and _has_proof(before, failure, traffic)
        strikes = int(proof or after.crowd == 1)
    elif canary:
        proof, strikes = True, _CANARY_STRIKES
    else:
        proof = not down and _has_proof(before, failure, traffic)
        strikes = int(proof)
    after = after.replace(
        strikes=before.strikes + strikes,
        proofs=before.proofs + 1 if proof else before.proofs,
        timeouts=before.timeouts + 1 if failure.kind == "timeout" else before.timeouts,
        suspect=before.suspect or proof or failure.kind == "crowded",
    )
    is_out = after.strikes >= MOST_STRIKES[failure.kind]
    if after.crowd == 1:
        return after.replace(alone_until=0)
    if is_out and failure.kind in ("crash", "crowded") and not after.alone_until:
        return after.replace(alone_until=traffic.now + _WAIT_TO_BE_ALONE)
    return after


def turned_away(
    before: FailedCalls | None,
    failure: Failure,
    traffic: Traffic,
    *,
    is_row: bool,
    probing: bool,
    for_long: bool,
) -> FailedCalls:
    """The failed calls after a rate limit. Some providers refuse in that way a call that can never fit.

    A call that stops the model `for_long`, or a row that is refused twice, goes to the back of its line.
    """
    before = _so_far(before, failure, traffic)
    is_first = before.error != failure.error
    refusals = before.refusals
    if not is_first and traffic.answered_from > before.at:
        refusals += 1
    went_last = before.count >= (1 if for_long else 2)
    suspect = not probing and refusals >= (1 if went_last else _FEW_REFUSALS)
    goes_last = for_long or suspect or (is_row and not is_first)
    return before.replace(
        at=traffic.now,
        error=failure.error,
        count=before.count + 1 if goes_last else before.count,
        strikes=before.strikes + 1 if suspect else before.strikes,
        refusals=refusals,
        suspect=suspect,
    )


def is_hopeless(failed_calls: FailedCalls, kind: Kind) -> bool:
    """Whether the session should end, after a last failure of this kind."""
    if failed_calls.at < failed_calls.alone_until:
        return False
    return failed_calls.strikes >= MOST_STRIKES[kind] or failed_calls.timeouts >= _MOST_TIMEOUTS


def has_stood_out_long(failed_calls: FailedCalls) -> bool:
    """Whether a call has long failed while others were answered.

    It is the only evidence for a call of the job's own, to whose server no canary can be sent.
    """
    return failed_calls.proofs > 0 and failed_calls.at - failed_calls.since > _LONGEST_DOUBT


def _has_proof(before: FailedCalls, failure: Failure, traffic: Traffic) -> bool:
    """Whether a call that began after the last failure has been answered, or has overtaken this one."""
    return traffic.answered_from > (failure.began if failure.kind == "timeout" else before.at)


def _so_far(before: FailedCalls | None, failure: Failure, traffic: Traffic) -> FailedCalls:
    if before and before.call == failure.call:
        return before
    return FailedCalls(call=failure.call, model=failure.model, since=failure.began, at=traffic.now)
