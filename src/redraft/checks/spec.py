"""What a draft must satisfy, as data. checks/checks.py turns it into scorers."""

from __future__ import annotations

import re
from collections.abc import Mapping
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

from redraft.checks.languages import language_named
from redraft.checks.patterns import check_pattern
from redraft.checks.schemas import check_schema
from redraft.core.errors import InvalidInput, explain
from redraft.core.images import PROMPT_IMAGES
from redraft.core.policy import NUMBER
from redraft.core.text import as_list, as_object, loose_name
from redraft.core.validation import Frozen

BUILT_IN_JOBS = ("generate", "review")
"""The jobs whose input holds its own checks."""
TEXT_ONLY = "Reply with the text only, without any remarks."
"""The line with which `generate` ends a prompt, under its guards."""
TERMS = ("contains", "excludes")
EXTRA_CHECKS = "extra_checks"
"""The field of such an input under which a check cannot be mistaken for a column of data."""
# A column of data may have one of these names. It counts as a check only if it has this type.
_OWN_TYPES = {"min_chars": int, "max_chars": int, "numbers_from": str, "guards": bool}


Size = Annotated[int, Field(ge=0), NUMBER]
Term = Annotated[str, StringConstraints(strip_whitespace=True, min_length=1, max_length=1000)]
Terms = Annotated[
    list[Term], BeforeValidator(lambda cell: as_list(cell or [])), Field(max_length=1000)
]

_NEVER_COLUMNS = ("choices", "keeps", "language", "unique")


def _as_range(given: Any) -> Any:
    """Text such as "3-5" or "[3, 5]" as two numbers."""
    if not isinstance(given, str):
        return given
    found = re.fullmatch(r"\W*(\d+)\W+(\d+)\W*", given)
    return found.groups() if found else given


def _check_language(given: str) -> str:
    if "{" not in given:  # else each row fills it in
        language_named(given)
    return given


class CheckSpec(Frozen):
    """The fields of `Checks`, which a producer can validate without loading any job code.

    A field with a description is also a flag.
    """

    model_config = ConfigDict(extra="forbid", coerce_numbers_to_str=True)

    contains: Terms = Field(
        default_factory=list, description="Terms that must occur. A flag may use {column}."
    )
    excludes: Terms = Field(default_factory=list, description="Terms that must not occur.")
    min_words: Size | None = Field(default=None, description="The fewest words.")
    max_words: Size | None = Field(default=None, description="The most words.")
    regex: Annotated[str, AfterValidator(check_pattern)] | None = Field(
        default=None, description="A pattern that must match."
    )
    json_schema: (
        Annotated[dict[str, Any], BeforeValidator(as_object), AfterValidator(check_schema)] | None
    ) = Field(default=None, description="A schema that the draft must fit.")
    rubric: str | None = Field(default=None, description="What a judge model should look for.")
    requirements: str | list[str] | None = Field(
        default=None, description="What a judge model should hold the draft to."
    )
    min_chars: Size | None = Field(default=None, description="The fewest characters.")
    max_chars: Size | None = Field(default=None, description="The most characters.")
    items: Annotated[Size | tuple[Size, Size], BeforeValidator(_as_range)] | None = Field(
        default=None, description="The length of the list to write, or a range such as 3-5."
    )
    numbers_from: str | None = Field(
        default=None,
        description="A text with every number that the draft may use, such as '{specs}'.",
    )
    keeps: str | None = Field(
        default=None,
        description="A text whose placeholders, tags, links and numbers the draft must have.",
    )
    language: Annotated[Term, AfterValidator(_check_language)] | None = Field(
        default=None, description="The language to write in, such as de."
    )
    choices: Terms = Field(default_factory=list, description="The draft must be one of these.")
    unique: Annotated[float, Field(ge=0.1, le=1), NUMBER] | None = Field(
        default=None, description="How alike two passed rows may be, such as 0.8."
    )
    fields: Annotated[dict[Term, CheckSpec], Field(max_length=200)] = Field(default_factory=dict)
    guards: bool = Field(
        default=False,
        description="Turn away refusals and recitals, and remove chatter. On for generate.",
    )

    @model_validator(mode="after")
    def _can_be_met(self) -> Self:
        for unit in ("words", "chars"):
            least, most = getattr(self, f"min_{unit}"), getattr(self, f"max_{unit}")
            if most is not None and (least or 0) > most:
                raise ValueError(f"min_{unit} is above max_{unit}, so no draft can pass")
        if self.item_range and self.item_range[0] > self.item_range[1]:
            raise ValueError("items has its larger number first, so no draft can pass")
        if any(each.guards for each in self.fields.values()):
            raise ValueError("guards is for the whole draft, not for one field")
        return self

    @property
    def item_range(self) -> tuple[int, int] | None:
        """The fewest and the most items."""
        return (self.items, self.items) if isinstance(self.items, int) else self.items


def valid_checks(checks: Mapping[str, Any]) -> dict[str, Any]:
    """Checks that are given once for all rows, validated before any row is paid for."""
    try:
        return CheckSpec(**checks).model_dump(mode="json", exclude_unset=True)
    except ValidationError as error:
        raise InvalidInput(f"A check is not valid: {explain(error)}.") from None


CHECK_COLUMNS = (
    *TERMS,
    "min_words",
    "max_words",
    "regex",
    "json_schema",
    "rubric",
    "requirements",
)
EXTRA_CHECK_NAMES = CheckSpec.model_fields.keys() - {*CHECK_COLUMNS}
"""The checks whose names a column of data may well have, so that such a column is not the check."""


CHECK_FIELDS = tuple(
    sorted(map(loose_name, {*CheckSpec.model_fields, EXTRA_CHECKS} - {*_NEVER_COLUMNS}))
)
"""The loose names of the fields that hold checks, in an input that is a `Checks` itself."""

BUILT_IN_FIELDS = {
    job: {
        "reads": ("prompt", other, loose_name(PROMPT_IMAGES), *CHECK_FIELDS),
        "check_fields": CHECK_FIELDS,
        "not_text": ("maxwords", "minwords"),
    }
    for job, other in zip(BUILT_IN_JOBS, ("system", "draft"), strict=True)
}
"""What the `JobSpec` of each built-in job says of its fields."""


def extra_checks_in(input: Mapping[str, Any]) -> dict[str, Any]:
    """The extra checks that a built-in job's input asks for."""
    extra = as_object(input.get(EXTRA_CHECKS))
    found = dict(extra) if isinstance(extra, dict) else {}
    for name in EXTRA_CHECK_NAMES & input.keys():
        if name == "numbers_from" and name in found:  # see `with_text_as_data`
            continue
        if _is_a_check(name, input) and input[name] not in ("", {}):
            found[name] = input[name]
    return {name: value for name, value in found.items() if value is not None}


def _is_a_check(name: str, input: Mapping[str, Any]) -> bool:
    """Whether a field can mean nothing else: it has the check's own JSON type.

    For `items`, there must also be a schema of a list.
    """
    value = input[name]
    if name == "items":
        schema = input.get("json_schema")
        return type(value) is int and isinstance(schema, dict) and schema.get("type") == "array"
    if name == "fields":
        return isinstance(value, dict) and all(map(_are_checks, value.values()))
    return type(value) is _OWN_TYPES.get(name)


def with_text_as_data(row: Mapping[str, Any]) -> dict[str, Any]:
    """A spreadsheet's row, marked so that a column called `numbers_from` is not taken for the check.

    It is the one extra check whose own type is text.
    """
    extra = as_object(row.get(EXTRA_CHECKS) or {})
    if "numbers_from" not in row or not isinstance(extra, dict):
        return dict(row)
    return {**row, EXTRA_CHECKS: {"numbers_from": None} | extra}


def _are_checks(value: Any) -> bool:
    return isinstance(value, dict) and all(check_named(name) for name in value)


def check_named(name: str) -> str | None:
    """The check with this name, or the one that it is a typo for."""
    import regex

    typed = regex.sub(r"[\s_-]", "", name.lower())
    for check in CheckSpec.model_fields:
        right = check.replace("_", "")
        if regex.fullmatch(f"(?:{right}){{e<=1}}", typed) or sorted(typed) == sorted(right):
            return check
    return None


def as_row_fields(job: str, checks: Mapping[str, Any]) -> dict[str, Any]:
    """Checks for all rows as fields of a job's input, in a place where no column can collide."""
    extra = {name: value for name, value in checks.items() if name in EXTRA_CHECK_NAMES}
    if job not in BUILT_IN_JOBS or not extra:
        return dict(checks)
    return {name: checks[name] for name in checks if name not in extra} | {EXTRA_CHECKS: extra}
