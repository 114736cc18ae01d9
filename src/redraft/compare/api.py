"""Reads a comparison's batch: as figures, and as drafts side by side."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator, Callable, Iterator
from pathlib import Path
from typing import Any

from redraft.batches.models import BatchStatus
from redraft.batches.store import BatchStore
from redraft.compare.candidates import Setup
from redraft.compare.outcomes import ComparedRow, compared
from redraft.compare.report import Comparison, ComparisonBuilder
from redraft.core.errors import Conflict
from redraft.core.record import Record
from redraft.files.export import TABLES, SheetStyle, check_target, write_table
from redraft.files.export_cells import for_a_sheet
from redraft.files.replacing import replacing
from redraft.files.result_table import as_cell
from redraft.files.rows import JSON_LINES
from redraft.storage.store import Store

FORMATS = (*JSON_LINES, *TABLES)
_AT_ONCE = 100


class ComparisonReader:
    """One pass through a comparison's rows, which keeps only their ids."""

    def __init__(self, store: Store, batch: BatchStatus, setup: Setup) -> None:
        self.setup = setup
        self._store, self._batch = store, batch
        self._builder = ComparisonBuilder(batch, setup)
        self._ids: list[list[str]] = [[], [], []]

    @classmethod
    async def read(
        cls, store: Store, batch: BatchStatus, parts: Callable[[], AsyncIterator[list[Record]]]
    ) -> ComparisonReader:
        """Raises `Conflict` for any other batch."""
        stored = (await store.of(BatchStore).fields(batch.id)).get("comparison")
        if stored is None:
            raise Conflict(f"The batch {batch.name!r} is no comparison.")
        reader = cls(store, batch, Setup.model_validate_json(stored))
        async for records in parts():
            for row in await compared(store, reader.setup, records):
                reader._builder.add(row)
                reader._ids[row.agreement].append(row.id)
        return reader

    async def comparison(self, drafts: int, start: int) -> Comparison:
        """The figures, with the drafts of some rows."""
        made = self._builder.finish()
        made.drafts = await self.rows(start, drafts)
        return made

    async def rows(self, start: int, limit: int) -> list[ComparedRow]:
        """Some rows, of an order that has those first whose verdicts differ, and then those whose texts do."""
        ids: list[str] = []
        for group in self._ids:
            ids += group[start : start + limit - len(ids)]
            start = max(0, start - len(group))
        return await compared(self._store, self.setup, await self._store.sessions.read_many(ids))

    async def export(self, path: Path) -> int:
        """Write all rows in that order, and give their number."""
        check_target(path, self._batch.source, FORMATS)
        loop = asyncio.get_running_loop()

        def rows() -> Iterator[ComparedRow]:
            for start in range(0, sum(map(len, self._ids)), _AT_ONCE):
                yield from asyncio.run_coroutine_threadsafe(
                    self.rows(start, _AT_ONCE), loop
                ).result()

        return await asyncio.to_thread(self._write, rows(), path)

    def _write(self, rows: Iterator[ComparedRow], path: Path) -> int:
        labels = [each.label for each in self.setup.candidates]
        if path.suffix.lower() in TABLES:
            table = for_a_sheet(self._table(rows), numerals=0, split=path.suffix.lower() == ".xlsx")
            first = len(self._batch.columns)
            return write_table(
                table, path, SheetStyle("comparison", range(first, first + len(labels)))
            )
        count = 0
        with replacing(path) as file:
            for row in rows:
                count += 1
                file.write(f"{row.model_dump_json()}\n".encode())
        return count

    def _table(self, rows: Iterator[ComparedRow]) -> Iterator[list[Any]]:
        columns, labels = self._batch.columns, [each.label for each in self.setup.candidates]
        verdicts = ["passed", *(["right"] if self.setup.gold else []), "why"]
        yield [*columns.values(), *labels, *(f"{e}: {name}" for name in verdicts for e in labels)]
        for row in rows:
            cells = [row.input.get(column) for column in columns]
            for name in ("output", *verdicts):
                cells += [getattr(each, name) for each in row.drafts.values()]
            yield [*map(as_cell, cells)]
