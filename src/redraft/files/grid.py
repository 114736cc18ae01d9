"""A grid of text cells, which CSV files and workbooks both become, and the search for its header."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

from redraft.core.text import column_name, loose_name, source_column

REACH = 50
"""The header is among this many of the first lines that are not empty."""
_NO_TITLE = {"id", "prompt"}


class Cell(NamedTuple):
    """A cell that means more than the text which its file stores for it."""

    shown: str
    value: str
    """What a field that is not text gets: 0.25 where the sheet shows 25%."""
    fault: str | None = None
    """Why it cannot be used, as the end of a sentence about it."""


class GridRow(NamedTuple):
    """One row of cells. `origin` says where it stands in its file, such as "line 7"."""

    origin: str
    cells: list[str]
    """As they are stored, with no format and no merging."""
    error: str | None = None
    richer: Mapping[int, Cell] = {}
    """By their positions, the cells that mean more than that."""


def commonest(widths: Iterable[int]) -> int:
    """The width that occurs most often. Of two that are equally common, the greater."""
    return max(Counter(widths).items(), key=lambda each: each[::-1])[0]


def header_position(top: Sequence[GridRow], has_columns: Callable[[list[str]], bool]) -> int:
    """The first line that is no title. If that lacks a needed column, the first that has them all."""
    first = _first_full_line(top)
    return next((at for at in (first, *range(len(top))) if has_columns(top[at].cells)), first)


def missing_columns(present: Iterable[str], needed: Iterable[str]) -> list[str]:
    """Those of the `needed` columns or placeholders that none of the `present` headers serves."""
    names = {*map(loose_name, present)}
    return sorted(
        column
        for column in needed
        if not names & {loose_name(column), loose_name(source_column(column))}
    )


def _first_full_line(top: Sequence[GridRow]) -> int:
    """A title is shorter than the table. A header is not, even if its first cell is empty."""
    filled = [[at for at, cell in enumerate(line.cells, 1) if cell.strip()] for line in top]
    reaches = [max(cells, default=0) for cells in filled]
    usual_reach = commonest(reaches)
    usual_cells = commonest(len(line.cells) for line in top)
    for position, line in enumerate(top):
        reach, below = reaches[position], max(reaches[position + 1 : position + 2], default=0)
        if reach > 1 and _NO_TITLE & {*map(column_name, line.cells)}:
            return position
        is_full = reach >= usual_reach and 2 * len(filled[position]) >= reach
        is_wide = len(line.cells) >= min(usual_cells, below)
        is_padded_title = reach < below <= len(line.cells)
        if is_full and is_wide and not is_padded_title:
            return position
    return 0
