"""Rows whose cells have types: a pandas or Polars frame, a Hugging Face dataset, or Parquet.

The same table gives the same rows from each of them, so moving it between them pays for no row again.
"""

from __future__ import annotations

import base64
import math
import re
import struct
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from decimal import Decimal
from pathlib import Path
from typing import Any

from redraft.core.errors import InvalidInput, import_extra
from redraft.core.images import embedded
from redraft.files.rows import Row, Table
from redraft.files.templates import Defaults, TemplatedTable

_ROWS_AT_ONCE = 500
_EXACT = 2**53
_TIMES = {"M": "datetime64[us]", "m": "timedelta64[us]"}
"""In nanoseconds, NumPy would give a time as a bare number."""
_AS_TEXT = ("Interval", "Period")
_UNNAMED_INDEX = "__index_level_"
"""Starts the name under which Arrow keeps the row numbers of a filtered pandas frame."""


def as_table(rows: Any) -> Any:
    """A frame as a `Table`, and anything else as it is. To loop over a frame gives no rows."""
    return FrameTable.of(rows, Defaults(None, {})) or rows


class FrameTable(TemplatedTable):
    """A frame, a series, a dataset or a list of rows that is in this process."""

    name, path = "", None

    def __init__(
        self, source: Any, defaults: Defaults, require: Iterable[str], called: str = "The frame"
    ) -> None:
        super().__init__(called, defaults, require)
        self._source = source

    @classmethod
    def of(cls, rows: Any, defaults: Defaults, require: Iterable[str] = ()) -> FrameTable | None:
        """None if `rows` is no frame."""
        if isinstance(rows, Sequence | Mapping | Iterator | Table):
            return None
        if _is_dataset(rows):
            return cls(rows, defaults, require)
        import narwhals

        try:
            frame = narwhals.from_native(_with_index(rows), pass_through=True, allow_series=True)
        except narwhals.exceptions.DuplicateError:
            raise _repeated_columns(list(rows.columns), "The frame") from None
        frame = frame.collect() if isinstance(frame, narwhals.LazyFrame) else frame
        is_frame = isinstance(frame, narwhals.DataFrame | narwhals.Series)
        return cls(frame, defaults, require) if is_frame else None

    def __iter__(self) -> Iterator[Row]:
        self.notes: list[str] = []
        yield from map(self._filled, self._checked_for_blanks(self._rows(), self.notes))

    def one_row(self) -> Row:
        """Its only row. A blank cell there is no blank column."""
        (row,) = self._rows()
        return self._filled(row)

    def _rows(self) -> Iterator[Row]:
        for number, cells in enumerate(self._cells(), 1):
            row = _row(plain_cell(cells), number)
            if number == 1 and isinstance(row.input, dict):
                self.columns = {column: column for column in row.input}
                self._check_columns()
            yield row

    def _cells(self) -> Iterator[Any]:
        source = self._source
        if not _is_dataset(source):
            yield from _frame_cells(source) if hasattr(source, "iter_rows") else source
        elif getattr(source, "format", {}).get("type") == "custom":  # its own transform must run
            yield from source
        else:  # as Arrow, so that images are not decoded
            for part in source.with_format("arrow").iter(_ROWS_AT_ONCE):
                yield from _arrow_cells(part, "The dataset")


def parquet_rows(path: Path, name: str) -> Iterator[Row]:
    """The rows of a Parquet file, a part at a time."""
    arrow = import_extra("pyarrow", "data")
    parquet = import_extra("pyarrow.parquet", "data")
    try:
        with parquet.ParquetFile(path) as file:
            # pandas stores an index that counts evenly as a range, and not as a column.
            indexes = (file.schema_arrow.pandas_metadata or {}).get("index_columns", ())
            ranges = [each for each in indexes if isinstance(each, dict) and each["name"]]
            parts = file.iter_batches(_ROWS_AT_ONCE)
            rows = (cells for part in parts for cells in _arrow_cells(part, name))
            for number, cells in enumerate(rows, 1):
                index = {
                    each["name"]: each["start"] + each["step"] * (number - 1) for each in ranges
                }
                yield _row(index | plain_cell(cells), number)
    except (arrow.ArrowException, OSError) as error:
        raise InvalidInput(f"{name} is not a Parquet file that can be read: {error}") from None


def plain_cell(cell: Any) -> Any:
    """A cell in Python's own types. Every kind of missing value is None, and an array is a list.

    A whole number is an integer, since pandas turns a column of them into floats if one is missing.
    """
    if isinstance(cell, str | bytes | None):
        return cell
    if hasattr(cell, "tolist"):
        unit = _TIMES.get(getattr(getattr(cell, "dtype", None), "kind", ""))
        cell = (cell.astype(unit) if unit else cell).tolist()
    if isinstance(cell, float | Decimal) and not math.isfinite(cell):
        return None if math.isnan(cell) else str(cell)
    if isinstance(cell, float):
        return int(cell) if cell.is_integer() and abs(cell) <= _EXACT else cell
    if isinstance(cell, list | tuple):
        return [*map(plain_cell, cell)]
    if isinstance(cell, dict):
        if cell.keys() == {"bytes", "path"}:  # how a dataset holds an image
            return cell["bytes"] or cell["path"]
        return {str(name): plain_cell(each) for name, each in cell.items()}
    kind = type(cell).__name__
    if kind in ("NAType", "NaTType"):
        return None
    return str(cell) if kind in _AS_TEXT else cell


def _row(cells: Any, number: int) -> Row:
    """Bytes that are neither text nor an image are kept as base64, and fail a row that reads them."""
    faults = {}
    for column, cell in cells.items() if isinstance(cells, dict) else ():
        if not isinstance(cell, bytes | list | dict):
            continue
        kept = _without_bytes(cell)
        if kept != cell:
            cells[column] = kept
            faults[column] = f"{column}: the cell holds bytes that are neither text nor a picture."
    return Row(cells, origin=f"row {number}", faults=faults or None)


def _without_bytes(cell: Any) -> Any:
    if isinstance(cell, list):
        return [_without_bytes(each) for each in cell]
    if isinstance(cell, dict):
        return {name: _without_bytes(each) for name, each in cell.items()}
    if isinstance(cell, bytes) and not embedded(cell):
        try:
            cell.decode()
        except UnicodeDecodeError:
            return base64.b64encode(cell).decode()
    return cell


def _frame_cells(frame: Any) -> Iterator[dict[str, Any]]:
    single = [name for name, kind in frame.schema.items() if _is_single_precision(kind)]
    for cells in frame.iter_rows(named=True):
        yield cells | {name: _as_written(plain_cell(cells[name])) for name in single}


def _is_single_precision(kind: object) -> bool:
    """Whether a column's type, of Arrow or of narwhals, has floats of 32 bits and no others."""
    words = set(re.findall(r"\w+", str(kind)))
    return bool(words & {"float", "Float32"}) and not words & {"double", "Float64"}


def _as_written(cell: Any) -> Any:
    """A float of 32 bits with no more digits than it has: 1.1, and not 1.100000023841858."""
    if isinstance(cell, list):
        return [_as_written(each) for each in cell]
    if isinstance(cell, dict):
        return {name: _as_written(each) for name, each in cell.items()}
    if not isinstance(cell, float):
        return cell
    for digits in range(6, 10):
        short = float(f"{cell:.{digits}g}")
        if struct.pack("f", short) == struct.pack("f", cell):
            return short
    return cell


def _is_dataset(rows: Any) -> bool:
    return hasattr(rows, "with_format") and hasattr(rows, "features")


def _with_index(rows: Any) -> Any:
    """A pandas index that has a name was a column once, and is mostly the key."""
    levels = getattr(getattr(rows, "index", None), "names", ())
    if not (levels and hasattr(rows, "columns")):
        return rows
    named = [name for name in levels if name is not None and name not in rows.columns]
    return rows.reset_index(named) if named else rows


def _arrow_cells(part: Any, name: str) -> list[dict[str, Any]]:
    columns = part.schema.names
    if len({*columns}) < len(columns):
        raise _repeated_columns(columns, name)
    wanted = [column for column in columns if not column.startswith(_UNNAMED_INDEX)]
    rows: list[dict[str, Any]] = part.select(wanted).to_pylist(maps_as_pydicts="lossy")
    for column in wanted:
        if _is_single_precision(part.schema.field(column).type):
            for row in rows:
                row[column] = _as_written(row[column])
    return rows


def _repeated_columns(columns: list[Any], name: str) -> InvalidInput:
    repeated = Counter(columns).most_common(1)[0][0]
    return InvalidInput(f"{name} has more than one column named {repeated!r}. Rename or drop one.")
