"""Stored formats: how stored data can grow while workers of several releases share one Redis.

Each session carries the number of the oldest format that can express it, and a worker leaves alone
any session whose number is above its own `FORMAT`. Whatever is added to a stored model is marked
with `Since`, and that number follows from the marks. docs/storage.md has the rules.
"""

from __future__ import annotations

from collections.abc import Iterator
from functools import cache
from typing import Any, get_args

from pydantic import BaseModel
from pydantic.fields import FieldInfo

FORMAT = 2
"""The newest format that this release can run."""


class Since:
    """Marks a field, or some `values` of it, as needing a format: `Annotated[bool, Since(2)]`.

    A marked field is stored only when it is not at its default. `Since(1)` is for a field that
    older releases may ignore and drop.
    """

    def __init__(self, format: int, *values: Any) -> None:
        self.format, self.values = format, values


def format_of(value: Any, *, as_given: bool = False) -> int:
    """The oldest format that can express a model and the models within it.

    With `as_given`, a field that was set counts even at its default, as a caller's override does.
    """
    needed = 1
    for model in _models(value):
        for name in _later_fields(type(model)) & model.model_fields_set:
            needed = max(needed, field_format(model, name, as_given=as_given))
    return needed


def field_format(model: BaseModel, name: str, *, as_given: bool = False) -> int:
    """The oldest format that can express one field of a model."""
    value = getattr(model, name)
    needed = format_of(value, as_given=as_given)
    for since in _fields(type(model)).get(name, ()):
        if since.values:
            used = any(
                each in since.values
                for each in (value if isinstance(value, list | tuple) else [value])
            )
        else:
            used = (as_given and name in model.model_fields_set) or not _at_default(model, name)
        needed = max(needed, since.format if used else 1)
    return needed


def stored_fields(model: BaseModel) -> dict[str, Any]:
    """A model as JSON values: every field of format 1, and later ones unless at their default."""
    fields = model.model_dump(mode="json")
    for name, marks in _fields(type(model)).items():
        if any(not since.values for since in marks) and _at_default(model, name):
            del fields[name]
        elif isinstance(nested := getattr(model, name), BaseModel):
            fields[name] = stored_fields(nested)
    return fields


def marks_of(field: FieldInfo) -> list[Since]:
    """A field's marks, wherever they stand in its annotation."""
    return [
        part for part in (*field.metadata, *_parts(field.annotation)) if isinstance(part, Since)
    ]


def _at_default(model: BaseModel, name: str) -> bool:
    default = type(model).model_fields[name].get_default(call_default_factory=True)
    return bool(getattr(model, name) == default)


def _models(value: Any) -> list[BaseModel]:
    if isinstance(value, dict):
        value = [*value.values()]
    items = value if isinstance(value, (list, tuple)) else [value]
    return [item for item in items if item is not None and isinstance(item, BaseModel)]


@cache
def _fields(kind: type[BaseModel]) -> dict[str, list[Since]]:
    """The fields that are marked, or hold models, with their marks. The rest need no look."""
    return {
        name: marks_of(field)
        for name, field in kind.model_fields.items()
        if marks_of(field)
        or any(
            isinstance(part, type) and issubclass(part, BaseModel)
            for part in _parts(field.annotation)
        )
    }


@cache
def _later_fields(kind: type[BaseModel], within: tuple[type, ...] = ()) -> frozenset[str]:
    """The fields that can need more than format 1. Every write looks at them, and most models have none."""

    def is_later(part: Any) -> bool:
        if isinstance(part, type) and issubclass(part, BaseModel):
            return part in within or bool(_later_fields(part, (*within, kind)))
        return isinstance(part, Since) and part.format > 1

    return frozenset(
        name
        for name, field in kind.model_fields.items()
        if any(map(is_later, (*field.metadata, *_parts(field.annotation))))
    )


def _parts(annotation: Any) -> Iterator[Any]:
    yield annotation
    for argument in get_args(annotation):
        yield from _parts(argument)
