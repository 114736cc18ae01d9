"""Text with `{column}` placeholders. Cell text is put in as it is, and never evaluated."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping
from difflib import get_close_matches
from typing import Any

from pydantic_core import to_jsonable_python

from redraft.errors import InvalidInput
from redraft.session.columns import column_name
from redraft.session.text import as_object, as_text, is_empty

_PART = re.compile(r"\{\{|\}\}|\{([^{}]++)\}")
# Other braces are filled only if they hold a column's name, so a JSON example needs no escaping.
_PLAIN_NAME = re.compile(r"""(?=[^\w]*+\w)[^"':\n]++""")
_ESCAPED = re.compile(r"\{\{(\S(?:[^{}]*\S)?)\}\}")
_NAME = r"(\w[\w .-]{0,80}?)"
_OTHER_SYNTAX = re.compile(
    rf"\{{\{{\s*(?:(?:row|item)\.)?{_NAME}\s*+(?:\|[^{{}}]*)?\}}\}}"  # Jinja
    rf"|(?<!\{{)\{{{_NAME}(?:![rs])?:(?:.?[<>^])?[\d,._+]*[a-z%]?\}}"  # a format specification
    rf"""|\{{\w+\[["']{_NAME}["']\]\}}|\{{(\w+)\[["'][^{{}}]*\}}|\{{["']{_NAME}["']\}}"""
    rf"|%\({_NAME}\)[sdf]|｛{_NAME}｝"
    r"|(?<!\{)\{(\w++)(?![^{}]*\})"  # a brace that is not closed
)
# These are common in plain text, so they count only where a template has no placeholder at all.
_LOOSE_SYNTAX = re.compile(rf"\[\[?{_NAME}\]|<{_NAME}>|\$(\w+)|(?<![\w{{])(\w+)\}}")


class Template:
    """Text with placeholders. `columns` are those that it names, such as `name` or `spec.colour`."""

    def __init__(self, text: str) -> None:
        self.text = text
        named = [part[1] for part in _PART.finditer(text) if part[1]]
        self.columns = {column_name(each) for each in named if _PLAIN_NAME.fullmatch(each)}
        self.possible_columns = {*map(column_name, named)}
        """Those and the others, such as `Size (EU): men`, which count where a row has them."""
        self._escapes = "{{" in text

    def blanks_in(self, row: Mapping[str, Any]) -> dict[str, bool]:
        """For each column that it names, whether that is empty in this row."""
        cells = _by_name(row)
        named = self.columns | (self.possible_columns & cells.keys())
        return {name: is_empty(_shown(_cell(cells, name))) for name in named}

    def is_blank(self, row: Mapping[str, Any]) -> bool:
        """Whether every column that it names is empty in this row."""
        blanks = self.blanks_in(row)
        return bool(blanks) and all(blanks.values())

    def fill(self, row: Mapping[str, Any]) -> str:
        """The text for one row. Raises `KeyError` with the name of a column that the row lacks."""
        cells = _by_name(row)

        def part(match: re.Match[str]) -> str:
            if not match[1]:
                return match[0][0] if self._escapes else match[0]
            name = column_name(match[1])
            if name in self.columns or name in cells:
                return _shown(_cell(cells, name))
            return match[0]

        return _PART.sub(part, self.text)

    def fill_known(self, row: Mapping[str, Any]) -> str:
        """The text with the columns that the row has filled in, and all other braces as they are."""
        cells = _by_name(row)

        def part(match: re.Match[str]) -> str:
            escaped, named = match.groups()
            if escaped and column_name(escaped) in cells:
                return f"{{{escaped}}}"
            try:
                return _shown(_cell(cells, column_name(named))) if named else match[0]
            except KeyError:
                return match[0]

        return re.sub(f"{_ESCAPED.pattern}|{_PART.pattern}", part, self.text)

    def terms(self, row: Mapping[str, Any]) -> list[str]:
        """The template as one term, or as several if all of it stands for a cell with a list."""
        whole, cells = _PART.fullmatch(self.text.strip()), _by_name(row)
        if whole and whole[1] and (self.columns or column_name(whole[1]) in cells):
            cell = as_object(_cell(cells, column_name(whole[1])))
            if isinstance(cell, list):
                return [term for each in cell if (term := _shown(each).strip())]
        term = self.fill(row).strip()
        return [term] if term or not self.possible_columns else []

    def check_syntax(
        self, columns: Iterable[str], what: str, *, varies: bool = False, may_escape: bool = False
    ) -> None:
        """Refuse what looks like a placeholder for one of `columns`, but would not be filled.

        `varies` says that the text is meant to differ from row to row, as a prompt is. With
        `may_escape`, its writer is known to use single braces, so `{{name}}` is no slip.
        """
        known = {*map(column_name, columns)}
        patterns = [_OTHER_SYNTAX]
        if varies and not (self.columns or self.possible_columns & known):
            patterns.append(_LOOSE_SYNTAX)
        for match in (each for pattern in patterns for each in pattern.finditer(self.text)):
            name, escaped = next(filter(None, match.groups())), _ESCAPED.fullmatch(match[0])
            is_literal = may_escape and escaped and escaped[1] == name
            if is_literal or column_name(match[0][1:-1]) in known & self.possible_columns:
                continue
            if known & {column_name(name), column_name(name.partition(".")[0])}:
                raise InvalidInput(
                    f"{what} has {match[0]}, which looks like a column but would not be filled. "
                    f"Write {{{name}}}, or rename the column if it is meant as plain text."
                )
        punctuated = [each for each in known if not _PLAIN_NAME.fullmatch(each)]
        for name in self.possible_columns - self.columns - known:
            for meant in get_close_matches(name, punctuated, n=1, cutoff=0.8):
                raise InvalidInput(
                    f"{what} has {{{name}}}, which looks like a column but would not be filled. "
                    f"The column's name is {meant!r}."
                )


def _by_name(fields: Mapping[str, Any]) -> dict[str, Any]:
    return {column_name(name): value for name, value in fields.items()}


def _cell(cells: Mapping[str, Any], name: str) -> Any:
    """A column with a dot in its own name wins over a field inside another column."""
    if name in cells:
        return cells[name]
    value: Any = cells
    for step in re.split(r"[.\[]", name.replace("]", "")):
        value = as_object(value)  # a spreadsheet holds an object as text
        if isinstance(value, list) and step.isdecimal() and int(step) < len(value):
            value = value[int(step)]
        elif isinstance(value, dict) and step in (inner := _by_name(value)):
            value = inner[step]
        else:
            raise KeyError(name)
    return value


def _shown(value: Any) -> str:
    if isinstance(value, bytes):
        return value.decode(errors="surrogateescape")  # what is no text fails its row
    if not isinstance(value, str):  # a frame has decimals, dates and times
        value = to_jsonable_python(value, bytes_mode="base64", fallback=str)
    if isinstance(value, list) and all(isinstance(item, str) for item in value):
        return ", ".join(value)
    return as_text(value)
