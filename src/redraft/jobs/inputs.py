"""Which fields of a row a job can see, and which of those only hold the row's checks."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from pydantic import TypeAdapter

from redraft.jobs.code_hashes import names_in
from redraft.session.checks import CHECK_FIELDS, CheckSpec
from redraft.session.columns import loose_name

# A job's own field called `items` or `requirements` may well be data. These can hardly be.
_ONLY_CHECKS = {
    "contains",
    "excludes",
    "min_words",
    "max_words",
    "min_chars",
    "max_chars",
    "regex",
    "json_schema",
    "rubric",
}


def fields_read(adapter: TypeAdapter[Any]) -> tuple[str, ...] | None:
    """The loose names of the fields that reach the job, or None if any field might.

    That is so for a plain dict, a model that allows extra fields, and a validator of the raw input.
    """
    schema: Any = adapter.core_schema
    definitions = {each["ref"]: each for each in schema.get("definitions", ())}
    while schema["type"] not in ("model-fields", "dataclass-args", "typed-dict"):
        if schema["type"] == "definition-ref":
            schema = definitions[schema["schema_ref"]]
        elif schema["type"] in (
            "definitions",
            "function-after",
            "model",
            "dataclass",
        ) and not _takes_more(schema):
            schema = schema["schema"]
        else:
            return None
    if _takes_more(schema):
        return None
    fields = schema["fields"]
    named = (
        fields.items() if isinstance(fields, dict) else ((each["name"], each) for each in fields)
    )
    return tuple(
        sorted(
            {
                loose_name(each)
                for name, field in named
                for each in (name, *_texts(field.get("validation_alias")))
            }
        )
    )


def check_fields(input_type: Any, makers: Sequence[Callable[..., Any]]) -> tuple[str, ...]:
    """The loose names of the input's fields from which these functions make a row's `Checks`."""
    if makers and isinstance(input_type, type) and issubclass(input_type, CheckSpec):
        return CHECK_FIELDS
    names = _ONLY_CHECKS & {name for maker in makers for name in names_in(maker)}
    return tuple(sorted(map(loose_name, names)))


def _takes_more(schema: Any) -> bool:
    extra = schema.get("extra_behavior") or schema.get("config", {}).get("extra_fields_behavior")
    return extra == "allow" or bool(schema.get("custom_init"))


def _texts(alias: Any) -> Iterator[str]:
    if isinstance(alias, str):
        yield alias
    elif isinstance(alias, list):
        for each in alias:
            yield from _texts(each)
