"""JSON Schema validation that fetches nothing and cannot be stalled by a `pattern`."""

from __future__ import annotations

import json
from collections.abc import Iterator
from functools import cache
from typing import Any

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
    from jsonschema import FormatChecker
    from referencing import Registry

    validator = _validator(schema)(schema, registry=Registry(), format_checker=FormatChecker())
    return [
        (f"{error.json_path}: " if error.path else "") + clip(error.message, 200)
        for error in validator.iter_errors(value)
    ]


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
