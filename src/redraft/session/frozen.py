"""The base of every stored or public model."""

from typing import Annotated, Any, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict

from redraft.session.status import Reason, read_reason


class Frozen(BaseModel):
    """A model that cannot be changed. Reading one ignores fields that it does not know."""

    # Building validators on first use keeps `from redraft import Client` quick.
    model_config = ConfigDict(frozen=True, defer_build=True, allow_inf_nan=False)


class Replaceable(Frozen):
    """One that the rules make changed copies of."""

    def replace(self, **changes: Any) -> Self:
        """A copy with these fields changed."""
        return self.model_copy(update=changes)


AnyReason = Annotated[
    Reason, BeforeValidator(lambda word: read_reason(word) if isinstance(word, str) else word)
]
"""A reason in a model that callers read, where it may be one that only a newer release knows."""
