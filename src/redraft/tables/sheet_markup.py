"""What an xlsx file says of its cells besides their values: formats, errors and formulas.

calamine reads the values, and passes none of this on.
"""

from __future__ import annotations

import posixpath
import re
from collections.abc import Iterator
from functools import lru_cache, reduce
from xml.etree.ElementTree import Element, fromstring, iterparse
from zipfile import ZipFile

from redraft.tables.number_formats import BUILT_IN, shown

_BOOK = "xl/workbook.xml"
_YES = ("1", "true")
_NOT_CALCULATED = "is a formula that has not been calculated. Open the workbook, and save it"
Look = tuple[str, str | None]
"""What a cell shows, and what is wrong with it."""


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
