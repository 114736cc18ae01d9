"""A row as a job's typed input: which fields the job reads, and how text cells are fitted to them."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cache
from typing import Any

from pydantic import TypeAdapter

from redraft.checks.spec import CHECK_FIELDS, CheckSpec
from redraft.core.text import as_list, as_object, loose_name
from redraft.jobs.code_hashes import names_in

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

_TIMES = ("date", "time", "date-time", "duration")
_WRAPPERS = ("definitions", "function-after", "model", "dataclass")
"""The kinds of pydantic's core schema that pass the input on, as it is, to an inner schema."""


def fields_read(adapter: TypeAdapter[Any]) -> tuple[str, ...] | None:
    """The loose names of the fields that reach the job, or None if any field might.

    That is so for a plain dict, a model that allows extra fields, and a validator of the raw input.
    """
    schema: Any = adapter.core_schema
    definitions = {each["ref"]: each for each in schema.get("definitions", ())}
    while schema["type"] not in ("model-fields", "dataclass-args", "typed-dict"):
        if schema["type"] == "definition-ref":
            schema = definitions[schema["schema_ref"]]
        elif schema["type"] in _WRAPPERS and not _takes_more(schema):
            schema = schema["schema"]
        else:
            return None
    if _takes_more(schema):
        return None
    fields = schema["fields"]
    if isinstance(fields, list):  # a dataclass's
        fields = {each["name"]: each for each in fields}
    names = set(fields)
    for field in fields.values():
        names.update(_texts(field.get("validation_alias")))
    return tuple(sorted({loose_name(name) for name in names}))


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


def fit(row: Any, adapter: TypeAdapter[Any]) -> Any:
    """Match columns to fields loosely, parse list and object cells, and drop empty cells."""
    fields = _fields(adapter)
    if not isinstance(row, dict) or not fields:
        return row
    fitted = {}
    for column, cell in row.items():
        name, kinds, required = fields.get(loose_name(column), (column, {"string"}, True))
        if name != column and name in row:
            fitted[column] = cell
        elif not required and (cell == "" or (cell is None and "null" not in kinds)):
            continue
        elif not isinstance(cell, str) or "string" in kinds:
            fitted[name] = cell
        elif cell == "" and "null" in kinds:
            fitted[name] = None
        elif "array" in kinds:
            fitted[name] = as_list(cell)
        else:
            fitted[name] = as_object(cell) if "object" in kinds else cell
    return fitted


@cache
def _fields(adapter: TypeAdapter[Any]) -> dict[str, tuple[str, set[str], bool]]:
    try:
        schema = adapter.json_schema()
    except Exception:  # a type with no JSON Schema gets its rows as they are
        return {}

    def kinds(node: dict[str, Any]) -> set[str]:
        if "$ref" in node:
            node = schema["$defs"][node["$ref"].rpartition("/")[2]]
        if node.get("anyOf"):
            return {kind for option in node["anyOf"] for kind in kinds(option)}
        found = {node.get("type", "string")}
        if node.get("format") in _TIMES:
            found.add("time")
        return found

    return {
        loose_name(name): (name, kinds(node), name in schema.get("required", ()))
        for name, node in schema.get("properties", {}).items()
    }


def required_fields(adapter: TypeAdapter[Any]) -> set[str]:
    """The fields that the input's type cannot do without."""
    return {name for name, _, required in _fields(adapter).values() if required}


def fields_not_text(adapter: TypeAdapter[Any]) -> tuple[str, ...]:
    """The loose names of the fields that want a number, a truth value or a time."""
    wanted = {"integer", "number", "boolean", "time"}
    return tuple(sorted(name for name, (_, kinds, _) in _fields(adapter).items() if kinds & wanted))


def ignored_fields(adapter: TypeAdapter[Any], names: Iterable[str]) -> list[str]:
    """Those of `names` that the input's type has no place for."""
    fields = _fields(adapter)
    return [name for name in names if fields and loose_name(name) not in fields]
