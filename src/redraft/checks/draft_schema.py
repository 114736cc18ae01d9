"""What a job's drafts must be, as data, so that a client with no job code can check an edit."""

from __future__ import annotations

import json
from typing import Any

from pydantic import Field

from redraft.checks.schemas import schema_problems
from redraft.checks.spec import CheckSpec
from redraft.core.errors import InvalidInput
from redraft.core.text import as_object, as_text, is_empty
from redraft.core.validation import Frozen

# pydantic writes times with no zone, which these formats do not allow.
_LOOSE_FORMATS = ("date-time", "time", "duration")


class DraftSchema(Frozen):
    """The JSON Schema of a job's drafts, and its checks. An empty schema allows anything."""

    returns: dict[str, Any] = Field(default_factory=dict)
    checks: tuple[CheckSpec, ...] = ()

    @property
    def edit_schema(self) -> dict[str, Any]:
        """The type that an edit must have. A job that writes JSON as text has it in its checks."""
        asked = [each.json_schema for each in self.checks if each.json_schema is not None]
        return asked[0] if asked and self._allows("") else self.returns

    def fitted(self, edit: Any, draft: Any) -> Any:
        """An edit of `draft` in the form that the job's own drafts have. Raises `InvalidInput`."""
        schema = self.edit_schema
        value = as_object(edit) if isinstance(edit, str) and _problems(edit, schema) else edit
        if is_empty(value) or (value != draft and _has_only_empty_fields(value)):
            raise InvalidInput("The edit is empty. Write a draft, or reject it.")
        if problems := _problems(value, schema):
            names = () if isinstance(value, dict) else schema.get("properties", ())
            needs = f" It needs the fields {', '.join(names)}." if names else ""
            raise InvalidInput(
                f"The edit does not fit the job's type: {'; '.join(problems[:5])}.{needs}"
            )
        has_fields = isinstance(draft, dict | list) or any(each.fields for each in self.checks)
        if schema is self.returns or (has_fields and self._allows(value)):
            return value
        return edit if isinstance(edit, str) else as_text(value)

    def _allows(self, value: Any) -> bool:
        return not _problems(value, self.returns)


def closed(schema: dict[str, Any]) -> dict[str, Any]:
    """A type's schema that refuses unknown fields, which pydantic would drop without a word."""
    return dict(json.loads(json.dumps(schema), object_hook=_closed))


def _closed(node: dict[str, Any]) -> dict[str, Any]:
    if node.get("format") in _LOOSE_FORMATS:
        del node["format"]
    if node.get("type") == "object" and "properties" in node:
        return {"additionalProperties": False} | node
    return node


def _has_only_empty_fields(value: Any) -> bool:
    return isinstance(value, dict) and all(is_empty(each) or each == [] for each in value.values())


def _problems(value: Any, schema: dict[str, Any]) -> list[str]:
    return [each.removeprefix("$.") for each in schema_problems(value, schema)] if schema else []
