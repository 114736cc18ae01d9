"""A batch's options."""

from __future__ import annotations

from collections.abc import Callable
from datetime import datetime
from typing import Annotated, Any, Self

from pydantic import ConfigDict, Field, ValidationError

from redraft.core.attempt import cap_in_nanos
from redraft.core.errors import InvalidInput, explain
from redraft.core.policy import Money, Policy, Seconds, Tokens, check_overrides
from redraft.core.validation import (
    MAX_SAMPLE,
    Frozen,
    Key,
    Name,
    check_key,
    check_name,
    check_seconds,
)


def _deadline(given: Any) -> Any:
    """Seconds that are out of range must not be read as a time instead."""
    return (
        given if given is None or isinstance(given, datetime) else check_seconds(given, "deadline")
    )


_ARGUMENT_CHECKS: dict[str, Callable[[Any], Any]] = {
    "deadline": _deadline,
    "renew_budget": bool,
    "breaker": bool,
    "recheck": bool,
    "dry_run": bool,
    "name": lambda name: check_key(name, "batch name") if name else None,
    "key": lambda key: key or None,
    "queue": lambda queue: check_name(queue, "queue name") if queue else None,
    "policy": check_overrides,
}


class Terms(Frozen):
    """The budget and the deadline that a batch runs under. None leaves one as it is."""

    model_config = ConfigDict(extra="forbid")

    budget_tokens: Tokens | None = None
    budget_cost: Money | None = None
    renew_budget: bool = False
    """Count the budget from zero again."""
    deadline: Seconds | datetime | None = Field(None, union_mode="left_to_right")
    """Seconds from now, or a time."""

    @property
    def budget_nanos(self) -> int | None:
        """`budget_cost` in the unit that is stored."""
        return cap_in_nanos(self.budget_cost)

    @classmethod
    def of(cls, **given: Any) -> Self:
        """From a caller's arguments. A bad value raises `InvalidInput`."""
        if unknown := given.keys() - cls.model_fields.keys():
            raise TypeError(f"Unexpected keyword argument {min(unknown)!r}.")
        for name, check in _ARGUMENT_CHECKS.items():
            if name in given:
                given[name] = check(given[name])
        try:
            return cls(**given)
        except ValidationError as error:
            raise InvalidInput(f"An option of the batch is not valid: {explain(error)}.") from None


class BatchOptions(Terms):
    """Everything that a submit says of a batch, besides its job and its rows."""

    name: Key | None = None
    key: Key | None = "id"
    """The field that identifies a row."""
    policy: Policy | None = None
    """Only the fields that were set count. They are laid over the job's own policy."""
    queue: Name | None = None
    breaker: bool = True
    first_wave: Annotated[int, Field(ge=1, le=10**6)] | None = None
    """The rows that run before any has been answered. Each answer then lets two more run at once."""
    recheck: bool = False
    """Score every stored draft again, as after a change to a scorer's code."""
    dry_run: bool = False
    """Only say what the submit would do."""
    sample: Annotated[int, Field(ge=1, le=MAX_SAMPLE)] | None = None
    """Run only this many rows, picked at random from those that have work to do."""
