"""Asking a model for JSON of a schema."""

from __future__ import annotations

import json
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from redraft.llm.json_text import json_in
from redraft.llm.request import Message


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
            if isinstance(value := json_in(text), dict) and value.keys() == {"value"}:
                return json.dumps(value["value"], ensure_ascii=False)
    return text


def schema_message(schema: dict[str, Any]) -> Message:
    """The message that asks for JSON of a schema."""
    # Also said in words: not every server enforces a schema, or shows it to the model.
    return Message("system", schema_rule(schema))


def schema_rule(schema: dict[str, Any]) -> str:
    """The sentence that asks for JSON of a schema."""
    return f"Reply with JSON only, fitting this JSON Schema: {json.dumps(schema)}"
