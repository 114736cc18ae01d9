"""Stops a table whose prompt uses a column that is blank throughout, and counts other blank cells."""

from __future__ import annotations

import pickle
import tempfile
from collections import Counter
from collections.abc import Iterable, Iterator

from redraft.errors import InvalidInput
from redraft.session.text import counted
from redraft.tables.defaults import Defaults
from redraft.tables.rows import Row

_HELD_IN_MEMORY = 1 << 22


def with_material(
    rows: Iterable[Row], defaults: Defaults, name: str, notes: list[str]
) -> Iterator[Row]:
    """The rows, of which none goes on until each of the prompt's columns has had a value."""
    blank, first = Counter[str](), dict[str, str | None]()
    total = 0

    def noted(row: Row) -> dict[str, bool]:
        nonlocal total
        total += 1
        cells = {} if row.error else defaults.blanks_in(row)
        for column, is_blank in cells.items():
            if is_blank:
                blank[column] += 1
                first.setdefault(column, row.origin)
        return cells

    rows, filled, last = iter(rows), set[str](), list[Row]()
    with tempfile.SpooledTemporaryFile(_HELD_IN_MEMORY) as held:
        for row in rows:
            filled.update(column for column, is_blank in noted(row).items() if not is_blank)
            if blank.keys() <= filled and (filled or not defaults.has_placeholders):
                last = [row]
                break
            pickle.dump(row, held)
        if empty := sorted(blank.keys() - filled):
            raise InvalidInput(
                f"{name}: the prompt uses {', '.join(map(repr, empty))}, which is blank in every "
                "row. Fill it in, or take it out of the prompt."
            )
        end = held.tell()
        held.seek(0)
        while held.tell() < end:
            yield pickle.load(held)
    yield from last
    for row in rows:
        noted(row)
        yield row
    for column, count in blank.items():
        notes.append(
            f"{name}: '{column}' is blank in {count:,} of {counted(total, 'row')} "
            f"(the first is {first[column]})."
        )
