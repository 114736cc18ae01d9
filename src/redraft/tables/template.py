"""A prompt with `{column}` placeholders. Cell text is put in as it is, and never evaluated."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

from redraft.session.text import as_text
from redraft.tables.columns import column_name

# Braces around anything but a plain name are left alone, so a JSON example needs no escaping.
_PART = re.compile(r"""\{\{|\}\}|\{([^{}"':\n]*\w[^{}"':\n]*)\}""")


class Template:
    """Text with placeholders. `columns` are those that it names."""

    def __init__(self, text: str) -> None:
        self._text = text
        self.columns = {column_name(part[1]) for part in _PART.finditer(text) if part[1]}
        self._escapes = "{{" in text

    def is_blank(self, row: Mapping[str, Any]) -> bool:
        """Whether every column that it names is empty in this row."""
        values = (value for column, value in row.items() if column_name(column) in self.columns)
        return bool(self.columns) and all(
            value is None or not str(value).strip() for value in values
        )

    def fill(self, row: Mapping[str, Any]) -> str:
        """The text for one row. Raises `KeyError` with the name of a column that the row lacks."""
        values = {column_name(column): value for column, value in row.items()}

        def part(match: re.Match[str]) -> str:
            if not match[1]:
                return match[0][0] if self._escapes else match[0]
            value = values[column_name(match[1])]
            if isinstance(value, list) and all(isinstance(item, str) for item in value):
                return ", ".join(value)
            return as_text(value)

        return _PART.sub(part, self._text)
