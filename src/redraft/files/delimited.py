"""Reads CSV and TSV as a grid of text cells."""

from __future__ import annotations

import csv
import io
import itertools
import re
from collections.abc import Iterator
from typing import NamedTuple, TextIO

from redraft.core.errors import InvalidInput
from redraft.core.text import column_name
from redraft.files.grid import GridRow, commonest
from redraft.files.rows import LONGEST_ROW, TOO_LONG

_DELIMITERS = ",;\t|"
_NO_DELIMITER = "\x1f"
_SAMPLE_LINES, _SAMPLE_SIZE = 200, 1 << 17
_MOST_CELLS = 16_384


class _TooLong(Exception):
    pass


class _Fit(NamedTuple):
    """How well a delimiter fits a file. Earlier fields count for more."""

    wanted_columns: int
    splits_rows: bool
    first_row_is_regular: bool
    share_of_regular_rows: float
    width: int


class _Lines:
    """A file's lines for `csv.reader`. `taken` are those of the row that is being read."""

    def __init__(self, file: TextIO) -> None:
        self._file = file
        self.taken: list[str] = []
        self.size = 0

    def __iter__(self) -> _Lines:
        return self

    def __next__(self) -> str:
        line = self._file.readline(LONGEST_ROW + 1)
        if not line:
            raise StopIteration
        self.taken.append(line)
        self.size += len(line)
        if self.size > LONGEST_ROW:
            raise _TooLong
        return line

    def skip_row(self, delimiter: str) -> int | None:
        """Go to the end of a row that is too long, and give its lines. None if a quote stays open."""
        opening = re.search(f'(?:^|{re.escape(delimiter)}) ?"', self.taken[0])
        quotes = -self.taken[0].count('"', 0, opening.start()) if opening else 0
        rest = iter(lambda: self._file.readline(LONGEST_ROW), "")
        lines = 0
        for part in itertools.chain(self.taken, rest):
            if opening:
                quotes += part.count('"')
            if part[-1] in "\r\n":
                lines += 1
                if quotes % 2 == 0:
                    return lines
        return None if quotes % 2 else lines


def delimited_grid(
    file: TextIO, name: str, delimiter: str | None, wanted: set[str], notes: list[str]
) -> Iterator[GridRow]:
    """A text file's rows of cells. The `wanted` columns help to tell its delimiter."""
    csv.field_size_limit(max(csv.field_size_limit(), LONGEST_ROW))
    head = file.read(_SAMPLE_SIZE)
    if head.count("\0") > len(head) / 20:
        raise InvalidInput(f"{name} is not a text file, an .xlsx workbook or Parquet.")
    sample = [*itertools.islice(io.StringIO(head.lstrip("\ufeff"), newline=""), _SAMPLE_LINES)]
    file.seek(0)
    file.read(len(head) - len(head.lstrip("\ufeff")))
    number = 1
    if sample and (hint := re.fullmatch(r'"?sep=(.)"?\s*', sample[0], re.IGNORECASE)):
        delimiter = delimiter or hint[1]
        number = 2
        file.readline()
    delimiter = delimiter or _delimiter(sample[number - 1 :], name, wanted)
    lines, has_warned = _Lines(file), False
    reader = csv.reader(
        lines, delimiter=delimiter, strict=True, skipinitialspace=_padded(sample, delimiter)
    )
    quotes_all = bool(sample) and sample[0].startswith('"')
    while True:
        origin, lines.taken, lines.size = f"line {number}", [], 0
        unclosed = f"{name}, {origin}: a quote opens here and is not closed."
        try:
            row = GridRow(origin, next(reader))
        except StopIteration:
            return
        except _TooLong:
            count = lines.skip_row(delimiter)
            if count is None:
                raise InvalidInput(unclosed) from None
            number += count
            yield GridRow(origin, [], TOO_LONG)
            continue
        except csv.Error as error:
            if len(lines.taken) > 1 or "end of data" in str(error):
                raise InvalidInput(unclosed) from None  # which lines are rows can no longer be told
            row = GridRow(origin, [], 'a quote inside a quoted cell must be doubled ("").')
        number += len(lines.taken)
        if len(row.cells) > _MOST_CELLS:
            row = GridRow(origin, [], f"it has more than {_MOST_CELLS:,} cells.")
        elif (
            len(lines.taken) > 1 and not quotes_all and _look_like_rows(lines.taken, row, delimiter)
        ):
            doubt = (
                f"{name}, {origin}: a quote opens here and closes in line {number - 1}, but each of those "
                'lines looks like a row. A cell that starts with a quote must be written """like"" this".'
            )
            if delimiter == "\t":  # many programs write this format with no quoting at all
                raise InvalidInput(doubt)
            if not has_warned:
                notes.append(f"{doubt} They are read as one.")
            has_warned = True
        yield row


def _look_like_rows(lines: list[str], row: GridRow, delimiter: str) -> bool:
    return len(row.cells) > 1 and all(line.count(delimiter) == len(row.cells) - 1 for line in lines)


def _padded(sample: list[str], delimiter: str) -> bool:
    """Whether a space follows every delimiter of the first lines, as in `a, b, c`."""
    lines = [line for line in sample[:5] if delimiter in line][:2]
    return bool(lines) and all(
        line.count(delimiter) == line.count(f"{delimiter} ") or f'{delimiter} "' in line
        for line in lines
    )


def _delimiter(sample: list[str], name: str, wanted: set[str]) -> str:
    """The one that brings out the columns that are asked for, else the most regular table."""
    fits: dict[str, _Fit] = {}
    for delimiter in _DELIMITERS:
        rows = [
            row
            for row in csv.reader(sample, delimiter=delimiter, skipinitialspace=True)
            if any(row)
        ]
        if not rows:
            continue
        named, splits = max(
            (len(wanted & {*map(column_name, row)}), len(row) > 1) for row in rows[:20]
        )
        width = commonest(map(len, rows))
        regular = sum(len(row) == width for row in rows) / len(rows)
        if named and not splits:  # one column, so its cells may hold any delimiter
            fits[_NO_DELIMITER] = _Fit(named, False, True, 1.0, 1)
        elif width > 1 or named:
            fits[delimiter] = _Fit(named, True, len(rows[0]) == width, round(regular, 1), width)
    if not fits:
        return _NO_DELIMITER
    best = [delimiter for delimiter, fit in fits.items() if fit == max(fits.values())]
    if len(best) > 1:
        choices = " or ".join(map(repr, best))
        raise InvalidInput(f"{name} could be separated by {choices}. Say which with --delimiter.")
    return best[0]
