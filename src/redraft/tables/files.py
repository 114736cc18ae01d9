"""`read_rows`: the rows of a file, however it was saved."""

from __future__ import annotations

import hashlib
import os
import shutil
import sys
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any

from redraft.errors import InvalidInput
from redraft.session.text import as_list
from redraft.tables.columns import column_name, loose_name
from redraft.tables.decoding import open_text
from redraft.tables.delimited import delimited_grid
from redraft.tables.headers import table_rows
from redraft.tables.json_rows import json_rows
from redraft.tables.rows import Row, Table
from redraft.tables.template import Template
from redraft.tables.workbook import sheet_grid

_WORKBOOK = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")
_USUAL_COLUMNS = {"id", "prompt", "contains"}
_LIST_CHECKS = ("contains", "excludes")


def read_rows(
    path: str | os.PathLike[str],
    *,
    prompt: str | None = None,
    defaults: Mapping[str, Any] | None = None,
    require: Iterable[str] = (),
    sheet: str | None = None,
    delimiter: str | None = None,
    encoding: str | None = None,
) -> Table:
    """Stream a JSON Lines, JSON, CSV, TSV or xlsx file ("-" is standard input) to `submit_batch`.

    `prompt` is a template such as "Describe {name}". `defaults` are fields for every row that
    leaves them empty; their terms can be templates too. A table must have the columns in `require`.
    """
    if delimiter is not None and len(delimiter := delimiter.replace("\\t", "\t")) != 1:
        raise InvalidInput(f"The delimiter must be one character, not {delimiter!r}.")
    return _File(os.fspath(path), prompt, defaults or {}, require, sheet, delimiter, encoding)


class _File(Table):
    def __init__(
        self,
        name: str,
        prompt: str | None,
        defaults: Mapping[str, Any],
        require: Iterable[str],
        sheet: str | None,
        delimiter: str | None,
        encoding: str | None,
    ) -> None:
        self.path = os.path.realpath(name) if name != "-" and os.path.isfile(name) else None
        self.columns = {}
        self._given, self._name = name, "Standard input" if name == "-" else name
        self.name = self.path or self._spool()
        self._sheet, self._delimiter, self._encoding = sheet, delimiter, encoding
        self._prompt = None if prompt is None else Template(prompt)
        self._defaults = {field: _templates(field, value) for field, value in defaults.items()}
        templates = [
            self._prompt,
            *(t for v in self._defaults.values() if isinstance(v, list) for t in v),
        ]
        self._required = {*map(column_name, require)}
        self._required |= {c for t in templates if isinstance(t, Template) for c in t.columns}

    def __iter__(self) -> Iterator[Row]:
        try:
            with ExitStack() as files:
                row = None
                for row in self._rows(files):
                    yield row if row.error else self._completed(row)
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
        wanted, suffix = self._required | _USUAL_COLUMNS, Path(self._given).suffix.lower()
        with path.open("rb") as raw:
            is_workbook = raw.read(4) in _WORKBOOK
        if is_workbook:
            grid = sheet_grid(path, self._name, self._sheet)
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
        missing = sorted(column for column in self._required if loose_name(column) not in present)
        if missing and self.columns:
            hint = " Or build the prompt from columns: --prompt 'Describe {name}'." * (
                "prompt" in missing
            )
            raise InvalidInput(
                f"{self._name} has no column named {', '.join(map(repr, missing))}. "
                f"Its columns are: {', '.join(self.columns.values())[:300]}.{hint}"
            )

    def _completed(self, row: Row) -> Row:
        if not self._prompt and not self._defaults:
            return row
        if not isinstance(row.input, dict):
            return replace(row, error="a template or a default needs the row to be an object.")
        fields = dict(row.input)
        try:
            own = {loose_name(field) for field, cell in fields.items() if cell not in (None, "")}
            for field, value in self._defaults.items():
                if loose_name(field) not in own:
                    fields[field] = _filled(value, row.input)
            if self._prompt:
                fields["prompt"] = self._prompt.fill(row.input)
                if self._prompt.is_blank(row.input):  # a row of totals or of units, most likely
                    names = ", ".join(sorted(self._prompt.columns))
                    return replace(row, error=f"{names}: empty, so there is nothing to ask about.")
        except KeyError as error:
            return replace(row, error=f"{error.args[0]}: the template needs this field.")
        return replace(row, input=fields)


def _templates(field: str, value: Any) -> Any:
    """Terms can name columns, as in --contains '{name}'. In a regex, braces mean something else."""
    return [*map(Template, as_list(value))] if field in _LIST_CHECKS and value else value


def _filled(value: Any, row: Mapping[str, Any]) -> Any:
    if isinstance(value, list) and all(isinstance(item, Template) for item in value):
        filled = ((template.fill(row).strip(), template.columns) for template in value)
        return [term for text, named in filled for term in (as_list(text) if named else [text])]
    return value
