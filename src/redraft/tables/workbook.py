"""Reads a sheet of an xlsx workbook as a grid of text cells."""

from __future__ import annotations

import datetime
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from redraft.errors import InvalidInput, import_extra
from redraft.tables.grid import GridRow


def sheet_grid(
    path: Path, name: str, sheet: str | None, usual: str | None = None
) -> Iterator[GridRow]:
    """The rows of the named sheet, else of the `usual` one, else of the only visible one with data."""
    calamine = import_extra("python_calamine", "xlsx")
    try:
        with path.open("rb") as file:
            book = calamine.CalamineWorkbook.from_filelike(file)
        visible = [
            each.name
            for each in book.sheets_metadata
            if each.visible == calamine.SheetVisibleEnum.Visible
        ]
        if sheet is not None and sheet not in book.sheet_names:
            raise InvalidInput(
                f"{name} has no sheet {sheet!r}. It has: {', '.join(book.sheet_names)}."
            )
        sheet = sheet or (usual if usual in visible else None)
        sheets = [book.get_sheet_by_name(each) for each in ([sheet] if sheet else visible)]
    except calamine.CalamineError as error:
        raise InvalidInput(f"{name} is not a workbook that can be read: {error}.") from None
    filled = [each for each in sheets if each.height]
    if len(filled) > 1:
        names = ", ".join(each.name for each in filled)
        raise InvalidInput(f"{name} has several sheets with data ({names}). Pick one with --sheet.")
    for each in filled:
        for number, row in enumerate(each.iter_rows(), 1):
            yield GridRow(f"row {number}", [*map(_as_shown, row)])


def _as_shown(cell: Any) -> str:
    """As a CSV file of the same sheet would have it."""
    if isinstance(cell, bool):
        return str(cell).upper()
    if isinstance(cell, float):
        return str(int(cell)) if cell.is_integer() and abs(cell) < 1e21 else f"{cell:.15g}"
    if isinstance(cell, datetime.datetime) and cell.time() == datetime.time():
        return cell.date().isoformat()
    return str(cell)
