"""A batch's results as columns that keep their types: a pandas frame, or Parquet."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import IO, Any

from redraft.errors import import_extra
from redraft.session.batch import BatchStatus
from redraft.session.result import Result
from redraft.session.text import as_text
from redraft.tables.result_table import result_table


def pandas_frame(results: Iterable[Result], batch: BatchStatus) -> Any:
    """The results as a `DataFrame`."""
    pandas = import_extra("pandas", "data")

    def series(cells: Sequence[Any]) -> Any:
        # By itself, pandas makes floats of integers with a gap, and so changes a long id.
        has_gaps = {*map(type, cells)} == {int, type(None)}
        with suppress(OverflowError, TypeError):
            return pandas.Series(cells, dtype="Int64" if has_gaps else None)
        return pandas.Series(cells, dtype=object)

    return pandas.DataFrame(
        {name: series(cells) for name, cells in _columns(results, batch).items()}
    )


def write_parquet(results: Iterable[Result], batch: BatchStatus, file: IO[bytes]) -> int:
    """Write the results, and give the row count. A column of mixed types is written as text."""
    arrow, parquet = import_extra("pyarrow", "data"), import_extra("pyarrow.parquet", "data")

    def array(cells: Sequence[Any]) -> Any:
        with suppress(arrow.ArrowException, OverflowError, TypeError):
            made = arrow.array(cells)
            # Among floats, Arrow would make 1.0 of True.
            is_same = _truth_values(cells) == _truth_values(made.to_pylist())
            if is_same and made.null_count < len(made) and "struct<>" not in str(made.type):
                return made
        return arrow.array([None if cell is None else as_text(cell) for cell in cells], "string")

    table = arrow.table({name: array(cells) for name, cells in _columns(results, batch).items()})
    parquet.write_table(table, file)
    return len(table)


def _truth_values(value: Any) -> int:
    if isinstance(value, dict):
        value = [*value.values()]
    if isinstance(value, list):
        return sum(map(_truth_values, value))
    return int(isinstance(value, bool))


def _columns(results: Iterable[Result], batch: BatchStatus) -> dict[str, list[Any]]:
    header, *rows = result_table(results, batch, flat=False)
    return {name: [row[place] for row in rows] for place, name in enumerate(header)}
