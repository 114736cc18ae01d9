"""A table whose rows get a prompt and defaults, as `read_rows` gives it."""

from __future__ import annotations

from collections.abc import Iterable

from redraft.errors import InvalidInput
from redraft.session.columns import column_name, loose_name
from redraft.tables.defaults import Defaults
from redraft.tables.rows import Row, Table
from redraft.tables.template import source_column


class TemplatedTable(Table):
    """What a file and a frame share. `called` is its name in a message."""

    def __init__(self, called: str, defaults: Defaults, require: Iterable[str]) -> None:
        self.columns = {}
        self._name, self._defaults = called, defaults
        self._required = {*map(column_name, require)} | defaults.required
        self.templated = frozenset(map(source_column, defaults.used))

    def _filled(self, row: Row) -> Row:
        return row if row.error else self._defaults.applied(row)

    def _check_columns(self) -> None:
        present = {*map(loose_name, self.columns)}
        missing = sorted(
            column
            for column in self._required
            if not present & {loose_name(column), loose_name(source_column(column))}
        )
        if missing and self.columns:
            hint = " Or build the prompt from columns: --prompt 'Describe {name}'." * (
                "prompt" in missing
            )
            raise InvalidInput(
                f"{self._name} has no column named {', '.join(map(repr, missing))}. "
                f"Its columns are: {', '.join(self.columns.values())[:300]}.{hint}"
            )
