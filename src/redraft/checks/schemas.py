"""JSON Schema validation that fetches nothing and ends within a time limit."""

from __future__ import annotations

import ast
import json
import re
import string
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import cache, partial
from importlib import import_module
from itertools import islice
from typing import Any
from urllib.parse import quote

from redraft.checks.fields import Fields
from redraft.checks.patterns import TooSlow, check_pattern_size, search
from redraft.core.errors import InvalidInput
from redraft.core.text import is_empty
from redraft.core.validation import clip

_MOST_APPLIED, _MOST_PROBLEMS = 20_000, 1000
_REFERENCES = ("$ref", "$dynamicRef")
_IN_PLACE = ("allOf", "anyOf", "oneOf", "not", "if", "then", "else")
_SIZES = {
    "minItems": "give at least {} items",
    "maxItems": "give at most {} items",
    "minLength": "write at least {} characters",
    "maxLength": "write at most {} characters",
}
_YES_NO = {"yes": "true", "true": "true", "no": "false", "false": "false"}

SCHEMA_SECONDS = 3.0
_deadline: ContextVar[float | None] = ContextVar("deadline", default=None)


def check_schema(schema: dict[str, Any]) -> dict[str, Any]:
    """Raises `ValueError` unless `schema` is valid, refers only to itself, and can be checked in time."""
    from jsonschema import SchemaError
    from referencing import Registry
    from referencing.exceptions import Unresolvable
    from referencing.jsonschema import DRAFT202012

    if _subschemas(schema) > _MOST_APPLIED:
        raise ValueError(f"it has more than {_MOST_APPLIED:,} subschemas, which is the limit")
    try:
        _validator(schema).check_schema(schema)
    except SchemaError as error:
        raise ValueError(f"not a valid JSON Schema: {clip(error.message, 200)}") from None
    resolver = Registry().resolver_with_root(DRAFT202012.create_resource(schema))
    targets = {}
    for name, child in _entries(schema):
        if name in _REFERENCES and isinstance(child, str):
            if not child.startswith("#"):
                raise ValueError(f"the remote reference {clip(child, 80)!r} is not allowed")
            try:
                targets[child] = resolver.lookup(child).contents
            except Unresolvable:
                raise ValueError(f"the reference {clip(child, 80)!r} points at nothing") from None
        elif name == "pattern" and isinstance(child, str):
            check_pattern_size(child)
        elif name == "patternProperties" and isinstance(child, dict):
            for pattern in child:
                check_pattern_size(pattern)
    _check_references(targets)
    return schema


def _subschemas(schema: Any) -> int:
    from referencing.jsonschema import DRAFT202012

    count, level = 0, [schema]
    with suppress(AttributeError, TypeError):  # it is no valid schema, and that is said next
        while level and count <= _MOST_APPLIED:
            level = [inner for each in level for inner in DRAFT202012.subresources_of(each)]
            count += len(level)
    return count


def _check_references(targets: dict[str, Any]) -> None:
    """Refuses references that lead in a circle or keep doubling, while the value stays the same."""

    @cache
    def applied_by(reference: str) -> int:
        return applied(targets[reference])

    def applied(node: Any) -> int:
        if isinstance(node, list):
            return sum(map(applied, node))
        if not isinstance(node, dict):
            return 0
        return (
            1
            + sum(applied(node[name]) for name in _IN_PLACE if name in node)
            + sum(applied_by(node[name]) for name in _REFERENCES if isinstance(node.get(name), str))
        )

    for reference in targets:
        with suppress(RecursionError):
            if applied_by(reference) <= _MOST_APPLIED:
                continue
        raise ValueError(
            f"the reference {clip(reference, 80)!r} applies more than {_MOST_APPLIED:,} schemas "
            "to one value, or leads back to itself"
        )


def schema_problems(value: Any, schema: dict[str, Any]) -> list[str]:
    """What is wrong with `value`, one line for each place."""
    return [problem for _, problem in problems_by_field(value, schema)]


def problems_by_field(value: Any, schema: dict[str, Any]) -> list[tuple[str | None, str]]:
    """Each thing that is wrong with `value`, with the top-level field that it is in, if any."""
    from referencing import Registry

    validator = _validator(schema)(schema, registry=Registry(), format_checker=_formats())
    try:
        with time_limit():
            errors = [*islice(validator.iter_errors(value), _MOST_PROBLEMS)]
    except TooSlow as slow:
        return [(None, clip(str(slow), 200))]
    except RecursionError:
        return [(None, "checking it against the schema goes too deep")]
    problems: list[tuple[str | None, str]] = []
    for error in errors:
        field = error.path[0] if error.path else None
        if field is None and error.validator == "required":
            field = ast.literal_eval(error.message.removesuffix(" is a required property"))
        if not isinstance(field, str):
            field = None
        where = f"{error.json_path}: " if error.path else ""
        problems.append((field, where + clip(_message(error), 200)))
    return problems


def _message(error: Any) -> str:
    """jsonschema says only that a value is too short or too long, which gives nothing to go by."""
    if error.validator not in _SIZES or is_empty(error.instance):
        return str(error.message)
    rule = _SIZES[error.validator].format(error.validator_value)
    return f"{rule}; that was {len(error.instance)}"


@cache
def _formats() -> Any:
    """The standard formats. An IRI is checked as a URI, since its own checker takes seconds to load."""
    from jsonschema import FormatChecker

    checker = FormatChecker()

    def fits_as(format: str, text: Any) -> bool:
        if not isinstance(text, str):
            return True
        return checker.conforms(quote(text, safe=string.printable), format)

    checker.checks("iri")(partial(fits_as, "uri"))
    checker.checks("iri-reference")(partial(fits_as, "uri-reference"))
    return checker


def check_answer(value: Any, schema: dict[str, Any]) -> None:
    """Raises `InvalidInput` unless the answer fits its question's schema."""
    if problems := schema_problems(value, schema):
        raise InvalidInput(f"The answer does not fit the question: {'; '.join(problems[:5])}.")
    for field in Fields(schema, value):
        if field.kind == "text" and field.is_missing:
            subject = f"The answer {field.name!r}" if field.path else "The answer"
            raise InvalidInput(f"{subject} is empty.")


def typed_in(text: str, schema: dict[str, Any]) -> Any:
    """What a person means by typing `text`: the text itself if that fits, else its JSON value."""
    if not schema_problems(text, schema):
        return text
    try:
        return json.loads(_YES_NO.get(text.strip().lower(), text))
    except (ValueError, RecursionError):
        return text


def _validator(schema: dict[str, Any]) -> Any:
    from jsonschema import Draft202012Validator, validators

    if not isinstance(schema.get("$schema"), str):
        return bounded(Draft202012Validator)
    return bounded(validators.validator_for(schema, Draft202012Validator))


def _entries(node: Any) -> Iterator[tuple[str, Any]]:
    """Every name in a JSON value, at any depth, with what it holds."""
    if isinstance(node, dict):
        yield from node.items()
        node = [*node.values()]
    if isinstance(node, list):
        for child in node:
            yield from _entries(child)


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
    """A validator class that checks the deadline before each subschema and each pattern."""
    from jsonschema import validators

    # Four keywords match patterns, some deep in helpers that no keyword of ours could replace.
    for name in ("_keywords", "_legacy_keywords", "_utils"):
        vars(import_module(f"jsonschema.{name}"))["re"] = _Patterns()
    keywords = {"uniqueItems": _unique_items, "minLength": _min_length}
    validator = validators.extend(dialect, keywords)  # type: ignore[no-untyped-call]
    evolve = validator.evolve

    def evolve_in_time(self: Any, **changes: Any) -> Any:
        _check_deadline()
        schema = changes.get("schema", self.schema)
        if isinstance(schema, dict) and "$schema" in schema:  # it would bring the plain class back
            changes["schema"] = {name: each for name, each in schema.items() if name != "$schema"}
        return evolve(self, **changes)

    validator.evolve = evolve_in_time
    return validator


def _check_deadline() -> None:
    deadline = _deadline.get()
    if deadline and time.thread_time() > deadline:
        raise TooSlow(f"checking it against the schema took more than {SCHEMA_SECONDS:g} s")


class _Patterns:
    """Stands in for `re`, which cannot be interrupted. Outside `time_limit` it changes nothing."""

    def __getattr__(self, name: str) -> Any:
        return getattr(re, name)

    def search(self, pattern: str, text: str, flags: int = 0) -> object:
        if _deadline.get() is None:
            return re.search(pattern, text, flags)
        _check_deadline()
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
