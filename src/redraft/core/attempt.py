"""The record of one scored draft, and what it cost."""

from __future__ import annotations

import operator
from collections.abc import Iterable
from datetime import datetime
from functools import cache
from typing import Any, Literal

from pydantic import Field

from redraft.core.score import Assessment, Tier
from redraft.core.validation import Frozen

NANO = 10**9
"""Redis counts money in whole billionths, so that sums are exact."""

Flaw = Literal[
    "empty",
    "cut_off",
    "broken_off",
    "filtered",
    "refused",
    "malformed",
    "recited",
    "chatter",
    "no_material",
    "looped",
    "unfilled",
    "untranslated",
    "copied",
]
"""Why a reply cannot be used, whatever the checks would say of it."""


def cap_in_nanos(dollars: float | None) -> int | None:
    """A cap on cost as it is stored. The least is 1, because 0 would mean that there is none."""
    return None if dollars is None else max(1, round(dollars * NANO))


class Usage(Frozen):
    """Model calls, their tokens, and their cost in US dollars."""

    input_tokens: int = 0
    output_tokens: int = 0
    cost: float = 0
    calls: int = 0
    unpriced_calls: int = Field(0, exclude_if=operator.not_)
    """Those of the calls whose model has no price. `cost` has nothing for them."""
    lost_calls: int = Field(0, exclude_if=operator.not_)
    """Calls that may have been billed, but whose usage never came: timed out, cut off or not charged."""
    lost_tokens: int = Field(0, exclude_if=operator.not_)
    lost_cost: float = Field(0, exclude_if=operator.not_)
    """What was reserved for those. Budgets count it as spent, but `tokens` and `cost` do not have it."""
    overruns: int = Field(0, exclude_if=operator.not_)
    """Calls that used more than was reserved for them, and so may have passed a budget."""

    @property
    def tokens(self) -> int:
        """Input and output tokens together."""
        return self.input_tokens + self.output_tokens

    def __add__(self, other: Usage) -> Usage:
        return self._plus(other, 1)

    def __sub__(self, other: Usage) -> Usage:
        return self._plus(other, -1)

    def _plus(self, other: Usage, sign: int) -> Usage:
        if not any(vars(other).values()):
            return self
        if self is no_usage() and sign > 0:
            return other
        theirs = vars(other)
        return Usage(
            **{name: round(mine + sign * theirs[name], 9) for name, mine in vars(self).items()}
        )


@cache
def no_usage() -> Usage:
    """The usage of no calls. It is shared, because most runs would build it several times."""
    return Usage()


class Choice(Frozen):
    """What was chosen for an attempt from the outcomes of others, and its chance as it then seemed."""

    model: str
    feedback: str | None = None
    """How the feedback was sent. None at a first attempt."""
    chance: float


class Attempt(Frozen):
    """One draft and its score. `number` counts from 1 through the whole session."""

    number: int
    score: float
    threshold: float
    feedback: str | None = None
    details: dict[str, Any] = Field(default_factory=dict)
    scores: dict[str, float] = Field(default_factory=dict)
    """Each scorer's and each check's own value, by name."""
    tier: Tier = Tier.SOUND
    """2 when every gate held, 1 when one failed, 0 when the reply was not usable."""
    flaw: str | None = Field(None, exclude_if=operator.not_)
    """Why the reply was not usable, such as `cut_off` or `refused`."""
    failed_fields: tuple[str, ...] = Field((), exclude_if=operator.not_)
    """The fields of the draft that failed their checks, if nothing else failed."""
    repeated: bool = False
    """The draft was the same as an earlier one, whose score it took."""
    step: int | None = None
    """The position of its step in the plan, from 0."""
    model: str | None = None
    choice: Choice | None = Field(None, exclude_if=operator.not_)
    """There if the policy learns its ladder or its feedback."""
    examples: tuple[str, ...] = Field((), exclude_if=operator.not_)
    """The ids of the sessions that its model was shown as examples."""
    reshaped: bool = Field(False, exclude_if=operator.not_, repr=False)
    """The job made the draft out of the model's reply, and did not take that as it was."""
    usage: Usage = Field(default_factory=Usage)
    started_at: datetime
    finished_at: datetime
    digest: str = Field(repr=False)
    draft: Any = None
    """There while the session is open, and afterwards with `keep_drafts`.

    For an attempt with a `flaw` it is the reply's text, and is always kept.
    """
    reply: str | None = Field(None, exclude_if=operator.not_, repr=False)
    """The model's reply as it came, if something was removed from it. It is always kept.

    With `examples`, it is also there for a draft that is `reshaped`.
    """

    @property
    def passed(self) -> bool:
        """Whether its draft met the bar that it was held to."""
        return self.tier is Tier.SOUND and self.score >= self.threshold

    @property
    def assessment(self) -> Assessment:
        """The scores, in the form that the rules take."""
        return Assessment(
            self.tier, self.score, self.feedback, self.details, self.scores, self.failed_fields
        )


class Chosen(Frozen):
    """The checkpoint of an attempt's choice."""

    choice: Choice
    situation: tuple[str | int, ...]
    """The kind of attempt that its outcome is counted under."""


def seconds_of(attempts: Iterable[Attempt]) -> float:
    """How long some attempts took in all."""
    return sum((each.finished_at - each.started_at).total_seconds() for each in attempts)


def short_scorers(attempt: Attempt) -> list[str]:
    """The gates that its draft failed or, if it failed none, the scorers below its threshold."""
    bar = attempt.threshold if attempt.tier is Tier.SOUND else 1
    return [name for name, score in attempt.scores.items() if score < bar]


def model_of(attempt: Attempt) -> str | None:
    """The model that wrote an attempt's draft, as far as its record tells."""
    if attempt.model:
        return attempt.model
    return attempt.choice.model if attempt.choice else None
