"""Makes flags of a pydantic model's fields: one for each field that has a description."""

from __future__ import annotations

from collections.abc import Iterator
from datetime import datetime
from types import NoneType
from typing import Any, Literal, get_args, get_origin

import click
from pydantic import BaseModel
from pydantic.fields import FieldInfo

from redraft.cli.options import LIST, Deadline, Duration, Json, collector
from redraft.core.policy import Backoff

_NO_FLAG = ("policy", "first_wave")
# Their models read them from text.
_AS_TEXT: dict[str, dict[str, Any]] = {
    "items": {"metavar": "N"},
    "examples": {"metavar": "N|learned"},
    "where": {"metavar": "COLUMN=VALUE", "multiple": True},
}
# The first of these that a field's type mentions decides how its flag is read.
_TYPES: dict[Any, Any] = {
    datetime: Deadline(),
    Backoff: Duration(),
    dict: Json(),
    int: int,
    float: float,
    str: str,
}


def flags_of(model: type[BaseModel], group: str) -> list[click.Option]:
    """The model's flags. What they are given goes into `collected(group)`."""
    return [
        click.Option(
            **_arguments(name, field, group), callback=collector(group), expose_value=False
        )
        for name, field in model.model_fields.items()
        if field.description and name not in _NO_FLAG
    ]


def _arguments(name: str, field: FieldInfo, group: str) -> dict[str, Any]:
    flag, help = name.replace("_", "-"), str(field.description)
    kind = field.annotation
    if get_args(kind)[1:] == (NoneType,):
        kind = get_args(kind)[0]
    parts = list(_parts(kind))
    if bool in parts:
        # The job may have either value, whereas a batch's option starts at its default.
        has_both = field.default or group != "terms"
        names = f"--{flag}/--no-{flag}" if has_both else f"--{flag}"
        return {"param_decls": [names], "is_flag": True, "default": None, "help": help}
    if isinstance(field.default, str | int | float):
        help += f"  [default: {field.default}]"
    arguments: dict[str, Any] = {"param_decls": [f"--{flag}"], "help": help}
    if name in _AS_TEXT:
        return arguments | _AS_TEXT[name]
    if parts[0] in (list, tuple):
        return arguments | {"multiple": True, "metavar": LIST}
    if parts[0] is Literal:
        return arguments | {"type": click.Choice(get_args(kind))}
    return arguments | {"type": next(_TYPES[each] for each in _TYPES if each in parts)}


def _parts(annotation: Any) -> Iterator[Any]:
    """The type without its arguments, and then each of those."""
    yield get_origin(annotation) or annotation
    for argument in get_args(annotation):
        yield from _parts(argument)
