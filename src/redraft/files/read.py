"""`read_rows`: the rows of a file, however it was saved."""

from __future__ import annotations

import hashlib
import os
import shutil
import sys
import tempfile
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any, NamedTuple

from redraft.core.errors import InvalidInput
from redraft.core.text import source_column
from redraft.files.decoding import open_text
from redraft.files.delimited import delimited_grid
from redraft.files.frames import FrameTable, parquet_rows
from redraft.files.grid import GridRow, missing_columns
from redraft.files.grid_rows import GridRows
from redraft.files.json_rows import json_rows
from redraft.files.rows import JSON_LINES, Row, Table
from redraft.files.templates import Defaults, TemplatedTable
from redraft.files.workbook import sheet_grid

_WORKBOOK = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")
_PARQUET = b"PAR1\x15"
_USUAL_COLUMNS = {"id", "prompt", "contains"}


class SentFile(NamedTuple):
    """A file that came in a request. Its name is no path, and is only for messages and its format."""

    name: str
    content: bytes


def read_rows(
    path: str | os.PathLike[str] | Any,
    *,
    prompt: str | None = None,
    defaults: Mapping[str, Any] | None = None,
    require: Iterable[str] = (),
    sheet: str | None = None,
    delimiter: str | None = None,
    encoding: str | None = None,
    usual_sheet: str | None = None,
) -> Table:
    """Stream a JSON Lines, JSON, CSV, TSV, xlsx or Parquet file, or a frame, to `submit_batch`.

    "-" is standard input. `prompt` is a template such as "Describe {name}". `defaults` are fields for
    every row that leaves them empty; their terms, `numbers_from` and rubric can name columns too.
    A table must have the columns in `require`. Without `sheet`, a workbook's `usual_sheet` is read.
    The table's `notes` say what was guessed or skipped.
    """
    if not isinstance(path, str | os.PathLike | SentFile):
        if frame := FrameTable.of(path, Defaults(prompt, defaults or {}), require):
            return frame
        raise InvalidInput(f"read_rows takes a path or a frame, not {type(path).__name__}.")
    if delimiter is not None:
        delimiter = delimiter.replace("\\t", "\t")
        if len(delimiter) != 1:
            raise InvalidInput(f"The delimiter must be one character, not {delimiter!r}.")
    source = path if isinstance(path, SentFile) else os.fspath(path)
    return _File(source, prompt, defaults or {}, require, (sheet, usual_sheet), delimiter, encoding)


class _File(TemplatedTable):
    def __init__(
        self,
        source: str | SentFile,
        prompt: str | None,
        defaults: Mapping[str, Any],
        require: Iterable[str],
        sheets: tuple[str | None, str | None],
        delimiter: str | None,
        encoding: str | None,
    ) -> None:
        name, content = source if isinstance(source, SentFile) else (source, None)
        is_on_disk = content is None and name != "-" and os.path.isfile(name)
        self.path = os.path.realpath(name) if is_on_disk else None
        filling = Defaults(prompt, defaults, os.path.dirname(self.path or ""))
        super().__init__("Standard input" if name == "-" else name, filling, require)
        self._given = name
        self.name = self.path or self._spool(content)
        self._sheets, self._delimiter, self._encoding = sheets, delimiter, encoding

    def __iter__(self) -> Iterator[Row]:
        self.notes: list[str] = []
        try:
            with ExitStack() as files:
                row = None
                for row in self._checked_for_blanks(self._rows(files), self.notes):
                    yield self._filled(row)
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
        suffix = Path(self._given).suffix.lower()
        with path.open("rb") as raw:
            start = raw.read(5)
        if start == _PARQUET or suffix == ".parquet":
            for row in parquet_rows(path, self._name):
                if not self.columns:
                    self.columns = {column: column for column in row.input}
                    self._check_columns()
                yield row
            return
        if start[:4] in _WORKBOOK:
            sheet = sheet_grid(path, self._name, self.notes, *self._sheets, self._required)
            yield from self._below_header(files.enter_context(closing(sheet)), is_text_file=False)
            return
        file = files.enter_context(open_text(path, self._encoding, self._name, self.notes))
        looks_like_json = file.read(4096).lstrip("\ufeff \t\r\n")[:1] in ("{", "[")
        file.seek(0)
        if suffix in (".json", *JSON_LINES) or (looks_like_json and suffix not in (".csv", ".tsv")):
            lines = suffix in JSON_LINES
            yield from self._noting_fields(
                json_rows(file, self._name, self.notes, self._is_row, lines=lines)
            )
            return
        wanted = self._required | {*map(source_column, self._required)} | _USUAL_COLUMNS
        yield from self._below_header(
            delimited_grid(file, self._name, self._delimiter, wanted, self.notes), is_text_file=True
        )

    def _below_header(self, grid: Iterable[GridRow], *, is_text_file: bool) -> Iterator[Row]:
        rows = GridRows(grid, self._is_header, is_text_file=is_text_file)
        if rows.header.error:
            raise InvalidInput(f"{self._name}, {rows.header.origin}: {rows.header.error}")
        self.all_text, self.columns = True, rows.columns
        self._check_columns()
        self.repeated = {
            field: f"{self._name}, {rows.header.origin}: {count} columns are named '{field}'. Rename one."
            for field, count in rows.repeated.items()
        }
        for field, error in self.repeated.items():
            if self._uses(field):
                raise InvalidInput(error)
        yield from rows
        self.notes += [f"{self._name}: skipped {lines}." for lines in rows.skipped]

    def _is_header(self, cells: Collection[str]) -> bool:
        return not missing_columns(cells, self._required or {"id", "prompt"})

    def _is_row(self, keys: Collection[str]) -> bool:
        """Whether the one object of a JSON file is a row, and not a wrapper around the rows."""
        return not missing_columns(keys, self._required) if self._required else len(keys) > 1

    def _spool(self, content: bytes | None) -> str:
        """A pipe can be read only once, and finding the encoding takes a reading of its own."""
        self._copy = tempfile.NamedTemporaryFile()  # noqa: SIM115  # it lives as long as we do
        try:
            if content is not None:
                self._copy.write(content)
            elif self._given == "-":
                shutil.copyfileobj(sys.stdin.buffer, self._copy)
            else:
                with open(self._given, "rb") as pipe:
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
