"""Reads a sheet of a workbook as a grid of text cells."""

from __future__ import annotations

import json
from collections.abc import Collection, Generator
from pathlib import Path

from redraft.child_process import start_python
from redraft.core.errors import InvalidInput, import_extra
from redraft.files.grid import Cell, GridRow


def sheet_grid(
    path: Path,
    name: str,
    notes: list[str],
    sheet: str | None,
    usual: str | None,
    columns: Collection[str],
) -> Generator[GridRow, None, None]:
    """The rows of the named sheet, else of the `usual` one, else of the one with these `columns`."""
    import_extra("python_calamine", "xlsx")
    from redraft.files import sheet_reader  # only a workbook needs its zip and XML libraries

    arguments = (str(path), sheet or "", usual or "", *columns)
    with start_python("-m", sheet_reader.__name__, *arguments) as reader:
        try:
            for line in reader.stdout or ():
                if not line.endswith(b"\n"):
                    break
                match json.loads(line):
                    case {"error": error}:
                        raise InvalidInput(f"{name} {error}")
                    case {"note": note}:
                        notes.append(f"{name} {note}")
                    case origin, cells, _, richer:
                        yield GridRow(
                            origin, cells, None, {int(at): Cell(*c) for at, c in richer.items()}
                        )
            if reader.wait():
                raise InvalidInput(
                    f"{name} cannot be read within {sheet_reader.MOST_MEMORY >> 20:,} MB of memory and "
                    f"{sheet_reader.MOST_SECONDS} s. Delete any stray cell far from the table, or save it as CSV."
                )
        finally:
            reader.kill()
