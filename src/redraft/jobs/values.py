"""Typed values to stored JSON and back."""

from __future__ import annotations

import json
from typing import Any

from pydantic import TypeAdapter, ValidationError

from redraft.errors import explain
from redraft.llm.json_text import json_in
from redraft.llm.replies import UnusableReply
from redraft.session.pictures import pictures_in


def plain(adapter: TypeAdapter[Any], value: Any) -> Any:
    """`value` as JSON types. Raises `ValidationError` if it does not fit."""
    return adapter.dump_python(
        adapter.validate_python(value), mode="json", by_alias=True, round_trip=True
    )


def plain_with_pictures(adapter: TypeAdapter[Any], value: Any) -> Any:
    """Like `plain`, but pictures stay as they are for `encode`. As JSON, pydantic takes bytes for text."""
    checked = adapter.validate_python(value)
    mode: Any = "python" if pictures_in(checked) else "json"
    return adapter.dump_python(checked, mode=mode, by_alias=True, round_trip=True)


def typed(adapter: TypeAdapter[Any], value: Any) -> Any:
    """The reverse of `plain`. It goes through JSON so that strict types accept their own dumps."""
    if isinstance(value, str) and adapter.core_schema["type"] in ("str", "any"):
        return adapter.validate_python(value)
    return adapter.validate_json(json.dumps(value), by_alias=True, by_name=True)


def parse_reply(adapter: TypeAdapter[Any], text: str) -> Any:
    """A typed value from a model's text. One that is not an object may come as {"value": ...}."""
    try:
        value = json_in(text)
    except ValueError as error:
        value, fault = text.strip(), f"The reply is not valid JSON: {error}."
    else:
        fault = ""
    try:
        return typed(adapter, value)
    except ValidationError as error:
        problem = error
    if isinstance(value, dict) and value.keys() == {"value"}:
        try:
            return typed(adapter, value["value"])
        except ValidationError as error:
            problem = error
    raise UnusableReply(
        "malformed", fault or f"The reply does not fit the required type: {explain(problem)}.", text
    )
