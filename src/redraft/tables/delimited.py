"""Reads CSV and TSV as a grid of text cells."""

from __future__ import annotations

import csv
import itertools
import re
from collections.abc import Iterator
from typing import TextIO

from redraft.errors import InvalidInput
from redraft.session.columns import column_name
from redraft.tables.grid import GridRow, commonest

_DELIMITERS = ",;\t|"
_NO_DELIMITER = "\x1f"
_SAMPLE_LINES = 200
_FIELD_LIMIT = 1 << 26


def delimited_grid(
    file: TextIO, name: str, delimiter: str | None, wanted: set[str]
) -> Iterator[GridRow]:
    """A text file's rows of cells. The `wanted` columns help to tell its delimiter."""
    csv.field_size_limit(max(csv.field_size_limit(), _FIELD_LIMIT))
    sample = list(itertools.islice(file, _SAMPLE_LINES))
    skipped = 0
    if sample:
        sample[0] = sample[0].lstrip("\ufeff")
    if sample and (hint := re.fullmatch(r'"?sep=(.)"?\s*', sample[0], re.IGNORECASE)):
        delimiter, skipped = delimiter or hint[1], 1
    delimiter = delimiter or _delimiter(sample[skipped:], name, wanted)
    text = itertools.chain(sample[skipped:], file)
    reader = csv.reader(
        text, delimiter=delimiter, strict=True, skipinitialspace=_padded(sample, delimiter)
    )
    while True:
        first = reader.line_num + skipped + 1
        try:
            yield GridRow(f"line {first}", next(reader))
        except StopIteration:
            return
        except csv.Error as error:
            if reader.line_num + skipped > first or "end of data" in str(error):
                # Which lines are rows can no longer be told.
                raise InvalidInput(
                    f"{name}, line {first}: a quote opens here and is not closed."
                ) from None
            yield GridRow(f"line {first}", [], 'a quote inside a quoted cell must be doubled ("").')


def _padded(sample: list[str], delimiter: str) -> bool:
    """Whether a space follows every delimiter of the first lines, as in `a, b, c`."""
    lines = [line for line in sample[:5] if delimiter in line][:2]
    return bool(lines) and all(
        line.count(delimiter) == line.count(f"{delimiter} ") or f'{delimiter} "' in line
        for line in lines
    )


def _delimiter(sample: list[str], name: str, wanted: set[str]) -> str:
    """The one that brings out the columns that are asked for, else the most regular table."""
    fits: dict[str, tuple[int, bool, bool, float, int]] = {}
    for delimiter in _DELIMITERS:
        rows = [
            row
            for row in csv.reader(sample, delimiter=delimiter, skipinitialspace=True)
            if any(row)
        ]
        if not rows:
            continue
        named = max((len(wanted & {*map(column_name, row)}), len(row) > 1) for row in rows[:20])
        width = commonest(map(len, rows))
        regular = sum(len(row) == width for row in rows) / len(rows)
        if named[0] and not named[1]:  # one column, so its cells may hold any delimiter
            fits[_NO_DELIMITER] = (named[0], False, True, 1.0, 1)
        elif width > 1 or named[0]:
            fits[delimiter] = (named[0], True, len(rows[0]) == width, round(regular, 1), width)
    if not fits:
        return _NO_DELIMITER
    best = [delimiter for delimiter, fit in fits.items() if fit == max(fits.values())]
    if len(best) > 1:
        choices = " or ".join(map(repr, best))
        raise InvalidInput(f"{name} could be separated by {choices}. Say which with --delimiter.")
    return best[0]
