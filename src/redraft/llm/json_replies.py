"""Asks a model for JSON of a schema, and finds the value in its text, with small errors repaired."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

from redraft.llm.request import Message

_FENCED = re.compile(r"(?ms)^[ \t]*+(`{3,}+|~{3,}+)[\w-]*+[ \t]*+\r?\n(.{0,10000}?)\1")
_NAME = re.compile(r"""\b(\w++)["'”]?\s*+:""")
_GOES_ON = re.compile(r"""\s*+(?:[\]}]|,\s*+"[^"\n]*+(?:"\s*+:|\Z))""")
_OPENING = re.compile(r"""\{\s*(?:["'“}]|//|/\*|\w+\s*:|\Z)|\[\s*(?:["'“\[\]{\d-]|true|false|\Z)""")
_TOKEN = re.compile(r'"(?:[^"\\]|\\.)*+"?|[\[\]{}]', re.DOTALL)
_STRING = re.compile(r""""(?:[^"\\]|\\.)*+"|'(?:[^'\\]|\\.)*+'""", re.DOTALL)
_LEFT_OUT = re.compile(r"\.\.\.|…|\b(NaN|Infinity|undefined)\b")
_LONGEST_TO_REPAIR = 100_000


def object_schema(properties: dict[str, Any]) -> dict[str, Any]:
    """The schema of an object with all of these properties and no others, as strict mode wants it."""
    return {
        "type": "object",
        "properties": properties,
        "required": [*properties],
        "additionalProperties": False,
    }


def reply_schema(schema: Mapping[str, Any]) -> dict[str, Any]:
    """The JSON Schema to ask a model for.

    Providers want an object at the top, so any other type is wrapped in one.
    """
    inner = dict(schema)
    if inner.get("type") == "object":
        return inner
    shared: dict[str, Any] = {
        name: inner.pop(name) for name in ("$defs", "definitions") if name in inner
    }
    return {"type": "object", "properties": {"value": inner}, "required": ["value"], **shared}


def native_schema(schema: Mapping[str, Any] | None) -> dict[str, Any] | None:
    """What to hold a reply to for a caller's own schema. None if it names no type to go by."""
    if not schema or not {"type", "properties"} & schema.keys():
        return None
    return reply_schema({"type": "object", **schema})


def unwrapped(text: str, schema: Mapping[str, Any]) -> str:
    """The reply without the object that `native_schema` put around a value of another type."""
    if schema.get("type", "object") != "object":
        with suppress(ValueError):
            value = json_in(text)
            if isinstance(value, dict) and value.keys() == {"value"}:
                return json.dumps(value["value"], ensure_ascii=False)
    return text


def schema_message(schema: dict[str, Any]) -> Message:
    """The message that asks for JSON of a schema."""
    # Also said in words: not every server enforces a schema, or shows it to the model.
    return Message("system", schema_rule(schema))


def schema_rule(schema: dict[str, Any]) -> str:
    """The sentence that asks for JSON of a schema."""
    return f"Reply with JSON only, fitting this JSON Schema: {json.dumps(schema)}"


def json_in(text: str) -> Any:
    """The JSON value that a model meant. Raises `ValueError` if there is none, or it is unfinished.

    Of several, the last counts: a model that writes a value again has withdrawn the first.
    """
    try:
        return _strict(text)
    except ValueError as error:
        problem = error
    found = [*_bracketed(text)]
    if not found:
        if fenced := _FENCED.findall(text):
            return _strict(fenced[-1][1])
        raise problem
    # A short aside such as [1] or {}, or a pattern to follow, is not another try at the value.
    found = [each for each in found if '"..."' not in each] or found
    return _repaired(_last_version(found))


def _last_version(found: list[str]) -> str:
    """The longest value, or a later object with one of its names, or a later list of near its length."""
    main = max(found, key=len)
    names = {*_NAME.findall(main)}
    for each in reversed(found):
        if each is main:
            break
        if each[0] == main[0] == "{" and names.intersection(_NAME.findall(each)):
            return each
        if each[0] == main[0] == "[" and 2 * len(each) > len(main):
            return each
    return main


def _bracketed(text: str) -> Iterator[str]:
    """Each outermost object or list."""
    at = 0
    while opening := _OPENING.search(text, at):
        depth = 0
        for token in _TOKEN.finditer(text, opening.start()):
            if token[0] in ("{", "["):
                depth += 1
            elif token[0] in ("}", "]"):
                depth -= 1
            if not depth:
                break
        if depth:
            raise ValueError("it stops before its closing bracket or quote")
        at = token.end()
        if _GOES_ON.match(text, at):
            raise ValueError("it goes on after its closing bracket")
        yield text[opening.start() : at]


def _repaired(source: str) -> Any:
    try:
        return _strict(source)
    except ValueError as error:
        # The library would drop an ellipsis without a word, and so make a part look whole.
        if len(source) > _LONGEST_TO_REPAIR or _LEFT_OUT.search(_STRING.sub("", source)):
            raise
        import json_repair

        try:
            value = json_repair.loads(source, strict=True, skip_json_loads=True)
        except (ValueError, RecursionError):
            raise error from None
        if not value or not isinstance(value, dict if source[0] == "{" else list):
            raise
        return value


def _strict(text: str) -> Any:
    try:
        return json.loads(text, parse_constant=_not_json)
    except RecursionError:
        raise ValueError("it is nested too deeply") from None


def _not_json(constant: str) -> None:
    raise ValueError(f"{constant} is not a JSON value")
