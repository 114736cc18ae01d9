"""Fits a spreadsheet row, which is all text, to a job's typed input."""

from __future__ import annotations

from collections.abc import Iterable
from functools import cache
from typing import Any

from pydantic import TypeAdapter

from redraft.session.columns import loose_name
from redraft.session.text import as_list, as_object

_TIMES = ("date", "time", "date-time", "duration")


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
        options = node.get("anyOf", ())
        return {kind for option in options for kind in kinds(option)} or {
            node.get("type", "string"),
            *(["time"] if node.get("format") in _TIMES else []),
        }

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
