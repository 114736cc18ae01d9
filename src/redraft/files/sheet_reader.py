"""The program that reads one sheet of a workbook, under a cap on memory and time.

A small file can stand for a huge sheet, and calamine ends its whole process when memory runs out.
So this runs by itself, for files/workbook.py. Each line that it prints is a row, or a message.
calamine gives only the values, so formats, errors and formulas are read from the XML.
"""

from __future__ import annotations

import datetime
import json
import posixpath
import re
import resource
import sys
import zipfile
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import lru_cache, reduce
from itertools import chain, count, islice, repeat
from typing import Any
from xml.etree.ElementTree import Element, fromstring, iterparse
from zipfile import ZipFile

from redraft.core.errors import InvalidInput
from redraft.files.grid import REACH, Cell, GridRow, missing_columns
from redraft.files.number_formats import BUILT_IN, shown

_BOOK = "xl/workbook.xml"
_YES = ("1", "true")
_NOT_CALCULATED = "is a formula that has not been calculated. Open the workbook, and save it"
Look = tuple[str, str | None]
"""What a cell shows, and what is wrong with it."""

MOST_MEMORY, MOST_SECONDS = 1536 << 20, 300
_MOST_UNPACKED = 1 << 30
Merged = tuple[tuple[int, int], tuple[int, int]]


class SheetMarkup:
    """One sheet of an xlsx file."""

    def __init__(self, archive: ZipFile, sheet: str) -> None:
        self._archive = archive
        self._names = {name.lower().replace("\\", "/"): name for name in archive.namelist()}
        book = self._part(_BOOK)
        (link,) = (
            value
            for each in book.iterfind("{*}sheets/{*}sheet")
            for name, value in each.items()
            if each.get("name") == sheet and name.endswith("}id")
        )
        targets = {
            each.get("Id"): each.get("Target", "")
            for each in self._part("xl/_rels/workbook.xml.rels")
        }
        target = targets[link].lstrip("/").removeprefix("xl/")
        self._sheet = self._names[posixpath.normpath(f"xl/{target}").lower()]
        self._from_1904 = any(e.get("date1904") in _YES for e in book.iterfind("{*}workbookPr"))
        # A program that cannot calculate asks for that, and may store 0 for each formula meanwhile.
        self._awaits_results = any(
            each.get("fullCalcOnLoad") in _YES for each in book.iterfind("{*}calcPr")
        )
        styles = self._part("xl/styles.xml") if "xl/styles.xml" in self._names else Element("none")
        codes = {str(number): code for number, code in BUILT_IN.items()} | {
            each.get("numFmtId"): each.get("formatCode")
            for each in styles.iterfind("{*}numFmts/{*}numFmt")
        }
        self._codes = {
            str(number): codes.get(each.get("numFmtId", "0"))
            for number, each in enumerate(styles.iterfind("{*}cellXfs/{*}xf"))
        }

    @staticmethod
    def is_in(archive: ZipFile) -> bool:
        """Whether the archive is an xlsx file, and not a workbook of another kind."""
        return _BOOK in map(str.lower, archive.namelist())

    def rows(self) -> Iterator[tuple[int, dict[int, Look]]]:
        """The rows that have cells to tell of, with those cells. Both count from 0."""
        number = -1
        with self._archive.open(self._sheet) as file:
            for _, row in iterparse(file):
                if row.tag.rpartition("}")[2] != "row":
                    continue
                number, column, looks = int(row.get("r", number + 2)) - 1, -1, {}
                for cell in row:
                    place = cell.get("r")
                    column = _column(place.rstrip("0123456789")) if place else column + 1
                    if look := self._look(cell):
                        looks[column] = look
                row.clear()
                if looks:
                    yield number, looks

    def _look(self, cell: Element) -> Look | None:
        parts = {each.tag.rpartition("}")[2]: each.text for each in cell}
        kind, value = cell.get("t", "n"), parts.get("v")
        if kind == "e":
            return value or "", f"is the error {value}"
        has_no_result = not value and not (kind == "str" and "v" in parts) and "is" not in parts
        if "f" in parts and (has_no_result or (value == "0" and self._awaits_results)):
            return "", _NOT_CALCULATED
        code = self._codes.get(cell.get("s", "0"), "General")
        if kind != "n" or not value or not code or not re.fullmatch(r"[\d.eE+-]+", value):
            return None
        text = shown(float(value), code, from_1904=self._from_1904)
        return None if text is None else (text, None)

    def _part(self, name: str) -> Element:
        return fromstring(self._archive.read(self._names[name]))


@lru_cache(1024)
def _column(letters: str) -> int:
    return reduce(lambda number, letter: 26 * number + ord(letter) - 64, letters.upper(), 0) - 1


def main(path: str, sheet: str, usual: str, *columns: str) -> None:
    """Print the rows of the named sheet, else of the `usual` one, else of the one with these `columns`."""
    for limit, most in ((resource.RLIMIT_AS, MOST_MEMORY), (resource.RLIMIT_CPU, MOST_SECONDS)):
        with suppress(ValueError):  # the limit is lower already, or this system has none
            resource.setrlimit(limit, (most, most))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    try:
        for row in _rows(path, sheet, usual, columns):
            print(json.dumps(row))
    except InvalidInput as error:
        print(json.dumps({"error": str(error)}))
    except MemoryError:
        raise
    except BaseException as error:  # a panic of calamine's is no Exception
        advice = " Delete any stray cell far from the table." if "Cell limit" in str(error) else ""
        print(json.dumps({"error": f"is not a workbook that can be read: {error}.{advice}"}))


def _rows(
    path: str, sheet: str, usual: str, columns: Sequence[str]
) -> Iterator[GridRow | dict[str, str]]:
    archive = zipfile.ZipFile(path) if zipfile.is_zipfile(path) else None
    members = archive.infolist() if archive else []
    size = sum(each.file_size for each in members if ".xml" in each.filename)
    if size > _MOST_UNPACKED:
        raise InvalidInput(
            f"unpacks to {size >> 20:,} MB, and the limit is {_MOST_UNPACKED >> 20:,}. Save it as CSV."
        )
    sheets = _sheets(path, sheet, usual)
    if not sheets:
        return
    found = sheets[0]
    if len(sheets) > 1:
        found = _the_one_with(columns, sheets)
        yield {
            "note": f"is read from the sheet {found.name!r}, which has the columns that are needed."
        }
    looks: Iterator[tuple[int, dict[int, Look]]] = iter(())
    if archive and SheetMarkup.is_in(archive):
        looks = SheetMarkup(archive, found.name).rows()
    else:
        yield {
            "note": "is read without its number formats and error cells. Save it as .xlsx for those."
        }
    yield from _with_merged_cells(
        _with_looks(found, looks), found.merged_cell_ranges or [], found.start[1]
    )


def _sheets(path: str, sheet: str, usual: str) -> list[Any]:
    from python_calamine import CalamineWorkbook, SheetVisibleEnum

    with open(path, "rb") as file:  # given a path, it would go by the name's ending
        book = CalamineWorkbook.from_filelike(file)
    visible = [
        each.name for each in book.sheets_metadata if each.visible == SheetVisibleEnum.Visible
    ]
    if sheet and sheet not in book.sheet_names:
        raise InvalidInput(f"has no sheet {sheet!r}. It has: {', '.join(book.sheet_names)}.")
    wanted = visible
    if sheet:
        wanted = [sheet]
    elif usual in visible:
        wanted = [usual]
    return [each for each in map(book.get_sheet_by_name, wanted) if each.height]


def _the_one_with(columns: Sequence[str], sheets: list[Any]) -> Any:
    def has_header(sheet: Any) -> bool:
        lines = (line for line in sheet.iter_rows() if any(line))
        return any(not missing_columns(map(str, line), columns) for line in islice(lines, REACH))

    fitting = [each for each in sheets if has_header(each)]
    if len(fitting) != 1:
        names = ", ".join(each.name for each in fitting or sheets)
        raise InvalidInput(f"has several sheets with data ({names}). Pick one with --sheet.")
    return fitting[0]


def _with_looks(sheet: Any, looks: Iterator[tuple[int, dict[int, Look]]]) -> Iterator[GridRow]:
    """calamine's rows start at the first column with a value, and end at the last row with one."""
    left, coming = sheet.start[1], next(looks, None)
    for number, values in zip(count(), chain(sheet.iter_rows(), repeat(None))):
        if values is None and (coming is None or coming[0] < number):
            return
        cells = [*map(_stored, values or [""] * sheet.width)]
        richer = {}
        while coming and coming[0] <= number:
            of_this_row = coming[1] if coming[0] == number else {}
            for column, (text, fault) in of_this_row.items():
                at = column - left
                if 0 <= at < len(cells) and (fault or text != cells[at]):
                    richer[at] = Cell(text, cells[at], fault)
            coming = next(looks, None)
        yield GridRow(f"row {number + 1}", cells, None, richer)


def _with_merged_cells(
    rows: Iterator[GridRow], ranges: list[Merged], left: int
) -> Iterator[GridRow]:
    """Only the first cell of a merged range has its value stored."""
    waiting, spread = sorted(ranges, reverse=True), list[tuple[int, range, Cell]]()
    for number, row in enumerate(rows):
        richer = dict(row.richer)
        spread = [each for each in spread if each[0] >= number]
        for _, columns, cell in spread:
            richer |= dict.fromkeys(columns, cell)
        while waiting and waiting[-1][0][0] <= number:
            (_, first), (bottom, last) = waiting.pop()
            columns = range(first - left, min(last - left + 1, len(row.cells)))
            if not columns or columns[0] < 0:
                continue
            text = row.cells[columns[0]]
            if text or columns[0] in richer:
                cell = richer.get(columns[0], Cell(text, text))
                spread.append((bottom, columns, cell))
                richer |= dict.fromkeys(columns[1:], cell)
        yield row._replace(richer=richer)


def _stored(cell: Any) -> str:
    """A value as text. Stored rows are compared with this, so it never changes."""
    if isinstance(cell, bool):
        return str(cell).upper()
    if isinstance(cell, float):
        return str(int(cell)) if cell.is_integer() and abs(cell) < 1e21 else f"{cell:.15g}"
    if isinstance(cell, datetime.datetime) and cell.time() == datetime.time():
        return cell.date().isoformat()
    return str(cell)


if __name__ == "__main__":
    main(*sys.argv[1:])
