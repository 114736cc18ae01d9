"""What a job's author or a caller may ask of a session."""

from __future__ import annotations

from collections.abc import Mapping
from decimal import Decimal
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BeforeValidator,
    ConfigDict,
    Field,
    TypeAdapter,
    ValidationError,
    field_validator,
    model_validator,
)

from redraft.core.errors import InvalidInput, explain
from redraft.core.validation import MAX_ATTEMPTS, MAX_CANDIDATES, MAX_SECONDS, Frozen


def _not_a_flag(given: Any) -> Any:
    if isinstance(given, bool):  # pydantic would take it for 0 or 1
        raise ValueError("it must be a number, not true or false")
    return given


NUMBER = BeforeValidator(_not_a_flag)
Share = Annotated[float, Field(ge=0, le=1), NUMBER]
Seconds = Annotated[float, Field(ge=0, le=MAX_SECONDS), NUMBER]
Span = Annotated[float, Field(gt=0, le=MAX_SECONDS), NUMBER]
Count = Annotated[int, Field(ge=1, le=MAX_ATTEMPTS), NUMBER]
Tokens = Annotated[int, Field(ge=1, le=10**15), NUMBER]
Money = Annotated[float, Field(gt=0, le=9_000_000), NUMBER]
ModelNames = Annotated[
    tuple[Annotated[str, Field(min_length=1, max_length=512)], ...], Field(max_length=32)
]
MAX_EXAMPLES = 8
_USUAL_TIMEOUT, _FLEX_TIMEOUT = 120, 900
_FLAG = TypeAdapter(bool)
_WITH_LEARN = {"examples": "learned", "feedback": "learned"}
_WITHOUT_LEARN = {"examples": 0, "feedback": "hint", "ladder": "fixed"}


class _Options(Frozen):
    model_config = ConfigDict(extra="forbid")


class Backoff(_Options):
    """Seconds between attempts: `initial`, times `factor` each time, ± `jitter`.

    The wait stops growing at `max`, and is never shorter than `initial`.
    """

    initial: Seconds = 1
    factor: Annotated[float, Field(ge=1, le=1000), NUMBER] = 2
    max: Seconds = 60
    jitter: Share = 0.1

    def delay(self, failures: int, luck: float = 0.5) -> float:
        """The wait after this many failures. `luck`, from 0 to 1, places it within the jitter."""
        ceiling = max(self.max, self.initial)
        try:
            wait = min(self.initial * self.factor ** (failures - 1), ceiling)
        except OverflowError:
            wait = ceiling if self.initial else 0
        return wait * (1 + self.jitter * (2 * luck - 1))


class Relax(_Options):
    """Lower the bar by `step` for each attempt after the first, down to `floor`."""

    step: Share = 0.05
    floor: Share = 0.5


class Plateau(_Options):
    """Stop once the last `patience` attempts raised the best score by less than `min_gain`."""

    min_gain: Share = 0.02
    patience: Count = 1


class Policy(_Options):
    """When a session passes, retries, pauses or stops. Times are seconds.

    A field with a description is also a flag.
    """

    threshold: Share = Field(default=0.8, description="The score from 0 to 1 that passes.")
    max_attempts: Count = Field(default=3, description="The most drafts to try.")
    backoff: Backoff = Field(
        default_factory=Backoff, description="The first wait between attempts."
    )
    timeout: Span = _USUAL_TIMEOUT
    max_errors: Count = 5
    max_crashes: Count = 3
    feedback: Literal["hint", "chat", "none", "learned"] = Field(
        default="hint", description="How a retry is told what was wrong."
    )
    keep_drafts: bool = Field(default=False, description="Keep every draft, not only the best.")
    relax: Relax | None = None
    plateau: Plateau | None = None
    review_below: Share | None = Field(
        default=None, description="Send a row to the inbox if its best score ends under this."
    )
    candidates: Annotated[int, Field(ge=1, le=MAX_CANDIDATES), NUMBER] = 1
    models: ModelNames = Field(
        default=(), description="The models for attempt 1, 2 and so on, or a pool to learn from."
    )
    temperature: Annotated[float, Field(ge=0, le=2), NUMBER] | None = Field(
        default=None, description="The temperature of the calls that write drafts."
    )
    max_tokens: Tokens | None = None
    max_cost: Money | None = None
    stale_after: Span = 3600
    max_age: Span = 86400
    auto_advance: bool = True
    max_steps: Count | None = None
    tell_checks: bool = Field(
        default=True, description="State the checks to the model. Turn it off for an answer key."
    )
    fallback: ModelNames = Field(
        default=(), description="Models to call during an outage, in this order."
    )
    ladder: Literal["fixed", "learned"] = Field(
        default="fixed", description="Try the models in their order, or learn which to try when."
    )
    max_cost_per_pass: Money | None = Field(
        default=None, description="Give a row up if its passing would cost more US dollars."
    )
    delivery: Literal["now", "flex", "batch"] = Field(
        default="now",
        description="flex and batch cost half. flex takes minutes, and batch up to a day a round.",
    )
    keep_calls: bool = Field(default=False, description="Keep every request, reply and draft.")
    auto_retry: bool = Field(
        default=True, description="Turn it off to start each further attempt yourself."
    )
    examples: int | Literal["learned"] = Field(
        default=0, description="Show the model this many passed rows, or learn which help."
    )
    learn: bool = Field(
        default=False, description="Learn examples, feedback and, with several models, the ladder."
    )

    @field_validator("examples", mode="before")
    @classmethod
    def _a_count_or_learned(cls, given: Any) -> Any:
        if given == "learned":
            return given
        if str(given) not in map(str, range(MAX_EXAMPLES + 1)):
            raise ValueError(f'it must be a number from 0 to {MAX_EXAMPLES}, or "learned"')
        return int(given)

    @model_validator(mode="before")
    @classmethod
    def _spell_out_learn(cls, given: Any) -> Any:
        return _spelled_out(given) if isinstance(given, Mapping) else given

    @model_validator(mode="after")
    def _learn_among_models(self) -> Self:
        """The models may come from the job and `learn` from the caller, so this waits for both."""
        if self.learn and len({*self.models}) > 1:
            vars(self)["ladder"] = "learned"
        return self

    @property
    def time_limit(self) -> float:
        """The seconds that one run may take. The flex tier is slow, so its default is longer."""
        is_default = self.timeout == _USUAL_TIMEOUT
        return _FLEX_TIMEOUT if self.delivery == "flex" and is_default else self.timeout

    @property
    def may_give_up(self) -> bool:
        """Whether a session may stop with attempts left, because another is not worth its cost."""
        return self.ladder == "learned" or self.max_cost_per_pass is not None

    @property
    def learns(self) -> bool:
        """Whether each attempt is chosen by the outcomes of earlier ones."""
        return self.may_give_up or "learned" in (self.feedback, self.examples)

    @property
    def shows_examples(self) -> bool:
        """Whether passed rows go into requests. Where the checks are an answer key, they would give it away."""
        return bool(self.examples) and self.tell_checks

    def bar(self, attempt: int) -> float:
        """The score that passes at this attempt."""
        if self.relax is None:
            return self.threshold
        lowered = exact(self.threshold) - exact(self.relax.step) * (attempt - 1)
        return min(self.threshold, max(self.relax.floor, float(lowered)))

    def model(self, attempt: int) -> str | None:
        """This attempt's rung on the ladder of models. The last rung repeats."""
        return self.models[min(attempt, len(self.models)) - 1] if self.models else None

    def merged(self, overrides: Mapping[str, Any]) -> Policy:
        """This policy with `overrides` laid over it, nested options field by field."""
        if not overrides:
            return self
        try:
            return Policy.model_validate(overlaid(self.model_dump(), _spelled_out(overrides)))
        except ValidationError as error:
            raise InvalidInput(f"The policy is not valid: {explain(error)}.") from None


Overrides = Policy | Mapping[str, Any]


def _spelled_out(fields: Mapping[str, Any]) -> Mapping[str, Any]:
    """With what `learn` stands for. What is set beside it holds, so `--learn --examples 0` shows none."""
    if "learn" not in fields:
        return fields
    implied = _WITH_LEARN if _FLAG.validate_python(fields["learn"]) else _WITHOUT_LEARN
    return {**implied, **fields}


def overlaid(base: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """A policy's fields with others laid over them, nested options field by field."""
    fields = dict(base)
    for name, value in overrides.items():
        nested = isinstance(fields.get(name), Mapping) and isinstance(value, Mapping)
        fields[name] = {**fields[name], **value} if nested else value
    return fields


def check_overrides(overrides: Overrides | None) -> dict[str, Any]:
    """Only the fields that the caller set, validated, as plain JSON values."""
    if overrides is None:
        return {}
    try:
        return Policy.model_validate(overrides).model_dump(mode="json", exclude_unset=True)
    except ValidationError as error:
        raise InvalidInput(f"The policy is not valid: {explain(error)}.") from None


def exact(number: float) -> Decimal:
    """The number as it was typed, so that 0.8 - 2 * 0.05 is 0.7."""
    return Decimal(repr(number))
