"""A table whose rows get a prompt and defaults, as `read_rows` gives it."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace

from redraft.errors import InvalidInput
from redraft.session.columns import column_name, loose_name, source_column
from redraft.tables.defaults import Defaults
from redraft.tables.headers import missing_columns
from redraft.tables.rows import Row, Table


class TemplatedTable(Table):
    """What a file and a frame share. `called` is its name in a message."""

    def __init__(self, called: str, defaults: Defaults, require: Iterable[str]) -> None:
        self.columns = {}
        self._name, self._defaults = called, defaults
        self._required = {*map(column_name, require)} | defaults.required
        self.templated = frozenset(map(source_column, defaults.used))
        self._used = {*map(loose_name, self._required | defaults.used | self.templated)}

    def _filled(self, row: Row) -> Row:
        if row.error:
            return row
        if fault := row.fault_in(self._uses):
            return replace(row, error=fault)
        filled = self._defaults.applied(row)
        if row.unformatted is None:
            return filled
        return replace(
            filled,
            values={k: v for k, v in (row.values or {}).items() if filled.input[k] == row.input[k]},
            unformatted=self._filled(row.unformatted),
        )

    def _uses(self, field: str) -> bool:
        return loose_name(field) in self._used

    def _check_columns(self) -> None:
        missing = missing_columns(self.columns, self._required)
        if missing and self.columns:
            hint = " Or build the prompt from columns: --prompt 'Describe {name}'." * (
                "prompt" in missing
            )
            raise InvalidInput(
                f"{self._name} has no column named {', '.join(map(repr, missing))}. "
                f"Its columns are: {', '.join(self.columns.values())[:300]}.{hint}"
            )
