"""`read_rows`: the rows of a file, however it was saved."""

from __future__ import annotations

import hashlib
import os
import shutil
import sys
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, nullcontext
from pathlib import Path
from typing import Any

from redraft.errors import InvalidInput
from redraft.session.columns import column_name, loose_name
from redraft.tables.decoding import open_text
from redraft.tables.defaults import Defaults
from redraft.tables.delimited import delimited_grid
from redraft.tables.headers import table_rows
from redraft.tables.json_rows import json_rows
from redraft.tables.rows import Row, Table
from redraft.tables.template import source_column
from redraft.tables.workbook import sheet_grid

_WORKBOOK = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")
_USUAL_COLUMNS = {"id", "prompt", "contains"}


def read_rows(
    path: str | os.PathLike[str],
    *,
    prompt: str | None = None,
    defaults: Mapping[str, Any] | None = None,
    require: Iterable[str] = (),
    sheet: str | None = None,
    delimiter: str | None = None,
    encoding: str | None = None,
    usual_sheet: str | None = None,
) -> Table:
    """Stream a JSON Lines, JSON, CSV, TSV or xlsx file ("-" is standard input) to `submit_batch`.

    `prompt` is a template such as "Describe {name}". `defaults` are fields for every row that
    leaves them empty; their terms, `numbers_from` and rubric can name columns too.
    A table must have the columns in `require`. Without `sheet`, a workbook's `usual_sheet` is read.
    """
    if delimiter is not None and len(delimiter := delimiter.replace("\\t", "\t")) != 1:
        raise InvalidInput(f"The delimiter must be one character, not {delimiter!r}.")
    return _File(
        os.fspath(path), prompt, defaults or {}, require, (sheet, usual_sheet), delimiter, encoding
    )


class _File(Table):
    def __init__(
        self,
        name: str,
        prompt: str | None,
        defaults: Mapping[str, Any],
        require: Iterable[str],
        sheets: tuple[str | None, str | None],
        delimiter: str | None,
        encoding: str | None,
    ) -> None:
        self.path = os.path.realpath(name) if name != "-" and os.path.isfile(name) else None
        self.columns = {}
        self._given, self._name = name, "Standard input" if name == "-" else name
        self.name = self.path or self._spool()
        self._sheets, self._delimiter, self._encoding = sheets, delimiter, encoding
        self._defaults = Defaults(prompt, defaults, os.path.dirname(self.path or ""))
        self._required = {*map(column_name, require)} | self._defaults.required
        self.templated = frozenset(map(source_column, self._defaults.used))

    def __iter__(self) -> Iterator[Row]:
        try:
            with ExitStack() as files:
                row = None
                for row in self._rows(files):
                    yield row if row.error else self._defaults.applied(row)
            if row is None:  # a failed export must not empty the batch that it was meant for
                raise InvalidInput(f"{self._name} has no rows.")
        except OSError as error:
            raise InvalidInput(f"Cannot read {self._name}: {error.strerror}.") from None
        except UnicodeError as error:
            raise InvalidInput(
                f"{self._name} is damaged or in another encoding: {error}."
            ) from None

    def _rows(self, files: ExitStack) -> Iterator[Row]:
        path = Path(self.path or self._copy.name)
        wanted = self._required | {*map(source_column, self._required)} | _USUAL_COLUMNS
        suffix = Path(self._given).suffix.lower()
        with path.open("rb") as raw:
            is_workbook = raw.read(4) in _WORKBOOK
        if is_workbook:
            grid = sheet_grid(path, self._name, *self._sheets)
        else:
            file = files.enter_context(open_text(path, self._encoding, self._name))
            looks_like_json = file.read(4096).lstrip("\ufeff \t\r\n")[:1] in ("{", "[")
            file.seek(0)
            if suffix in (".json", ".jsonl", ".ndjson") or (
                looks_like_json and suffix not in (".csv", ".tsv")
            ):
                yield from self._noting_fields(json_rows(file, self._name, lines=suffix != ".json"))
                return
            grid = delimited_grid(file, self._name, self._delimiter, wanted)
        self.all_text = True
        rows = table_rows(grid, self._name, wanted, self.columns)
        first = next(rows, None)
        self._check_columns()
        if first:
            yield first
            yield from rows

    def _spool(self) -> str:
        """A pipe can be read only once, and finding the encoding takes a pass of its own."""
        self._copy = tempfile.NamedTemporaryFile()  # noqa: SIM115  # it lives as long as we do
        try:
            with (
                nullcontext(sys.stdin.buffer)
                if self._given == "-"
                else open(self._given, "rb") as pipe
            ):
                shutil.copyfileobj(pipe, self._copy)
            self._copy.seek(0)
        except OSError as error:
            raise InvalidInput(f"Cannot read {self._name}: {error.strerror}.") from None
        return f"stdin-{hashlib.file_digest(self._copy, 'sha256').hexdigest()[:12]}"

    def _noting_fields(self, rows: Iterable[Row]) -> Iterator[Row]:
        for row in rows:
            if isinstance(row.input, dict) and len(self.columns) < 1000:
                self.columns |= {field: field for field in row.input if field not in self.columns}
            yield row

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
