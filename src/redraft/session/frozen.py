"""The base of every stored or public model."""

from typing import Any, Self

from pydantic import BaseModel, ConfigDict


class Frozen(BaseModel):
    """A model that cannot be changed."""

    # Building validators on first use keeps `from redraft import Client` quick.
    model_config = ConfigDict(frozen=True, defer_build=True, allow_inf_nan=False)


class Replaceable(Frozen):
    """One that the rules make changed copies of."""

    def replace(self, **changes: Any) -> Self:
        """A copy with these fields changed."""
        return self.model_copy(update=changes)
