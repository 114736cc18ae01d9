"""Fits a table's columns to a spreadsheet: numbers as numbers, and long texts in several cells."""

from __future__ import annotations

import json
import tempfile
from collections.abc import Iterator
from typing import Any

from redraft.tables.export_cells import Numeral, in_parts, part_header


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
                row[at] = row[at] and Numeral.of(str(row[at]))
            for at, count in parts.items():
                row[at], *more = in_parts(row[at]) if isinstance(row[at], str) else [row[at]]
                row += more + [None] * (count - 1 - len(more))
            yield row
