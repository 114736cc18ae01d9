"""What an export does to a cell for a spreadsheet's sake, and how reading it back undoes that."""

from __future__ import annotations

import json
import re
import tempfile
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from redraft.core.text import column_name

RESULT_COLUMNS = ("output", "status", "reason", "score", "attempts", "cost", "error", "session_id")
"""Every export has these, whichever release wrote it."""
XLSX_CELL = 32_767
"""The most that a cell of a sheet holds, in UTF-16's units."""
_NUMBER = re.compile(r"[+-]?\d+([.,]\d+)*")
_NUMERAL = re.compile(r"(-?)([$€£]?)(0|[1-9]\d*|[1-9]\d{0,2}(?:,\d{3})+)(\.\d+)?(%| ?€)?", re.ASCII)
_PART = re.compile(r"(.*)_\(part_\d+\)", re.DOTALL)
_EXACT_DIGITS = 15


@dataclass(frozen=True)
class Numeral:
    """A number that came as text, with the format code under which a sheet shows that very text."""

    text: str
    number: float
    code: str

    def __float__(self) -> float:
        return self.number

    def __str__(self) -> str:
        return self.text

    @classmethod
    def of(cls, text: str) -> Numeral | None:
        """None for text that a number cannot stand for, such as 007 or a code of 16 digits."""
        found = _NUMERAL.fullmatch(text)
        if not found:
            return None
        sign, before, whole, part, after = found.groups("")
        digits = whole.replace(",", "") + part
        if len(digits) > _EXACT_DIGITS or (sign and not float(digits)):
            return None
        code = ("#,##0" if "," in whole else "0") + re.sub(r"\d", "0", part)
        if before:
            code = f'"{before}"{code}'
        if after == "%":
            return cls(text, float(f"{sign}{digits}e-2"), f"{code}%")
        if after:
            code += f'"{after}"'
        return cls(text, float(sign + digits), code)


def inert(text: str) -> str:
    """A spreadsheet would run a cell that starts like a formula. An apostrophe makes it text.

    One that has such an apostrophe of its own gets another, so that `as_written` can tell.
    """
    bare = text.lstrip("'")
    risky = bare.lstrip()[:1] in tuple("=+-@＝＋－＠") or bare[:1] in ("\t", "\r")
    return f"'{text}" if risky and not _NUMBER.fullmatch(bare) else text


def as_written(cell: str) -> str:
    """The reverse of `inert`."""
    return cell[1:] if cell.startswith("'") and inert(cell[1:]) == cell else cell


def is_export(headers: Iterable[str]) -> bool:
    """Whether a table with these headers is one that redraft wrote."""
    return {*map(column_name, headers)} >= {*RESULT_COLUMNS}


def in_parts(text: str) -> list[str]:
    """The text, in as many parts as a sheet needs cells for it."""
    if len(text) <= XLSX_CELL // 2 or len(text.encode("utf-16-le")) <= 2 * XLSX_CELL:
        return [text]
    size = XLSX_CELL // 2 if max(text) > "\uffff" else XLSX_CELL
    return [text[start : start + size] for start in range(0, len(text), size)]


def part_header(header: str, number: int) -> str:
    """The header of the column in which a long text goes on."""
    return f"{header} (part {number})"


def rejoined(cells: dict[str, str], join: Callable[[str, str], str]) -> dict[str, str]:
    """A row's cells by field, with each further part of a text joined to its first."""
    whole: dict[str, str] = {}
    for field, cell in cells.items():
        if field.endswith(")") and (found := _PART.fullmatch(field)) and found[1] in whole:
            whole[found[1]] = join(whole[found[1]], cell)
        else:
            whole[field] = cell
    return whole


def for_a_sheet(table: Iterator[list[Any]], *, numerals: int, split: bool) -> Iterator[list[Any]]:
    """A header and rows, changed only in ways that reading them back undoes.

    Of the first `numerals` columns, those with nothing but numbers in their text become numbers.
    With `split`, a text that no cell can hold goes on in further columns, after all the others.
    """
    if not (numerals or split):
        yield from table
        return
    header = next(table)
    numbers, parts = {*range(numerals)}, dict[int, int]()
    with tempfile.TemporaryFile("w+", encoding="utf-8") as rows:
        for row in table:
            numbers = {at for at in numbers if not row[at] or Numeral.of(str(row[at]))}
            for at, cell in enumerate(row if split else ()):
                if isinstance(cell, str) and (count := len(in_parts(cell))) > parts.get(at, 1):
                    parts[at] = count
            rows.write(json.dumps(row) + "\n")
        yield header + [part_header(header[at], n + 1) for at in parts for n in range(1, parts[at])]
        rows.seek(0)
        for row in map(json.loads, rows):
            for at in numbers:
                if row[at]:
                    row[at] = Numeral.of(str(row[at]))
            for at, count in parts.items():
                row[at], *more = in_parts(row[at]) if isinstance(row[at], str) else [row[at]]
                row += more + [None] * (count - 1 - len(more))
            yield row
