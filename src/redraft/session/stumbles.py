"""Tells a row that a model always fails on from a model that is down.

An outage must cost a session nothing, however long it lasts. But some inputs make a server crash
or hang every time, and those must end. The neighbours decide: a failure counts against the row
only if the model has been answering others.
"""

from __future__ import annotations

from typing import Literal, NamedTuple

from redraft.session.frozen import Frozen
from redraft.session.pace import Traffic

Kind = Literal["unavailable", "crash", "lost", "timeout"]
"""How a call failed: as only a server does (503), as an input can cause (500), the same with a
reply that may have been billed, or by outlasting its pass."""

MOST_STRIKES: dict[Kind, int] = {"unavailable": 12, "crash": 8, "lost": 5, "timeout": 3}
_MOST_TIMEOUTS = 6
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
    if before is None or before.call != failure.call:
        before = Stumbles(
            call=failure.call, model=failure.model, since=failure.began, at=traffic.now
        )
    timed_out = failure.kind == "timeout"
    proof = not down and traffic.answered_from > (failure.began if timed_out else before.at)
    proofs = before.proofs + proof
    suspect = proofs >= 2
    if batch:
        # A batch's other rows may all be done by now, so what they have shown still counts.
        nearby = before.strikes or traffic.answered_at > before.since - _NEARBY_SECONDS
        is_one_of_few = bool(nearby) and 3 * batch.stumbling <= batch.answered
        suspect = bool(proofs) or (
            failure.kind != "unavailable" and (batch.failed_before or is_one_of_few)
        )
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
        }
    )


def is_hopeless(stumbles: Stumbles, kind: Kind) -> bool:
    """Whether the session should end, after a last failure of this kind."""
    in_doubt_too_long = stumbles.proofs >= 2 and stumbles.at - stumbles.since > _LONGEST_DOUBT
    return (
        stumbles.strikes >= MOST_STRIKES[kind]
        or stumbles.timeouts >= _MOST_TIMEOUTS
        or in_doubt_too_long
    )
