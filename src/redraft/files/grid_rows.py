"""Turns the lines of a grid into rows, and says which lines are none."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from itertools import chain, pairwise

from redraft.core.text import column_name, unix_lines
from redraft.core.validation import clip
from redraft.files.export_cells import as_written, is_export, rejoined
from redraft.files.grid import REACH, Cell, GridRow, header_position
from redraft.files.rows import LONGEST_ROW, Row

_TOTAL = re.compile(
    r"(?P<part>sub[- ]?total|grand total|zwischensumme|sous-total|小計|小计)\W*"
    r"|(totals?|sum|summe|gesamt|gesamtsumme|totale|totaal|total général|итого|合計|合计|总计)\W*",
    re.IGNORECASE,
)
_AMOUNT = re.compile(r"[^\w]*(\d[\d\W]*)?")
_SHOWN_LINES = 10


class GridRows:
    """The rows below a grid's header. `columns` has each field with its header as written.

    `is_text_file` matters for redraft's own exports: only those guard cells with an apostrophe.
    """

    def __init__(
        self,
        grid: Iterable[GridRow],
        has_columns: Callable[[list[str]], bool],
        *,
        is_text_file: bool,
    ) -> None:
        self.columns: dict[str, str] = {}
        self.repeated: dict[str, int] = {}
        """How many columns each repeated name has. The second is the field `name_2`."""
        self._skipped: dict[str, list[str]] = defaultdict(list)
        self._counts: dict[str, int] = defaultdict(int)
        lines, top, size = filter(_is_filled, grid), [], 0
        for line in lines:
            top.append(line)
            size += sum(map(len, line.cells))
            if len(top) == REACH or size > LONGEST_ROW:
                break
        at = header_position(top, has_columns) if top else 0
        if top and top[0].error and not has_columns(top[at].cells):
            at = 0  # most likely it is the header that cannot be read
        self.header = top[at] if top else GridRow("", [])
        for line in top[:at]:
            self._skip(line, f"above the header in {self.header.origin}")
        self._lines = chain(top[at + 1 :], lines)
        self._is_export = is_export(self.header.cells)
        self._is_guarded = self._is_export and is_text_file
        headers = self.header.cells
        if self._is_guarded:
            headers = [as_written(header) for header in headers]
        self._fields = self._named(headers)

    def __iter__(self) -> Iterator[Row]:
        for line, following in pairwise(chain(self._lines, [None])):
            assert line
            if why := self._why_no_row(line, is_last=following is None):
                self._skip(line, why)
            else:
                yield self._row(line)

    @property
    def skipped(self) -> list[str]:
        """The lines so far that were no rows, as the end of a sentence for each cause."""
        sentences = []
        for why, origins in self._skipped.items():
            lines, more = ", ".join(origins), self._counts[why] - len(origins)
            if more:
                lines += f" and {more:,} more"
            sentences.append(f"{lines}, {why}")
        return sentences

    def _skip(self, line: GridRow, why: str) -> None:
        self._counts[why] += 1
        if self._counts[why] <= _SHOWN_LINES:
            first = next(filter(str.strip, line.cells), "")
            self._skipped[why].append(f"{line.origin} ({clip(first.strip(), 30)!r})")

    def _named(self, headers: list[str]) -> list[str]:
        given = [*map(column_name, headers)]
        fields, taken = [], {*given}
        for field, header in zip(given, map(str.strip, headers), strict=True):
            if field in self.columns:
                number = self.repeated[field] = self.repeated.get(field, 1) + 1
                while f"{field}_{number}" in taken:
                    number += 1
                field, header = f"{field}_{number}", f"{header} {number}"
                taken.add(field)
            fields.append(field)
            if field:
                self.columns[field] = header
        if self._is_export:
            self.columns = rejoined(self.columns, lambda first, _: first)
        return fields

    def _why_no_row(self, line: GridRow, *, is_last: bool) -> str | None:
        if line.cells == self.header.cells:
            return "as a repeat of the header"
        label = next(filter(str.strip, line.cells), "")
        total = _TOTAL.fullmatch(label.strip())
        if not (total or line.richer):
            return None
        others = [cell for cell in line.cells if cell.strip()][1:]
        if (
            total
            and (is_last or total["part"])
            and (others or line.richer)
            and all(map(_AMOUNT.fullmatch, others))
        ):
            return "as a line of totals"
        spans = len(line.richer) >= len(self.columns) - 1 > 0 and line.cells[0]
        if spans and not others and all(cell.value == label for cell in line.richer.values()):
            return "as a heading across the table"
        return None

    def _row(self, line: GridRow) -> Row:
        fields, error, richer = self._fields, line.error, line.richer
        if any(cell.strip() for cell in line.cells[len(fields) :]):
            error = (
                f"it has {len(line.cells)} cells and the header has {len(fields)}. "
                "Put quotes around a cell that holds the separator."
            )
        if self._is_guarded:
            richer = dict(richer)
            for at, cell in enumerate(line.cells):
                text = as_written(cell)
                if text != cell:
                    richer[at] = Cell(text, text)
        row = Row(self._by_field(line.cells), origin=line.origin, error=error)
        if not richer:
            return row
        named = {fields[at]: cell for at, cell in richer.items() if at < len(fields) and fields[at]}
        return replace(
            row,
            input=self._by_field(
                [richer[at].shown if at in richer else cell for at, cell in enumerate(line.cells)]
            ),
            values={field: cell.value for field, cell in named.items() if cell.value != cell.shown},
            faults={
                field: f"{field}: the cell {cell.fault}."
                for field, cell in named.items()
                if cell.fault
            },
            unformatted=row,
        )

    def _by_field(self, cells: list[str]) -> dict[str, str]:
        fields, cells = self._fields, [*map(unix_lines, cells)]
        values = {
            field: cells[i] if i < len(cells) else "" for i, field in enumerate(fields) if field
        }
        for position, (field, cell) in enumerate(zip(fields, cells, strict=False), 1):
            if not field and cell.strip():  # such as the index column that pandas writes
                values[f"column_{position}"] = cell
                self.columns.setdefault(f"column_{position}", f"column {position}")
        return rejoined(values, str.__add__) if self._is_export else values


def _is_filled(line: GridRow) -> bool:
    """A code fence counts as empty: it comes along when a table is copied from a chat."""
    text = "".join(line.cells).strip(" \t\r\n\xa0\x1a")
    has_fault = line.error or any(cell.fault for cell in line.richer.values())
    return bool(has_fault or (text and not re.fullmatch(r"```\w*", text)))
