"""Writes a batch's results to a file. No text becomes a formula, and the file is whole or untouched."""

from __future__ import annotations

import codecs
import csv
import json
import os
import tempfile
from collections.abc import Iterable, Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import IO, Any, NamedTuple, get_args

from redraft.core.errors import InvalidInput, import_extra
from redraft.core.result import Result
from redraft.files.export_cells import Numeral, for_a_sheet, inert
from redraft.files.replacing import replacing
from redraft.files.result_table import OWN_COLUMNS, BatchInput, result_table, write_parquet
from redraft.files.rows import JSON_LINES
from redraft.files.training_data import Form, examples

TABLES = (".csv", ".tsv", ".xlsx")
FORMATS = (*JSON_LINES, *TABLES, ".parquet")
_WRITERS = {".xlsx": ("xlsxwriter", "xlsx"), ".parquet": ("pyarrow", "data")}
_XLSX_ROWS, _XLSX_COLUMNS = 1_048_576, 16_384
_TYPED_SOURCES = (".json", *JSON_LINES, ".parquet")


class SheetStyle(NamedTuple):
    """A sheet's name and its `wide` columns. With `choices` for any column, it is for typing in."""

    name: str
    wide: Sequence[int]
    choices: Mapping[int, Sequence[str]] = {}


def check_not_input(path: Path, source: str | None) -> None:
    """Refuse to write over the file that the batch came from."""
    if source and os.path.exists(source) and os.path.exists(path) and path.samefile(source):
        raise InvalidInput(f"Cannot write {path}: it is the batch's input. Choose another name.")


def check_target(path: Path, source: str | None, formats: Sequence[str] = FORMATS) -> None:
    """Raises now whatever would stop the export later."""
    if path.suffix.lower() not in formats:
        raise InvalidInput(f"Cannot write {path}: its name must end in {', '.join(formats)}.")
    if writer := _WRITERS.get(path.suffix.lower()):
        import_extra(*writer)
    check_not_input(path, source)
    folder = next(parent for parent in path.resolve().parents if parent.exists())
    if path.is_dir() or not folder.is_dir() or not os.access(folder, os.W_OK):
        raise InvalidInput(f"Cannot write {path}: it is a folder, or its folder is not writable.")


def check_width(path: Path, input_columns: int) -> None:
    """Raises now if a sheet will have no room for the results beside the input."""
    if path.suffix.lower() == ".xlsx":
        _check_sheet_width(input_columns + len(OWN_COLUMNS))


def _check_sheet_width(columns: int) -> None:
    if columns > _XLSX_COLUMNS:
        raise InvalidInput(
            f"A sheet holds {_XLSX_COLUMNS:,} columns, and this one needs {columns:,}. "
            "Export to .csv or .jsonl."
        )


def export(results: Iterable[Result], path: Path, batch: BatchInput, form: Form = "results") -> int:
    """Write the results in the format that the path's suffix names, and give the row count."""
    if form not in get_args(Form):
        raise InvalidInput(f"The form must be one of {', '.join(get_args(Form))}, not {form!r}.")
    if form != "results" and path.suffix.lower() not in JSON_LINES:
        raise InvalidInput(f"The form '{form}' is written only as JSON Lines (.jsonl).")
    check_target(path, batch.source)
    if path.suffix.lower() in TABLES:
        style = SheetStyle("results", [len(batch.columns) or 1])
        was_text = batch.source and not batch.source.lower().endswith(_TYPED_SOURCES)
        table = for_a_sheet(
            result_table(results, batch),
            numerals=len(batch.columns) if was_text else 0,
            split=path.suffix.lower() == ".xlsx",
        )
        return write_table(table, path, style)
    if path.suffix.lower() == ".parquet":
        with replacing(path) as file:
            return write_parquet(results, batch, file)
    lines = (result.model_dump_json() for result in results)
    if form != "results":
        lines = (json.dumps(each, ensure_ascii=False) for each in examples(results, form))
    count = 0
    with replacing(path) as file:
        for line in lines:
            file.write(f"{line}\n".encode())
            count += 1
    return count


def write_table(table: Iterable[list[Any]], path: Path, style: SheetStyle) -> int:
    """Write a header and rows in one of the formats of `TABLES`, and give the row count."""
    kind = path.suffix.lower()
    with replacing(path) as file:
        if kind == ".xlsx":
            return _write_xlsx(table, file, style)
        return _write_csv(table, file, "," if kind == ".csv" else "\t")


def _write_csv(table: Iterable[list[Any]], file: IO[bytes], delimiter: str) -> int:
    rows = -1
    # The byte-order mark tells Excel that this is UTF-8.
    text = codecs.getwriter("utf-8-sig")(file)
    writer = csv.writer(text, delimiter=delimiter, quoting=csv.QUOTE_NONNUMERIC)
    for row in table:
        writer.writerow([inert(cell) if isinstance(cell, str) else cell for cell in row])
        rows += 1
    return rows


def _write_xlsx(table: Iterable[list[Any]], file: IO[bytes], style: SheetStyle) -> int:
    xlsxwriter = import_extra("xlsxwriter", "xlsx")
    # It keeps each part in a file of its own, and leaves them there after an error.
    with tempfile.TemporaryDirectory() as parts:
        options = {"constant_memory": True, "use_zip64": True, "tmpdir": parts}
        book = xlsxwriter.Workbook(file, options)
        rows = _fill_sheet(book, table, style)
        try:
            book.close()
        except xlsxwriter.exceptions.FileCreateError as error:
            raise error.args[0] from None
    return rows


def _fill_sheet(book: Any, table: Iterable[list[Any]], style: SheetStyle) -> int:
    sheet, bold = book.add_worksheet(style.name), book.add_format({"bold": True})
    # In a cell that is marked as text, what is typed is not taken for a date or a formula.
    typed_in = {"num_format": "@", "text_wrap": True, "valign": "top"}
    body = book.add_format(typed_in) if style.choices else None
    shown_as = cache(lambda code: book.add_format({"num_format": code}))
    sheet.freeze_panes(1, 0)
    number, width = 0, 0
    for number, row in enumerate(table):
        if number >= _XLSX_ROWS:
            raise InvalidInput(f"A sheet holds {_XLSX_ROWS:,} rows. Export to .csv or .jsonl.")
        if number == 0:
            width = len(row)
            _check_sheet_width(width)
            for column in range(width) if body else style.wide:
                sheet.set_column(column, column, 60 if column in style.wide else 20, body)
        for column, cell in enumerate(row):
            if isinstance(cell, Numeral):
                sheet.write_number(number, column, cell.number, shown_as(cell.code))
            elif isinstance(cell, float) or (isinstance(cell, int) and abs(cell) < 10**15):
                sheet.write_number(number, column, cell)
            elif cell not in (None, ""):
                _write_text(sheet, number, column, str(cell), body if number else bold)
    for column, choices in style.choices.items():
        offered = {"validate": "list", "source": [*choices], "show_error": False}
        sheet.data_validation(1, column, max(1, number), column, offered)
        sheet.autofilter(0, 0, number, width - 1)
    return number


def _write_text(sheet: Any, row: int, column: int, text: str, style: Any) -> None:
    if text.startswith("<r>") and text.endswith("</r>"):
        # XlsxWriter would take this for its own markup, and write it into the sheet unescaped.
        sheet.write_rich_string(row, column, text[:1], text[1:2], text[2:])
    else:
        sheet.write_string(row, column, text, style)
