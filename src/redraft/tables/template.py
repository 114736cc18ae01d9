"""Text with `{column}` placeholders. Cell text is put in as it is, and never evaluated."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping
from typing import Any

from redraft.errors import InvalidInput
from redraft.session.columns import column_name
from redraft.session.text import as_object, as_text

# Braces around anything but a plain name are left alone, so a JSON example needs no escaping.
_PART = re.compile(r"""\{\{|\}\}|\{((?=[^{}\w]*+\w)[^{}"':\n]++)\}""")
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
        self.columns = {column_name(part[1]) for part in _PART.finditer(text) if part[1]}
        self._escapes = "{{" in text

    def is_blank(self, row: Mapping[str, Any]) -> bool:
        """Whether every column that it names is empty in this row."""
        cells = _by_name(row)
        return bool(self.columns) and not any(
            _shown(_cell(cells, name)).strip() for name in self.columns
        )

    def fill(self, row: Mapping[str, Any]) -> str:
        """The text for one row. Raises `KeyError` with the name of a column that the row lacks."""
        cells = _by_name(row)

        def part(match: re.Match[str]) -> str:
            if not match[1]:
                return match[0][0] if self._escapes else match[0]
            return _shown(_cell(cells, column_name(match[1])))

        return _PART.sub(part, self.text)

    def fill_known(self, row: Mapping[str, Any]) -> str:
        """The text with the columns that the row has filled in, and all other braces as they are."""
        cells = _by_name(row)

        def part(match: re.Match[str]) -> str:
            try:
                return _shown(_cell(cells, column_name(match[1]))) if match[1] else match[0]
            except KeyError:
                return match[0]

        return _PART.sub(part, self.text)

    def terms(self, row: Mapping[str, Any]) -> list[str]:
        """The template as one term, or as several if all of it stands for a cell with a list."""
        if (whole := _PART.fullmatch(self.text.strip())) and whole[1]:
            cell = as_object(_cell(_by_name(row), column_name(whole[1])))
            if isinstance(cell, list):
                return [term for each in cell if (term := as_text(each).strip())]
        term = self.fill(row).strip()
        return [term] if term or not self.columns else []

    def check_syntax(self, columns: Iterable[str], what: str, *, varies: bool = False) -> None:
        """Refuse what looks like a placeholder for one of `columns`, but would not be filled.

        `varies` says that the text is meant to differ from row to row, as a prompt is.
        """
        known = {*map(column_name, columns)}
        patterns = [_OTHER_SYNTAX, *([_LOOSE_SYNTAX] if varies and not self.columns else [])]
        for match in (each for pattern in patterns for each in pattern.finditer(self.text)):
            name = next(filter(None, match.groups()))
            if known & {column_name(name), column_name(name.partition(".")[0])}:
                raise InvalidInput(
                    f"{what} has {match[0]}, which looks like a column but would not be filled. "
                    f"Write {{{name}}}, or rename the column if it is meant as plain text."
                )


def source_column(placeholder: str) -> str:
    """The column that a placeholder such as `spec.colour` or `tags[0]` reaches into."""
    return re.split(r"[.\[]", placeholder)[0]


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
    if isinstance(value, list) and all(isinstance(item, str) for item in value):
        return ", ".join(value)
    return as_text(value)
