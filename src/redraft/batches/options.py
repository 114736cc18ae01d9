"""A batch's options. Each is declared here once.

From these models come the client's arguments, the flags, the HTTP bodies, the fields of a schedule,
and their table in docs/reference.md, which `python scripts/reference.py` writes.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping
from datetime import datetime
from typing import Annotated, Any, Concatenate, ParamSpec, Self, TypeVar, cast

from pydantic import BeforeValidator, ConfigDict, Field, PlainValidator, ValidationError

from redraft.core.errors import InvalidInput, explain
from redraft.core.policy import NUMBER, Money, Overrides, Policy, Seconds, Tokens, check_overrides
from redraft.core.text import as_text
from redraft.core.validation import (
    MAX_SAMPLE,
    Frozen,
    Key,
    Name,
    check_key,
    check_name,
    check_seconds,
)

F = TypeVar("F", bound=Callable[..., Any])
P = ParamSpec("P")
T = TypeVar("T")


def _fields_set(policy: Any) -> dict[str, Any]:
    return Policy.model_validate(policy or {}).model_dump(mode="json", exclude_unset=True)


_GivenPolicy = Annotated[
    Overrides | None, PlainValidator(_fields_set, json_schema_input_type=Policy | None)
]


def _by_column(given: Any) -> Any:
    """From a mapping, whose values may be lists, or from texts such as "colour=red"."""
    found: dict[str, list[str]] = {}
    if isinstance(given, Mapping):
        for column, wanted in given.items():
            values = wanted if isinstance(wanted, list | tuple | set) else [wanted]
            found[column] = [*map(as_text, values)]
        return found
    if not isinstance(given, str | list | tuple):
        return given
    for each in [given] if isinstance(given, str) else given:
        column, equals, value = str(each).partition("=")
        if not (equals and column.strip()):
            raise ValueError(f"'{each}' is not of the form COLUMN=VALUE")
        found.setdefault(column, []).append(value)
    return found


_Where = Annotated[
    dict[str, list[str]], BeforeValidator(_by_column, json_schema_input_type=dict[str, Any])
]


class Limits(Frozen):
    """The budget and the deadline that a batch runs under. None leaves one as it is."""

    model_config = ConfigDict(extra="forbid")

    budget_tokens: Tokens | None = Field(default=None, description="A hard cap on its tokens.")
    budget_cost: Money | None = Field(default=None, description="A hard cap in US dollars.")
    deadline: Seconds | datetime | None = Field(
        default=None,
        union_mode="left_to_right",
        description="When to end the open rows: at a time, or after seconds. A flag also takes 6h.",
    )

    @classmethod
    def of(cls, **given: Any) -> Self:
        """From a caller's arguments. A bad value raises `InvalidInput`."""
        if unknown := given.keys() - cls.model_fields.keys():
            raise TypeError(f"Unexpected keyword argument {min(unknown)!r}.")
        for name, value in list(given.items()):
            if cls.model_fields[name].annotation is bool:
                given[name] = bool(value)
            elif value is None or (value == "" and name in ("name", "key", "queue")):
                given[name] = None
            elif name == "deadline" and not isinstance(value, datetime):
                check_seconds(value, "deadline")  # too many seconds must not be read as a time
            elif name == "name":
                check_key(value, "batch name")
            elif name == "queue":
                check_name(value, "queue name")
            elif name == "tenant":
                check_name(value, "tenant name")
            elif name == "policy":
                check_overrides(value)
        try:
            return cls(**given)
        except ValidationError as error:
            raise InvalidInput(f"An option of the batch is not valid: {explain(error)}.") from None


class Terms(Limits):
    """What a resume or a reprocess can change."""

    renew_budget: bool = Field(default=False, description="Count the budget from zero again.")


class StandingOptions(Limits):
    """What a schedule takes too. A new option belongs here, unless it is about one submit only."""

    key: Key | None = Field(default="id", description="The column that identifies a row.")
    policy: _GivenPolicy = Field(default=None, description="Fields to lay over the job's policy.")
    queue: Name | None = Field(default=None, description="The workers' queue, if not the job's.")
    tenant: Name | None = Field(
        default=None, description="Whose batch it is. Its budget, spend, inbox and purge cover it."
    )
    breaker: bool = Field(
        default=True, description="Pause if the early rows mostly fail, or none passes."
    )
    append: bool = Field(default=False, description="Add the rows to the batch, and retire none.")
    where: _Where | None = Field(
        default=None, description="Run only the rows with this cell, and retire none. Repeatable."
    )
    target: Annotated[int, Field(ge=1, le=10**9), NUMBER] | None = Field(
        default=None, description="Stop when exactly this many rows have passed."
    )
    allow_shrink: bool = Field(
        default=False, description="Go on although the input has lost most of the batch's rows."
    )


class BatchOptions(StandingOptions, Terms):
    """Everything that a submit says of a batch, besides its job and its rows."""

    name: Key | None = Field(default=None, description="The batch's name, if not the file's path.")
    first_wave: Annotated[int, Field(ge=1, le=10**6), NUMBER] | None = Field(
        default=None, description="How many rows run before any is answered."
    )
    recheck: bool = Field(default=False, description="Run every scorer again on the stored drafts.")
    fresh: bool = Field(
        default=False, description="Buy new drafts for new rows, even if another batch has some."
    )
    dry_run: bool = Field(
        default=False, description="Say what would run and what it would cost, and stop."
    )
    sample: Annotated[int, Field(ge=1, le=MAX_SAMPLE), NUMBER] | None = Field(
        default=None,
        description="Run only this many random rows, and project the whole. They count towards it.",
    )


def takes_fields_of(model: type[Limits]) -> Callable[[F], F]:
    """A decorator with which `help` shows the model's fields in place of a method's `**options`."""

    def decorate(method: F) -> F:
        signature = inspect.signature(method)
        *own, _ = signature.parameters.values()
        fields = [
            inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=field.default)
            for name, field in model.model_fields.items()
        ]
        vars(method)["__signature__"] = signature.replace(parameters=[*own, *fields])
        return method

    return decorate


def typed_by(
    model: Callable[P, Limits],
) -> Callable[[Callable[..., T]], Callable[Concatenate[Any, Any, Any, P], T]]:
    """Shows type checkers the same, for a method of a job and its rows."""
    return lambda method: cast(Any, method)
