"""The gate behind each ready-made check: its name, its rule in words, and its test."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any, Literal

from redraft.checks.patterns import TooSlow, search
from redraft.checks.prose import (
    count_characters,
    count_words,
    list_items,
    numbers_missing,
    occurs,
    visible_text,
)
from redraft.checks.spec import CheckSpec
from redraft.core.text import as_text, is_empty

_MARKUP = re.compile(r"[<>=/]|&#?\w+;|\w\.[a-z]{2}|^href$")
_LENGTHS = (
    ("min_words", "least", "words", count_words),
    ("max_words", "most", "words", count_words),
    ("min_chars", "least", "characters", count_characters),
    ("max_chars", "most", "characters", count_characters),
)


@dataclass(frozen=True, slots=True)
class Gate:
    """One check. `test` takes a JSON value, and gives the feedback, or None if the value is fine."""

    name: str
    rule: str
    test: Callable[[Any], str | None]
    reads: Literal["whole", "length", "anywhere"] = "whole"
    """A limit on `length` holds for each item of a field's list. What is banned `anywhere` can be
    blamed on the fields that have it."""
    slow: bool = False
    secret: str = ""
    """The words of its feedback that would give an answer key away."""


def gates_of(checks: CheckSpec) -> Iterator[Gate]:
    """The gates for the checks on one value, apart from its schema, its fields and its judge."""
    yield from map(_contains, checks.contains)
    yield from map(_excludes, checks.excludes)
    for name, bound, noun, count in _LENGTHS:
        if (limit := getattr(checks, name)) is not None:
            yield _length(name, bound, limit, noun, count)
    if checks.items is not None:
        yield _items(checks.items)
    if checks.numbers_from is not None:
        yield _numbers_from(checks.numbers_from)
    if checks.regex is not None:
        yield _matches(checks.regex)


def prose(value: Any, read: Callable[[str], str] = visible_text) -> str:
    """The text in a value as a reader sees it, without markup or the names of its fields."""
    if isinstance(value, dict):
        value = [*value.values()]
    if isinstance(value, list):
        return "\n".join(prose(each, read) for each in value)
    return read(as_text(value))


@lru_cache(1024)
def _contains(term: str) -> Gate:
    rule = f'Use the word "{term}".'

    def test(value: Any) -> str | None:
        return None if _has(term, value, visible_text, whole=False) else rule

    return Gate(f"contains:{term}", rule, test, secret=rule)


@lru_cache(1024)
def _excludes(term: str) -> Gate:
    rule = f'Do not use "{term}".'

    def test(value: Any) -> str | None:
        return (
            rule if _has(term, value, partial(visible_text, with_labels=True), whole=True) else None
        )

    return Gate(f"excludes:{term}", rule, test, "anywhere", secret=rule)


def _has(term: str, value: Any, read: Callable[[str], str], *, whole: bool) -> bool:
    """A term that is markup itself, such as `<h2>` or a link, is looked for in the markup too."""
    if occurs(term, prose(value, read), whole=whole):
        return True
    return bool(_MARKUP.search(term)) and occurs(term, prose(value, str), whole=whole)


@lru_cache(1024)
def _length(name: str, bound: str, limit: int, noun: str, count: Callable[[str], int]) -> Gate:
    rule = f"Write at {bound} {limit} {noun}"

    def test(value: Any) -> str | None:
        text = prose(value)
        found = 0 if is_empty(text) else count(text)
        broken = found < limit if bound == "least" else found > limit
        return f"{rule}; that was {found}." if broken else None

    return Gate(name, f"{rule}.", test, "length")


def _items(wanted: int) -> Gate:
    rule = f"Give a list of exactly {wanted} item{'s' * (wanted != 1)}"

    def test(value: Any) -> str | None:
        items = value if isinstance(value, list) else list_items(prose(value))
        found = sum(not is_empty(prose(item)) for item in items)
        return (
            None
            if found == len(items) == wanted
            else f"{rule}; that was {found if found != wanted else len(items)}."
        )

    return Gate("items", f"{rule}.", test)


def _numbers_from(source: str) -> Gate:
    source = visible_text(source)
    given = numbers_missing(source, "")
    rule = f"Use no numbers other than {', '.join(given[:50])}." if given else "Use no numbers."

    def test(value: Any) -> str | None:
        invented = numbers_missing(prose(value), source)
        return f"Leave out {', '.join(invented[:10])}. {rule}" if invented else None

    return Gate("numbers_from", rule, test, "anywhere", secret=rule)


def _matches(pattern: str) -> Gate:
    rule = f"The text must match the regular expression {pattern}"

    def test(value: Any) -> str | None:
        try:
            found = search(pattern, prose(value, str))
        except TooSlow:
            return f"Matching the regular expression {pattern} took too long on this text."
        return None if found else rule

    return Gate("regex", rule, test, slow=True, secret=f"regular expression {pattern}")
