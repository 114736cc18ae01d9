"""One scorer's opinion, and how several become a draft's assessment."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from numbers import Real
from typing import Any, NamedTuple

from redraft.core.validation import clip


@dataclass(frozen=True, slots=True)
class Score:
    """A value from 0 to 1, advice for the next attempt, and any JSON `details`."""

    value: float
    feedback: str | None = None
    details: Mapping[str, Any] | None = None

    def __post_init__(self) -> None:
        value: object = self.value
        if not isinstance(value, Real) or not 0 <= float(value) <= 1:
            raise ValueError(f"A score must be a number from 0 to 1, not {clip(repr(value), 60)}.")
        if not isinstance(self.feedback, str | None):
            raise TypeError(f"Feedback must be text, not {type(self.feedback).__name__}.")
        if not isinstance(self.details, Mapping | None):
            raise TypeError(f"Details must be a dict, not {type(self.details).__name__}.")
        object.__setattr__(self, "value", float(value))


@dataclass(frozen=True, slots=True)
class FieldsScore(Score):
    """A failed gate's score that names the fields at fault, so that a retry can keep the rest."""

    fields: tuple[str, ...] = ()


class Tier(IntEnum):
    """How sound a draft is.

    Drafts rank by tier first, then by score. Only a `SOUND` draft can pass.
    """

    FAULTY = 0
    GATE_FAILED = 1
    SOUND = 2


class Mark(NamedTuple):
    """A score, with the scorer that gave it."""

    name: str
    score: Score
    weight: float = 1


@dataclass(frozen=True, slots=True)
class Assessment:
    """All of a draft's scores as one: its tier, its score and the feedback for the next attempt."""

    tier: Tier
    score: float
    feedback: str | None = None
    details: Mapping[str, Any] = field(default_factory=dict)
    scores: Mapping[str, float] = field(default_factory=dict)
    failed_fields: tuple[str, ...] = ()

    @property
    def rank(self) -> tuple[Tier, float]:
        """What drafts are compared by."""
        return self.tier, self.score


def faulty(fault: str) -> Assessment:
    """The assessment of a draft that is not usable."""
    return Assessment(Tier.FAULTY, 0.0, clip(fault), scores={"format": 0.0})


def refused(note: str | None) -> Assessment:
    """The assessment of a draft that a person has sent back before."""
    feedback = clip(f"A reviewer has sent this very text back. {note or 'Write another.'}")
    return Assessment(Tier.GATE_FAILED, 0.0, feedback, scores={"reviewer": 0.0})


def passes(gate: Mark) -> bool:
    """Whether a gate lets the draft through."""
    return gate.score.value == 1


def combine(gates: Sequence[Mark], others: Sequence[Mark], *, has_others: bool) -> Assessment:
    """One assessment from the gates' marks and the other scorers'.

    `others` is empty when a gate failed, so `has_others` says whether the job has any.
    """
    failed = [gate for gate in gates if not passes(gate)]
    if failed:
        tier = Tier.GATE_FAILED
        score = 0.0 if has_others else 1 - len(failed) / len(gates)
        advice = [gate.score.feedback or f"The check '{gate.name}' failed." for gate in failed]
    else:
        tier, score = Tier.SOUND, _weighted_mean(others)
        advice = [mark.score.feedback for mark in others if mark.score.feedback]
    marks = [*gates, *others]
    return Assessment(
        tier,
        score if len(others) == 1 else round(score, 12),  # three times 0.8 must average to 0.8
        clip("\n".join(dict.fromkeys(advice))) or None,
        {key: value for mark in marks for key, value in (mark.score.details or {}).items()},
        {mark.name: mark.score.value for mark in marks},
        _failed_fields([gate.score for gate in failed]),
    )


def _failed_fields(failures: Sequence[Score]) -> tuple[str, ...]:
    blamed = [score.fields if isinstance(score, FieldsScore) else () for score in failures]
    if not all(blamed):
        return ()
    return tuple(dict.fromkeys(name for names in blamed for name in names))


def _weighted_mean(marks: Sequence[Mark]) -> float:
    if len(marks) < 2:
        return marks[0].score.value if marks else 1.0
    total = math.fsum(mark.weight for mark in marks)
    return math.fsum(mark.score.value * mark.weight for mark in marks) / total
