"""JSON Schema validation that fetches nothing and cannot be stalled by a `pattern`."""

from __future__ import annotations

import json
import string
from collections.abc import Iterator
from functools import cache
from typing import Any
from urllib.parse import quote

from redraft.errors import InvalidInput
from redraft.session.limits import clip

PATTERN_SECONDS = 1.0
_YES_NO = {"yes": "true", "true": "true", "no": "false", "false": "false"}


def check_schema(schema: dict[str, Any]) -> dict[str, Any]:
    """Raises `ValueError` unless `schema` is valid and refers only to itself."""
    from jsonschema import SchemaError
    from referencing import Registry
    from referencing.exceptions import Unresolvable
    from referencing.jsonschema import DRAFT202012

    try:
        _validator(schema).check_schema(schema)
    except SchemaError as error:
        raise ValueError(f"not a valid JSON Schema: {clip(error.message, 200)}") from None
    resolver = Registry().resolver_with_root(DRAFT202012.create_resource(schema))
    for reference in _references(schema):
        if not reference.startswith("#"):
            raise ValueError(f"the remote reference {clip(reference, 80)!r} is not allowed")
        try:
            resolver.lookup(reference)
        except Unresolvable:
            raise ValueError(f"the reference {clip(reference, 80)!r} points at nothing") from None
    return schema


def schema_problems(value: Any, schema: dict[str, Any]) -> list[str]:
    """What is wrong with `value`, one line for each place."""
    return [problem for _, problem in problems_by_field(value, schema)]


def problems_by_field(value: Any, schema: dict[str, Any]) -> list[tuple[str | None, str]]:
    """Each thing that is wrong with `value`, with the top-level field that it is in, if any."""
    from referencing import Registry

    validator = _validator(schema)(schema, registry=Registry(), format_checker=_formats())
    problems: list[tuple[str | None, str]] = []
    for error in validator.iter_errors(value):
        field = error.path[0] if error.path else None
        if field is None and error.validator == "required":
            field = next(
                (name for name in error.validator_value if repr(name) in error.message), None
            )
        where = f"{error.json_path}: " if error.path else ""
        problems.append(
            (field if isinstance(field, str) else None, where + clip(error.message, 200))
        )
    return problems


@cache
def _formats() -> Any:
    """The standard formats. An IRI is checked as a URI, since its own checker takes seconds to load."""
    from jsonschema import FormatChecker

    checker = FormatChecker()
    for name in ("iri", "iri-reference"):
        as_uri = name.replace("iri", "uri")
        checker.checks(name)(
            lambda text, as_uri=as_uri: (
                not isinstance(text, str)
                or checker.conforms(quote(text, safe=string.printable), as_uri)
            )
        )
    return checker


def check_answer(value: Any, schema: dict[str, Any]) -> None:
    """Raises `InvalidInput` unless the answer fits its question's schema."""
    if problems := schema_problems(value, schema):
        raise InvalidInput(f"The answer does not fit the question: {'; '.join(problems[:5])}.")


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

    return _with_bounded_patterns(validators.validator_for(schema, Draft202012Validator))


@cache
def _with_bounded_patterns(dialect: Any) -> Any:
    import regex
    from jsonschema import ValidationError, validators

    def pattern(validator: Any, pattern: str, value: Any, schema: Any) -> Iterator[Exception]:
        try:
            if isinstance(value, str) and not regex.search(
                pattern, value, timeout=PATTERN_SECONDS, concurrent=True
            ):
                yield ValidationError(f"{value!r} does not match {pattern!r}")
        except TimeoutError:
            yield ValidationError(f"matching {pattern!r} took too long")

    return validators.extend(dialect, {"pattern": pattern})  # type: ignore[no-untyped-call]


def _references(node: Any) -> Iterator[str]:
    if isinstance(node, dict):
        for name, child in node.items():
            if name in ("$ref", "$dynamicRef") and isinstance(child, str):
                yield child
            else:
                yield from _references(child)
    elif isinstance(node, list):
        for child in node:
            yield from _references(child)
