"""Finds a grid's header under any title rows, and turns the lines below it into rows."""

from __future__ import annotations

import itertools
import re
from collections import Counter
from collections.abc import Iterable, Iterator

from redraft.errors import InvalidInput
from redraft.session.columns import column_name
from redraft.session.text import unix_lines
from redraft.tables.grid import GridRow, commonest
from redraft.tables.rows import Row

_REACH = 50


def table_rows(
    grid: Iterable[GridRow], name: str, wanted: set[str], columns: dict[str, str]
) -> Iterator[Row]:
    """The rows below a grid's header.

    Fills `columns` with each field's header before it gives the first row.
    """
    filled = filter(_is_filled, grid)
    top = list(itertools.islice(filled, _REACH))
    if not top:
        return
    at = _header_position(top, wanted)
    header = top[at]
    fields = [column_name(cell) for cell in header.cells]
    for field, count in Counter(filter(None, fields)).items():
        if count > 1:
            raise InvalidInput(
                f"{name}, {header.origin}: {count} columns are named '{field}'. Rename one."
            )
    columns |= {
        field: cell.strip() for field, cell in zip(fields, header.cells, strict=True) if field
    }
    for line in itertools.chain(top[at + 1 :], filled):
        if line.cells != header.cells:  # joined files repeat their header
            yield _row(line, fields, columns)


def _is_filled(line: GridRow) -> bool:
    """A code fence counts as empty: it comes along when a table is copied from a chat."""
    text = "".join(line.cells).strip(" \t\r\n\xa0\x1a")
    return bool(line.error or (text and not re.fullmatch(r"```\w*", text)))


def _header_position(top: list[GridRow], wanted: set[str]) -> int:
    """The first line that names the most wanted columns, else the first that is not a title."""
    named = [len(wanted & {*map(column_name, line.cells)}) for line in top]
    by_width = _first_full_line(top)
    if not max(named) or named[by_width] == max(named):
        return by_width
    return named.index(max(named))


def _first_full_line(top: list[GridRow]) -> int:
    """A title is shorter than the table. A header is not, even if its first cell is empty."""
    filled = [[at for at, cell in enumerate(line.cells, 1) if cell.strip()] for line in top]
    reaches = [max(cells, default=0) for cells in filled]
    usual_reach, usual_cells = commonest(reaches), commonest(len(line.cells) for line in top)
    for position, line in enumerate(top):
        reach, below = reaches[position], max(reaches[position + 1 : position + 2], default=0)
        full = reach >= usual_reach and 2 * len(filled[position]) >= reach
        if (
            full
            and len(line.cells) >= min(usual_cells, below)
            and not reach < below <= len(line.cells)
        ):
            return position
    return 0


def _row(line: GridRow, fields: list[str], columns: dict[str, str]) -> Row:
    cells = [*map(unix_lines, line.cells)]
    values = {field: cells[i] if i < len(cells) else "" for i, field in enumerate(fields) if field}
    error = line.error
    if any(cell.strip() for cell in cells[len(fields) :]):
        error = (
            f"it has {len(cells)} cells and the header has {len(fields)}. "
            "Put quotes around a cell that holds the separator."
        )
    for position, (field, cell) in enumerate(zip(fields, cells, strict=False), 1):
        if not field and cell.strip():  # such as the index column that pandas writes
            values[f"column_{position}"] = cell
            columns.setdefault(f"column_{position}", f"column {position}")
    return Row(values, origin=line.origin, error=error)
