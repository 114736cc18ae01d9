"""What a draft must satisfy, as data. builtin/checks.py turns it into scorers."""

from __future__ import annotations

from collections.abc import Mapping
from functools import cache
from typing import Annotated, Any, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    ConfigDict,
    Field,
    StringConstraints,
    ValidationError,
    model_validator,
)

from redraft.errors import InvalidInput, explain
from redraft.session.formats import marks_of
from redraft.session.frozen import Frozen
from redraft.session.schemas import check_schema
from redraft.session.text import as_list, as_object


def _compiles(pattern: str) -> str:
    import regex as regex_module  # a producer that sets no pattern need not load it

    try:
        regex_module.compile(pattern)
    except (regex_module.error, RecursionError) as error:
        raise ValueError(f"not a valid regular expression: {error}") from None
    return pattern


Term = Annotated[str, StringConstraints(strip_whitespace=True, min_length=1, max_length=1000)]
Terms = Annotated[
    list[Term], BeforeValidator(lambda cell: as_list(cell or [])), Field(max_length=1000)
]


class CheckSpec(Frozen):
    """The fields of `Checks`, which a producer can validate without loading any job code."""

    model_config = ConfigDict(extra="forbid", coerce_numbers_to_str=True)

    contains: Terms = Field(default_factory=list)
    excludes: Terms = Field(default_factory=list)
    min_words: Annotated[int, Field(ge=0)] | None = None
    max_words: Annotated[int, Field(ge=0)] | None = None
    regex: Annotated[str, AfterValidator(_compiles)] | None = None
    json_schema: (
        Annotated[dict[str, Any], BeforeValidator(as_object), AfterValidator(check_schema)] | None
    ) = None
    rubric: str | None = None
    requirements: str | list[str] | None = None

    @model_validator(mode="after")
    def _can_be_met(self) -> Self:
        if self.max_words is not None and (self.min_words or 0) > self.max_words:
            raise ValueError("min_words is above max_words, so no draft can pass")
        return self


def valid_checks(checks: Mapping[str, Any]) -> dict[str, Any]:
    """Checks that are given once for all rows, validated before any row is paid for."""
    try:
        return CheckSpec(**checks).model_dump(exclude_unset=True)
    except ValidationError as error:
        raise InvalidInput(f"A check is not valid: {explain(error)}.") from None


def input_format(job: str, input: Any) -> int:
    """The oldest format whose workers know every check in the input of a built-in job.

    An older one would ignore the check, and pass a draft that breaks it.
    """
    if job not in ("generate", "review") or not isinstance(input, dict):
        return 1
    return max((needed for name, needed in _later_checks().items() if name in input), default=1)


@cache
def _later_checks() -> dict[str, int]:
    fields = CheckSpec.model_fields.items()
    return {name: since.format for name, field in fields for since in marks_of(field)}
