"""Keeps jsonschema within a time limit, whatever the schema and the value are."""

from __future__ import annotations

import re
import time
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from importlib import import_module
from typing import Any

from redraft.session.patterns import TooSlow, search
from redraft.session.text import is_empty

SCHEMA_SECONDS = 3.0
_deadline: ContextVar[float | None] = ContextVar("deadline", default=None)


@contextmanager
def time_limit() -> Iterator[None]:
    """Within this, a `bounded` validator raises `TooSlow` once its CPU time is used up."""
    token = _deadline.set(time.thread_time() + SCHEMA_SECONDS)
    try:
        yield
    finally:
        _deadline.reset(token)


@cache
def bounded(dialect: Any) -> Any:
    """A validator class that looks at the time before each subschema and each pattern."""
    from jsonschema import validators

    # Four keywords match patterns, some deep in helpers that no keyword of ours could replace.
    for name in ("_keywords", "_legacy_keywords", "_utils"):
        vars(import_module(f"jsonschema.{name}"))["re"] = _Patterns()
    keywords = {"uniqueItems": _unique_items, "minLength": _min_length}
    validator = validators.extend(dialect, keywords)  # type: ignore[no-untyped-call]
    evolve = validator.evolve

    def evolve_in_time(self: Any, **changes: Any) -> Any:
        _look_at_the_time()
        schema = changes.get("schema", self.schema)
        if isinstance(schema, dict) and "$schema" in schema:  # it would bring the plain class back
            changes["schema"] = {name: each for name, each in schema.items() if name != "$schema"}
        return evolve(self, **changes)

    validator.evolve = evolve_in_time
    return validator


def _look_at_the_time() -> None:
    if (deadline := _deadline.get()) and time.thread_time() > deadline:
        raise TooSlow(f"checking it against the schema took more than {SCHEMA_SECONDS:g} s")


class _Patterns:
    """Stands in for `re`, which cannot be interrupted. Outside `time_limit` it changes nothing."""

    def __getattr__(self, name: str) -> Any:
        return getattr(re, name)

    def search(self, pattern: str, text: str, flags: int = 0) -> object:
        if _deadline.get() is None:
            return re.search(pattern, text, flags)
        _look_at_the_time()
        return search(pattern, text)


def _unique_items(validator: Any, wanted: bool, value: Any, schema: Any) -> Iterator[Exception]:
    """jsonschema's own compares every pair of objects."""
    from jsonschema import ValidationError

    if wanted and isinstance(value, list) and len({*map(_hashable, value)}) < len(value):
        yield ValidationError(f"{value!r} has non-unique elements")


def _min_length(validator: Any, least: int, value: Any, schema: Any) -> Iterator[Exception]:
    """White space is no text, so it does not fill a field."""
    from jsonschema import ValidationError

    if not isinstance(value, str) or not least:
        return
    if is_empty(value):
        yield ValidationError(f"{value!r} should be non-empty")
    elif len(value) < least:
        yield ValidationError(f"{value!r} is too short")


def _hashable(value: Any) -> object:
    if isinstance(value, dict):
        return frozenset((name, _hashable(each)) for name, each in value.items())
    if isinstance(value, list):
        return tuple(map(_hashable, value))
    return (bool, value) if isinstance(value, bool) else value
