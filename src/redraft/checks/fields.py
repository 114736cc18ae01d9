"""A value as fields of text that a person can fill in, and the value that the texts then mean.

The console's forms and the review sheet both use these, so a draft reads the same in either.
"""

from __future__ import annotations

import copy
import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from redraft.core.errors import InvalidInput
from redraft.core.text import as_object, as_text, is_empty, unix_lines

Kind = Literal["text", "lines", "choice", "choices", "integer", "number", "json"]
_MOST_DEPTH = 4
_YES_NO = {"yes": True, "true": True, "no": False, "false": False}
_TYPES = {
    bool: "boolean",
    str: "string",
    list: "array",
    dict: "object",
    int: "number",
    float: "number",
}
_BOUNDS = {
    "minimum": "at least {}",
    "exclusiveMinimum": "above {}",
    "maximum": "at most {}",
    "exclusiveMaximum": "below {}",
    "maxLength": "at most {} characters",
    "minItems": "at least {} items",
    "maxItems": "at most {} items",
}
_LEFT_OUT = object()


@dataclass(frozen=True)
class Field:
    """One part of a value. The value itself has an empty `path`."""

    path: tuple[str | int, ...]
    kind: Kind
    text: str
    schema: Mapping[str, Any] = field(default_factory=dict)
    choices: Mapping[str, Any] = field(default_factory=dict)
    """The values that it can take, each by its text."""
    required: bool = True
    nullable: bool = False

    @property
    def name(self) -> str:
        """Its path as people read it, such as "size.width". Items count from 1."""
        return ".".join(part if isinstance(part, str) else str(part + 1) for part in self.path)

    @property
    def is_missing(self) -> bool:
        """Whether it is required and has no text. White space is none."""
        return self.required and not self.nullable and is_empty(self.text)

    @property
    def hint(self) -> str:
        """What it takes, in words. It is empty for plain text."""
        if self.choices:
            some = "one or more lines, each " if self.kind == "choices" else ""
            return f"{some}one of {', '.join(self.choices)}"
        kinds = {
            "integer": "a whole number",
            "number": "a number",
            "json": "JSON",
            "lines": "one item on each line",
        }
        parts = [kinds[self.kind]] if self.kind in kinds else []
        for name, words in _BOUNDS.items():
            if self.schema.get(name) is not None:
                parts.append(words.format(self.schema[name]))
        return ", ".join(parts)

    def value(self, text: str) -> Any:
        """What a person means by `text`. Raises `InvalidInput`, which names the field."""
        lines = [line.strip() for line in text.split("\n") if line.strip()]
        if self.kind in ("lines", "choices"):
            return [*map(self._choice, lines)] if self.choices else lines
        if not lines and self.nullable:
            return None
        if not lines and not self.required:
            return _LEFT_OUT
        if self.kind == "text":
            return text
        if self.kind == "choice":
            return self._choice(text)
        try:
            return json.loads(text)
        except (ValueError, RecursionError) as error:
            if self.kind == "json":
                raise self._wrong(f"must be JSON ({error})") from None
        try:
            return float(text)  # such as ".5" or "007", which JSON does not allow
        except ValueError:
            raise self._wrong("must be a number, with a point for decimals") from None

    def _choice(self, text: str) -> Any:
        if text in self.choices:
            return self.choices[text]
        typed = text.strip().casefold()
        meant = [
            value
            for name, value in self.choices.items()
            if name.strip().casefold() == typed or value is _YES_NO.get(typed, _LEFT_OUT)
        ]
        if len(meant) != 1:
            raise self._wrong(f"must be one of {', '.join(self.choices)}")
        return meant[0]

    def _wrong(self, rule: str) -> InvalidInput:
        subject = f"The field {self.name!r}" if self.path else "It"
        return InvalidInput(f"{subject} {rule}.")


class Fields(list[Field]):
    """The fields of `value`, by its JSON Schema. Where that is silent, the value shows its type."""

    def __init__(self, schema: Mapping[str, Any], value: Any = None) -> None:
        self._root = schema
        if isinstance(value, str) and self._resolved(schema, value)[0].get("type") != "string":
            value = as_object(value)  # a draft may be JSON in a text
        self.value = value
        super().__init__(self._of(schema, value, (), required=True))

    def edited(self, texts: Sequence[str]) -> Any:
        """The value with a text for each field, or None if they are as given, but for space at the end."""
        changed = []
        for each, text in zip(self, map(unix_lines, texts), strict=True):
            shown = unix_lines(each.text).replace("\0", "\ufffd")  # as a browser sends it back
            if text.rstrip() != shown.rstrip():
                changed.append((each, text))
        value = self._with(changed) if changed else self.value
        return None if value == self.value else value

    def unfinished(self, texts: Sequence[str]) -> Any:
        """What to keep of an edit that is not approved. One that does not fit is kept as text."""
        try:
            return self.edited(texts)
        except InvalidInput:
            return "\n\n".join(
                f"{each.name}: {text}" for each, text in zip(self, texts, strict=True)
            )

    def filled(self, texts: Sequence[str]) -> Any:
        """The value that these texts make up, as for an answer."""
        typed = zip(self, map(unix_lines, texts), strict=True)
        given = [(each, text) for each, text in typed if each.required or text != each.text]
        if given:
            return self._with(given)
        return self.value or {}

    def _with(self, texts: Sequence[tuple[Field, str]]) -> Any:
        top = {"": copy.deepcopy(self.value)}
        for each, text in texts:
            *outer, last = ("", *each.path)
            holder: Any = top
            for part in outer:
                if isinstance(part, str) and not isinstance(holder.get(part), dict | list):
                    holder[part] = {}
                holder = holder[part]
            holder[last] = each.value(text)
            if holder[last] is _LEFT_OUT:
                del holder[last]
        return top[""]

    def _of(
        self, schema: Any, value: Any, path: tuple[str | int, ...], *, required: bool
    ) -> Iterator[Field]:
        schema, nullable = self._resolved(schema, value)
        kind, items = schema.get("type"), self._resolved(schema.get("items", {}), None)[0]
        inner = self._parts(schema, value, items) if len(path) < _MOST_DEPTH else {}
        if inner and (value is not None or (required and not nullable)):
            for name, (part, held) in inner.items():
                needed = name in schema.get("required", ()) or "properties" not in schema
                yield from self._of(part, held, (*path, name), required=needed)
            return
        listed = isinstance(value, list | None) and "prefixItems" not in schema
        text = as_text(value, indent=2)
        choices = _choices(items if kind == "array" else schema)
        if kind == "array" and listed and (choices or _are_lines(value, items)):
            kind = "choices" if choices else "lines"
            text = "\n".join(map(_label, value or ()))
        elif choices and kind != "array":
            kind = "choice"
            text = "" if value is None else _label(value)
        elif kind == "string" and isinstance(value, str | None):
            kind = "text"
        elif kind not in ("integer", "number"):
            kind = "json"
            text = "" if value is None else json.dumps(value, ensure_ascii=False, indent=2)
        yield Field(path, kind, text, schema, choices, required, nullable)

    def _parts(
        self, schema: Mapping[str, Any], value: Any, items: Any
    ) -> dict[Any, tuple[Any, Any]]:
        """The schema and the value of each part that gets fields of its own."""
        if schema.get("type") == "array" and isinstance(value, list):
            is_plain = _choices(items) or all(isinstance(each, int | float) for each in value)
            is_split = "prefixItems" in schema or not (is_plain or _are_lines(value, items))
            shapes = schema.get("prefixItems") or [items] * len(value)
            return dict(enumerate(zip(shapes, value, strict=False))) if is_split else {}
        if schema.get("type") != "object" or not isinstance(value, dict | None):
            return {}
        named = schema.get("properties", {})
        if value is None:
            value = {
                name: each.get("default") for name, each in named.items() if isinstance(each, dict)
            }
        others = schema.get("additionalProperties", {})
        return {name: (named.get(name, others), value.get(name)) for name in {**named, **value}}

    def _resolved(self, schema: Any, value: Any, depth: int = 0) -> tuple[dict[str, Any], bool]:
        """A schema with one `type`, without references, and whether it allows null."""
        schema = dict(schema) if isinstance(schema, Mapping) and depth < 2 * _MOST_DEPTH else {}
        own = _TYPES.get(type(value), "object" if "properties" in schema else "string")
        reference = schema.pop("$ref", "")
        if reference.startswith("#/$defs/"):
            found = self._root.get("$defs", {}).get(reference.removeprefix("#/$defs/"), {})
            return self._resolved({**found, **schema}, value, depth + 1)
        kinds = schema.get("type")
        options = schema.pop("anyOf", None) or schema.pop("oneOf", None)
        if not options and isinstance(kinds, list):
            options = [{"type": each} for each in kinds]
        if not options:
            return {"type": own} | schema, False
        found = [self._resolved(each, value, depth + 1)[0] for each in options]
        others = [each for each in found if each.get("type") != "null"]
        return schema | _option_for(own, others), len(others) < len(found)


def _option_for(kind: str, options: list[dict[str, Any]]) -> dict[str, Any]:
    """The one schema to go by, among the options of a union, for a value of this type."""
    if len(options) == 1:
        return options[0]
    if options and all(map(_choices, options)):
        return {"enum": [value for each in options for value in _choices(each).values()]}
    fitting = [each for each in options if each.get("type") == kind]
    if len(fitting) == 1:
        return fitting[0]
    if fitting and kind == "string":
        return {"type": "string"}
    return {"type": None}


def _choices(schema: Mapping[str, Any]) -> dict[str, Any]:
    values = [schema["const"]] if "const" in schema else schema.get("enum", ())
    if schema.get("type") == "boolean" and not values:
        values = [True, False]
    return {_label(each): each for each in values}


def _label(value: Any) -> str:
    if isinstance(value, bool):
        return "yes" if value else "no"
    return as_text(value, none="null")


def _are_lines(value: Any, items: Mapping[str, Any]) -> bool:
    """Whether a list comes back the same from one line for each item."""
    return items.get("type") == "string" and all(
        isinstance(each, str) and each.strip().splitlines() == [each] for each in value or ()
    )
