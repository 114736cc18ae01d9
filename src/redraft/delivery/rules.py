"""The rules of batch delivery: when deferred calls are sent, how many, and when to look for them.

An owner is a batch or, for single sessions, a queue. Its calls wait in an outbox, and leave it
together as a provider batch. delivery/dispatcher.py carries these rules out.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import datetime
from typing import Any, Literal, Self

from pydantic import Field

from redraft.core.record import moment
from redraft.core.validation import Frozen, Replaceable

MOST_CALLS = 10_000
"""In one provider batch. Providers take more, but a worker holds all of them in memory."""
SECOND_LOOK = 10.0
"""Seconds after which a provider lists a batch that it was still making at the first look."""
_QUIET, _QUIET_WITH_BACKLOG, _LONGEST_GATHERING = 1.0, 3.0, 120.0
_FIRST_POLL, _SLOWEST_POLL = 1.0, 300.0
_ROOM_DOUBLES_AFTER = 600


class ProviderBatch(Frozen):
    """Calls that are at a provider together."""

    id: str | None = None
    """The provider's. None while it is being sent, or looked for after a crash."""
    model: str
    calls: int
    since: datetime
    state: Literal["sending", "running", "cancelling"]
    problem: str | None = None
    """Why it cannot be reached, and what would mend that."""


class Sent(Replaceable):
    """A provider batch as its owner's state has it, from before the upload to the last result."""

    name: str
    """Ours. It starts the id of each request, so that the batch can be told from any other."""
    model: str
    group: str
    """pydantic-ai's hash of the address and the key that it was sent with."""
    calls: int
    tokens: int
    since: float
    wall_clock: float
    """The same time by the worker's clock, to compare with the provider's."""
    handle: dict[str, Any] | None = None
    next_look: float = 0
    missed: bool = False
    """The provider's list did not have it at the last look."""
    not_ours: tuple[str, ...] = ()
    cancel_asked: bool = False
    cancelled_at: float | None = None
    """When the provider took the cancel."""
    detached: bool = False
    """Its sessions have gone on without it. It is kept only for its charges."""
    problem: str | None = None

    def looked_at(self, now: float, **changes: Any) -> Self:
        """A copy with its next look set. The wait grows with the time that it has taken so far."""
        wait = min(max((now - (self.cancelled_at or self.since)) / 5, _FIRST_POLL), _SLOWEST_POLL)
        return self.replace(**{"next_look": now + wait, "problem": None} | changes)

    @property
    def shown(self) -> ProviderBatch:
        """What a caller sees of it."""
        state = "running" if self.handle else "sending"
        return ProviderBatch(
            id=self.handle["id"] if self.handle else None,
            model=self.model,
            calls=self.calls,
            since=moment(self.since),
            state="cancelling" if self.cancelled_at else state,
            problem=self.problem,
        )


class Refusal(Replaceable):
    """The latest of the times in a row that a provider would not take a batch for one model."""

    at: float
    times: int
    why: str
    room: int | None = None
    """The input tokens that its queue had room for, if that was the cause."""
    is_split: bool = False
    """Its batches fail as a whole, and `room` only serves to find the call that is to blame."""
    has_run_others: bool = False
    """A part of the calls that were split has been run."""

    @property
    def until(self) -> float:
        """When to try again."""
        return self.at + min(2.0 ** min(self.times - 1, 20), _SLOWEST_POLL)


class Dispatch(Frozen):
    """An owner's provider batches, and what it knows of each model's queue."""

    sent: dict[str, Sent] = Field(default_factory=dict)
    refusals: dict[str, Refusal] = Field(default_factory=dict)

    def with_sent(self, sent: Sent) -> Dispatch:
        """With this provider batch added, or brought up to date."""
        return self.model_copy(update={"sent": self.sent | {sent.name: sent}})

    def without(self, sent: Sent) -> Dispatch:
        """Without a provider batch that has ended."""
        others = {name: each for name, each in self.sent.items() if name != sent.name}
        return self.model_copy(update={"sent": others})

    def refused(self, sent: Sent, why: str, now: float, *, is_full: bool) -> Dispatch:
        """After the provider has turned a batch away.

        A full queue has room for what is in it already or, if none of that is ours, for less
        than this batch.
        """
        rest, last = self.without(sent), self.refusals.get(sent.model)
        room = last.room if last else None
        if is_full:
            room = rest.tokens_out(sent.model) or sent.tokens // 2
        refusal = Refusal(at=now, times=last.times + 1 if last else 1, why=why, room=room)
        return self._with_refusal(sent.model, refusal).without(sent)

    def failed_whole(self, sent: Sent, why: str, now: float) -> Dispatch:
        """After a batch has failed with no call named. If that happens again, half of it goes at a time."""
        last = self.refusals.get(sent.model)
        if last and last.is_split:
            refusal = last.replace(at=now, times=last.times + 1, why=why, room=sent.tokens // 2)
        else:
            refusal = Refusal(at=now, times=1, why=why, is_split=True)
        return self._with_refusal(sent.model, refusal).without(sent)

    def accepted(self, model: str) -> Dispatch:
        """After the provider has run a batch. What its queue had room for is still known."""
        if not (last := self.refusals.get(model)):
            return self
        room = None if last.is_split else last.room
        eased = last.replace(times=0, why="", room=room, has_run_others=True)
        return self._with_refusal(model, eased)

    def afresh(self, model: str) -> Dispatch:
        """Without the model's refusals, whose cause has been found or is left to a person."""
        others = {name: each for name, each in self.refusals.items() if name != model}
        return self.model_copy(update={"refusals": others})

    def _with_refusal(self, model: str, refusal: Refusal) -> Dispatch:
        return self.model_copy(update={"refusals": self.refusals | {model: refusal}})

    def tokens_out(self, model: str) -> int:
        """The input tokens that the provider's queue holds for us."""
        return sum(each.tokens for each in self.sent.values() if each.model == model)

    def room(self, model: str, now: float) -> float:
        """The input tokens that may be sent now. Others share the queue, so a limit does not last."""
        if not (refusal := self.refusals.get(model)):
            return math.inf
        if now < refusal.until:
            return 0
        if refusal.room is None:
            return math.inf
        doublings = min(int(now - refusal.at) // _ROOM_DOUBLES_AFTER, 40)
        return float(max(1, refusal.room) * 2**doublings - self.tokens_out(model))

    @property
    def shown(self) -> list[ProviderBatch]:
        """What a caller sees of the provider batches, the oldest first."""
        return [each.shown for each in self.sent.values()]

    @property
    def problem(self) -> str | None:
        """What keeps its calls from being sent or collected, if anything does."""
        problems = [each.problem for each in self.sent.values()]
        return next(filter(None, [*problems, *(each.why for each in self.refusals.values())]), None)


@dataclass(frozen=True)
class Owner:
    """What the rules need to know of an owner's batch. A queue has the defaults."""

    is_batch: bool = False
    paused: bool = False
    busy: bool = False
    """More calls are about to come: rows are loading, queued or running."""
    has_backlog: bool = False
    live_at: float = math.inf
    """From this time on, calls are made at once, so that the deadline is met."""
    deadline: float = math.inf

    @classmethod
    def of(cls, stored: Mapping[str, str], *, has_backlog: bool) -> Owner:
        """From a batch's stored fields, of which a queue has none."""
        if not stored:
            return cls()
        at_work = sum(int(stored.get(name, 0)) for name in ("sent", "running", "working"))
        deadline = live_at = math.inf
        if "deadline" in stored:
            deadline = float(stored["deadline"]) / 1000
            live_at = float(stored.get("live_at", math.inf)) / 1000
        return cls(
            is_batch=True,
            paused=stored["state"] != "running" or stored.get("admits") == "none",
            busy=at_work > 0 or "sealed" not in stored,
            has_backlog=has_backlog,
            live_at=live_at,
            deadline=deadline,
        )

    @property
    def give_up_at(self) -> float:
        """When rows stop waiting for a provider batch that is slow to be cancelled."""
        return (self.live_at + self.deadline) / 2

    def is_gathered(self, oldest: float, newest: float, now: float) -> bool:
        """Whether the outbox has all of this round, or has waited long enough for the rest."""
        quiet = _QUIET_WITH_BACKLOG if self.has_backlog else _QUIET
        return (not self.busy and now - newest >= quiet) or now - oldest >= _LONGEST_GATHERING
