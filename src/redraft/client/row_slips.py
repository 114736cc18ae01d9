"""Finds slips in the rows for a built-in job that would otherwise be paid for in silence."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Any

from redraft.errors import InvalidInput
from redraft.session.checks import EXTRA_CHECK_NAMES, EXTRA_CHECKS, check_named
from redraft.session.columns import column_name, loose_name
from redraft.tables.template import Template

# Real words that are one letter away from the name of a check.
_NO_SLIP = {"excluded", "rubrik", "rubrica", "regen"}


class RowSlips:
    """Looks at each row of one submit. `notes` are for what is odd but need not stop it."""

    def __init__(self, templated: Collection[str]) -> None:
        self.notes: list[str] = []
        self._templated = {*map(loose_name, templated)}
        self._seen: set[str] = set()

    def check(self, row: Mapping[str, Any], origin: str) -> None:
        """Raises `InvalidInput` for a misspelt check, or a prompt with a column's placeholder."""
        for column in row.keys() - self._seen:
            self._seen.add(column)
            self._check_name(str(column), row[column])
        prompt = row.get("prompt")
        if isinstance(prompt, str) and "{" in prompt and "prompt" not in self._templated:
            others = {column_name(str(column)) for column in row} - {"id", "prompt"}
            for column in sorted(Template(prompt).columns & others):
                raise InvalidInput(
                    f"{origin}: the prompt has {{{column}}}, but a prompt in a row is not filled in. "
                    "Give the template with --prompt, or send it as it is with --prompt '{prompt}'."
                )

    def _check_name(self, column: str, cell: Any) -> None:
        name, check = loose_name(column), check_named(column)
        if check is None:
            return
        is_limit = check.endswith("_chars")
        if name == loose_name(check):
            if is_limit and isinstance(cell, str):
                self.notes.append(
                    f"The column '{column}' is read as data. For a limit in each row, add a column "
                    f"""'{EXTRA_CHECKS}' with cells such as {{"{check}": 70}}."""
                )
        elif name not in self._templated | _NO_SLIP and (
            check not in EXTRA_CHECK_NAMES or (is_limit and type(cell) is int)
        ):
            raise InvalidInput(
                f"The column '{column}' looks like the check '{check}', misspelt, and would be "
                f"ignored. Name it '{check}' or, if it is only data, something less alike."
            )
