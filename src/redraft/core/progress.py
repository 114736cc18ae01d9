"""The small state that one run hands to the next. Its size does not grow with the attempts."""

from __future__ import annotations

import operator
import re
from collections.abc import Iterable, Sequence
from datetime import datetime
from typing import Any, Literal, NamedTuple, Protocol, Self

from pydantic import ConfigDict, Field

from redraft.core.attempt import Attempt, Usage
from redraft.core.score import Tier
from redraft.core.status import Reason
from redraft.core.validation import Frozen, Replaceable, clip

_MOST_CHARACTERS = 2000
_LONGEST_LINE = 400
_MEASURE = re.compile(r"; that was \d+\.$")


class FailedCalls(Replaceable):
    """The failures in a row of one of a session's model calls."""

    call: str
    model: str
    since: float
    at: float
    count: int = 0
    error: str = ""
    """The last one's `Failure.error`."""
    strikes: int = 0
    """Those that count against the input."""
    proofs: int = 0
    """Those before which the model had answered another call since the last of them."""
    timeouts: int = 0
    refusals: int = 0
    """The times that a rate limit turned it away again, though others had been answered meanwhile."""
    suspect: bool = False
    """Its failures are likely its own, so they do not show that the model is down."""
    crowd: int = 0
    """The calls in flight at the last one."""
    alone_until: float = 0
    """Until then, its last try waits for a moment with no other call in flight."""


class Question(Frozen):
    """What a paused session asks. An answer must fit `json_schema`."""

    id: str
    text: str
    json_schema: dict[str, Any]
    deadline: datetime | None = None


class Audited(Frozen):
    """How a row stood when a person judged it for an audit."""

    attempt: int
    score: float
    threshold: float
    passed: bool
    of: str
    """A hash of the draft, its models and its judges, which tells when the verdict is outdated."""


def _is_none(value: Any) -> bool:
    return value is None


class Interaction(Frozen):
    """One thing that a person did to a session, or a default that stood in for them."""

    kind: Literal["answer", "default", "approve", "edit", "retry", "reject"]
    question_id: str | None = None
    question: str | None = None
    answer: Any = None
    note: str | None = None
    by: str | None = None
    at: datetime
    seen: str | None = Field(None, exclude_if=_is_none)
    """The revision that the person said they had looked at, if they did."""
    revision: str | None = Field(None, exclude_if=_is_none)
    """The revision that it was made on."""
    request: str | None = Field(None, exclude_if=_is_none, repr=False)
    """Tells a request that is sent twice from a new one."""
    attempt: int | None = Field(None, exclude_if=_is_none)
    """The attempt whose draft they picked."""
    overruled: tuple[str, ...] = Field((), exclude_if=operator.not_)
    """The checks that their edit breaks."""
    edit: Any = Field(None, exclude_if=_is_none)
    """A draft that they typed, and that is not the output."""
    before: Any = Field(None, exclude_if=_is_none)
    """The approved or passing draft that they sent back."""
    audit: Audited | None = Field(None, exclude_if=_is_none)


class _Reviewed(Protocol):
    @property
    def interactions(self) -> Sequence[Interaction]: ...


def last_decision(session: _Reviewed) -> Interaction | None:
    """The latest thing that a reviewer did to a result or a progress, as against an answer."""
    return next((each for each in reversed(session.interactions) if not each.question_id), None)


class Best(Frozen):
    """Which attempt is the best so far, and how good it is."""

    number: int
    tier: Tier
    score: float

    @property
    def rank(self) -> tuple[Tier, float]:
        """What drafts are compared by."""
        return self.tier, self.score

    @property
    def merit(self) -> float:
        """Its score, for comparing with a limit. The share of gates that a draft kept is worth nothing."""
        return self.score if self.tier is Tier.SOUND else 0

    @classmethod
    def of(cls, attempt: Attempt) -> Self:
        """An attempt as the best one."""
        return cls(number=attempt.number, tier=attempt.tier, score=attempt.score)


class Funds(NamedTuple):
    """All that a batch has ever been allowed to spend: tokens, and billionths of a dollar."""

    tokens: int = 0
    cost: int = 0

    def exceed(self, earlier: Funds) -> bool:
        """Whether a budget that it had then has been raised or renewed since."""
        return any(now > then > 0 for now, then in zip(self, earlier, strict=True))


class GaveUp(Frozen):
    """Why a session stopped with attempts left, and with what `funds` in its batch."""

    reason: Reason
    funds: Funds = Funds()


Ruling = Literal["pass", "retry", "stop", "review", "policy"]


class Progress(Replaceable):
    """Counters and notes that decide a session's next run.

    A round is the run of attempts at one plan step, or since the session was (re)opened.
    """

    model_config = ConfigDict(serialize_by_alias=True, validate_by_name=True)

    total: int = 0
    attempts: int = 0
    """Attempts in this round."""
    allowed: int | None = None
    """Replaces the policy's `max_attempts` once a reviewer has granted another."""
    best: Best | None = None
    trail: tuple[float, ...] = ()
    """The best rank after each of the last few attempts, for `Plateau`."""
    feedback: str | None = None
    faults: tuple[str, ...] = ()
    """Each line of this round's feedback, oldest first, within a fixed size."""
    stale: int = 0
    """This many attempts were scored by earlier rules, so a draft that repeats one is scored anew."""
    gates: str | None = None
    """A hash of the gates that its drafts have been held to, by which a run notices a deploy."""
    overruled: tuple[str, ...] = ()
    """The gates for which a person's text has been sent back to them, and need not be again."""
    gave_up: GaveUp | None = None
    ruled: Ruling | None = None
    """What the job's completion rule makes of this round's attempts. None if the job has no rule."""
    sent_back: bool = False
    """A person has sent it back after its end, so they see the outcome unless a new draft passes."""
    repeated: bool = False
    timed_out: bool = False
    """The last run ran out of time."""
    errors: int = 0
    waits: int = 0
    failed_calls: FailedCalls | None = Field(default=None, alias="stumbles")
    age: float = 0
    """Seconds that count towards `max_age`."""
    aged_until: float | None = None
    """`age` includes the time in a wait queue up to this moment, though the wait may end sooner."""
    unknown_since: float | None = None
    """When a run first found that no live worker knows the job."""
    billed: Usage | None = None
    """The usage that earlier attempts account for."""
    question: Question | None = None
    answer_key: str | None = None
    """The checkpoint that the answer to `question` fills."""
    interactions: tuple[Interaction, ...] = ()
    undone: tuple[Interaction, ...] = ()
    """The decisions that were taken back, and those with a text that a rerun has made void."""

    def afresh(self) -> Self:
        """With its errors, its waits and its age forgotten, as when it is opened again."""
        return self.replace(age=0, errors=0, waits=0)

    @property
    def note(self) -> str | None:
        """What a reviewer asks of the next attempt, if they granted it and said anything."""
        last = last_decision(self)
        is_due = last and last.kind == "retry" and self.allowed and last.note == self.feedback
        return self.feedback if is_due else None

    def refusal_of(self, draft: Any) -> Interaction | None:
        """The decision with which a person gave up this very draft, so that it must not pass again."""
        for each in self.interactions:
            if each.before is not None and each.before == draft:
                return each
        return None

    def claimed(self, now: float) -> Self:
        """A copy for a run that starts now, with a worker that knows the job."""
        if not (self.unknown_since or self.aged_until):
            return self
        unspent = max(0.0, (self.aged_until or 0) - now)
        return self.replace(unknown_since=None, aged_until=None, age=max(0.0, self.age - unspent))

    def new_round(self, **changes: Any) -> Self:
        """A copy with the round's counters at zero, no open question, and these changes."""
        fresh: dict[str, Any] = {
            "attempts": 0,
            "allowed": None,
            "trail": (),
            "faults": (),
            "repeated": False,
            "errors": 0,
            "gave_up": None,
            "ruled": "policy" if self.ruled else None,
            "sent_back": False,
            "waits": 0,
            "timed_out": False,
            "unknown_since": None,
            "failed_calls": None,
            "question": None,
            "answer_key": None,
        }
        return self.replace(**fresh | changes)


def remembered(faults: Iterable[str], *feedback: str | None) -> tuple[str, ...]:
    """The faults with each line of more feedback. When there is no room, the oldest go."""
    newest: list[str] = []
    room = _MOST_CHARACTERS
    lines = [line for text in feedback for line in _lines(text)]
    for line in reversed([*faults, *lines]):
        if line in newest:
            continue
        room -= len(line) + 1
        if room < 0:
            break
        newest.append(line)
    return tuple(reversed(newest))


def not_in(feedback: Iterable[str | None], faults: Iterable[str]) -> list[str]:
    """The faults that this feedback does not already name."""
    said = {line for text in feedback for line in _lines(text)}
    return [fault for fault in faults if fault not in said]


def _lines(feedback: str | None) -> list[str]:
    """A count that was measured on one draft says nothing of the next, so it is left out."""
    lines = (_MEASURE.sub(".", line.strip()) for line in (feedback or "").splitlines())
    return [clip(line, _LONGEST_LINE) for line in lines if line]
