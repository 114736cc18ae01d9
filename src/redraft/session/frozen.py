"""The base of every stored or public model."""

from pydantic import BaseModel, ConfigDict


class Frozen(BaseModel):
    """A model that cannot be changed. Reading one ignores fields that it does not know."""

    # Building validators on first use keeps `from redraft import Client` quick.
    model_config = ConfigDict(frozen=True, defer_build=True, allow_inf_nan=False)
