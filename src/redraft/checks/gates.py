"""The gate behind each ready-made check: its name, its rule in words, and its test."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any, Literal

from redraft.checks.languages import language_named, other_language
from redraft.checks.patterns import TooSlow, search
from redraft.checks.placeholders import differences, parts_of, to_keep
from redraft.checks.prose import (
    count_characters,
    count_words,
    list_items,
    list_marks_removed,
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
    if checks.item_range:
        yield _items(*checks.item_range)
    if checks.choices:
        yield _choices(checks.choices, is_list=checks.items is not None)
    if checks.language is not None:
        yield _language(checks.language)
    if checks.keeps is not None:
        yield _keeps(checks.keeps)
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

    read = partial(visible_text, with_labels=True)

    def test(value: Any) -> str | None:
        return rule if _has(term, value, read, whole=True) else None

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


def _items(least: int, most: int) -> Gate:
    count = f"exactly {most}" if least == most else f"{least} to {most}"
    noun = "item" if most == 1 else "items"
    rule = f"Give a list of {count} {noun}"

    def test(value: Any) -> str | None:
        items = value if isinstance(value, list) else list_items(prose(value))
        filled = sum(not is_empty(prose(item)) for item in items)
        for found in (filled, len(items)):
            if not least <= found <= most:
                return f"{rule}; that was {found}."
        return None if filled == len(items) else f"{rule}, and leave none blank."

    return Gate("items", f"{rule}.", test)


def _choices(choices: list[str], *, is_list: bool) -> Gate:
    listed = ", ".join(f'"{each}"' for each in choices)
    rule = f"{'Each item must be' if is_list else 'Answer with'} exactly one of these: {listed}."

    def test(value: Any) -> str | None:
        if is_list and isinstance(value, str):
            value = [list_marks_removed(each) for each in list_items(value)]
        given = value if isinstance(value, list) else [value]
        return None if all(as_text(each) in choices for each in given) else rule

    return Gate("choices", rule, test, secret=rule)


@lru_cache(256)
def _language(given: str) -> Gate:
    wanted = language_named(given)
    rule = f"Write in {wanted.name}"

    def test(value: Any) -> str | None:
        other = other_language(parts_of(prose(value)).prose, wanted)
        return f"{rule}; that was {other}." if other else None

    return Gate("language", f"{rule}.", test, slow=True)


def _keeps(source: str) -> Gate:
    rule = "Use no placeholders, tags, links or numbers in digits."
    if kept := to_keep(source):
        rule = (
            "Keep each placeholder, tag, link and number of the source, and add none: "
            f"{', '.join(kept[:50])}"
        )

    def test(value: Any) -> str | None:
        missing, added = differences(source, prose(value, str))
        lines = []
        if missing:
            lines.append(f"Put in what the source has: {', '.join(missing[:10])}")
        if added:
            lines.append(f"Leave out what the source does not have: {', '.join(added[:10])}")
        return "\n".join(lines) or None

    return Gate("keeps", rule, test, slow=True)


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
