"""Tells a row that a model always fails on from a model that is down.

An outage must cost a session nothing, however long it lasts. But some inputs make a server crash
or hang every time, and those must end. The neighbours decide: a failure counts against the row
only if the model has been answering others.
"""

from __future__ import annotations

from typing import Literal, NamedTuple

from redraft.session.frozen import Frozen
from redraft.session.pace import Traffic

Kind = Literal["unavailable", "crash", "lost", "timeout", "refused"]
"""How a call failed: as only a server does (503), as an input can cause (500), the same with a
reply that may have been billed, by outlasting its pass, or at a rate limit."""

MOST_STRIKES: dict[Kind, int] = {
    "unavailable": 12,
    "crash": 8,
    "lost": 5,
    "timeout": 3,
    "refused": 12,
}
_MOST_TIMEOUTS, _FEW_ROWS, _FEW_REFUSALS = 6, 3, 3
_NEARBY_SECONDS, _LONGEST_DOUBT = 10, 600


class Stumbles(Frozen):
    """The failures in a row of one of a session's model calls."""

    call: str
    model: str
    since: float
    at: float
    count: int = 0
    strikes: int = 0
    """Those that count against the input."""
    proofs: int = 0
    """Those before which the model had answered another call since the last of them."""
    timeouts: int = 0
    refusals: int = 0
    """The times that a rate limit turned it away again, though others had been answered meanwhile."""
    at_tail: bool = False
    """Nearly all the other rows of its batch have been answered."""
    suspect: bool = False
    """Its failures are likely its own, so they do not show that the model is down."""


class Neighbours(NamedTuple):
    """The other rows of a session's batch."""

    answered: int
    stumbling: int
    failed_before: bool
    """This row failed in an earlier run of the batch."""


class Failure(NamedTuple):
    """One failed call. `call` tells it from the session's other calls."""

    call: str
    model: str
    kind: Kind
    began: float
    crowd: int
    """The calls in flight to the model when it began, itself included."""


def stumbled(
    before: Stumbles | None,
    failure: Failure,
    traffic: Traffic,
    batch: Neighbours | None,
    *,
    down: bool,
) -> Stumbles:
    """The stumbles with one more, given whether the model is known to be `down`."""
    before = _so_far(before, failure, traffic)
    timed_out = failure.kind == "timeout"
    proof = not down and traffic.answered_from > (failure.began if timed_out else before.at)
    proofs = before.proofs + proof
    suspect, at_tail = proofs >= 2, False
    if batch:
        # A batch's other rows may all be done by now, so what they have shown still counts.
        nearby = before.strikes or traffic.answered_at > before.since - _NEARBY_SECONDS
        at_tail = (
            failure.kind != "unavailable" and bool(nearby) and 3 * batch.stumbling <= batch.answered
        )
        # Many rows that began to fail together, with no answer since, have more likely met an outage.
        stands_out = traffic.answered_from > before.since or batch.stumbling < _FEW_ROWS
        failed_before = batch.failed_before and failure.kind != "unavailable"
        suspect = bool(proofs) or failed_before or (at_tail and stands_out)
    alone = timed_out and failure.crowd == 1
    return before.model_copy(
        update={
            "model": failure.model,
            "at": traffic.now,
            "count": before.count + 1,
            "strikes": before.strikes + (proof or alone or bool(batch and suspect and not down)),
            "proofs": proofs,
            "timeouts": before.timeouts + timed_out,
            "suspect": suspect,
            "at_tail": at_tail,
        }
    )


def turned_away(
    before: Stumbles | None,
    failure: Failure,
    traffic: Traffic,
    batch: Neighbours | None,
    *,
    probing: bool,
    for_long: bool,
) -> Stumbles:
    """The stumbles after a rate limit. Some providers refuse in that way a call that can never fit.

    A call that stops the model `for_long`, or a row that is refused twice, goes to the back of its line.
    """
    is_first = before is None or before.call != failure.call
    before = _so_far(before, failure, traffic)
    refusals = before.refusals + (not is_first and traffic.answered_from > before.at)
    went_last = before.count >= (1 if for_long else 2)
    suspect = not probing and refusals >= (1 if went_last else _FEW_REFUSALS)
    return before.model_copy(
        update={
            "at": traffic.now,
            "count": before.count + (for_long or suspect or bool(batch and not is_first)),
            "strikes": before.strikes + suspect,
            "refusals": refusals,
            "suspect": suspect,
        }
    )


def is_hopeless(stumbles: Stumbles, kind: Kind) -> bool:
    """Whether the session should end, after a last failure of this kind."""
    is_likely = kind != "refused" and (stumbles.proofs >= 2 or stumbles.at_tail)
    in_doubt_too_long = is_likely and stumbles.at - stumbles.since > _LONGEST_DOUBT
    return (
        stumbles.strikes >= MOST_STRIKES[kind]
        or stumbles.timeouts >= _MOST_TIMEOUTS
        or in_doubt_too_long
    )


def _so_far(before: Stumbles | None, failure: Failure, traffic: Traffic) -> Stumbles:
    if before and before.call == failure.call:
        return before
    return Stumbles(call=failure.call, model=failure.model, since=failure.began, at=traffic.now)
