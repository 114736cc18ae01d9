"""Finds which stored row each row of a submit is, and which stored rows the input no longer has."""

from __future__ import annotations

import json
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import suppress
from functools import partial

from redraft.client.connection import Connection
from redraft.client.row_ids import RowIds
from redraft.client.row_reading import ReadRow
from redraft.session.recipe import Recipe
from redraft.session.record import Record
from redraft.store.batches import Load

_PAGE = 500
_Listing = Callable[[str | None], Awaitable[tuple[list[str], str | None]]]


class RowPlacer:
    """Gives rows their final ids. A row with no key goes by its content, so it needs an `index` first."""

    def __init__(self, connection: Connection, load: Load) -> None:
        self._connection, self._load = connection, load
        self.ids = RowIds()
        self._columns: list[set[str]] | None = None

    @property
    def is_indexed(self) -> bool:
        """Whether `index` has run."""
        return self._columns is not None

    async def index(self, recipe: Recipe, columns: list[set[str]]) -> None:
        """Note the stored rows that have no key, the retired ones too. `columns` tell rows apart."""
        store, self._columns = self._connection.store, columns
        for listing in (self._listed, partial(store.batches.retired, self._load.id)):
            async for record in self._records(listing, lambda id: True):
                with suppress(ValueError, KeyError):
                    if record.job == self._load.job and not record.key:
                        self.ids.note(record, recipe, columns)

    def placed(
        self, row: ReadRow, recipe: Recipe, *, existed: bool, changed: bool
    ) -> ReadRow | None:
        """The row with its final id, or None if that has to wait for the end of the input."""
        if row.key or row.error or not existed:
            id, first = self.ids.take(row.id, row.origin)
            repeated = (
                first
                and row.key
                and f"{row.origin}: the key '{row.key}' was already used at {first}."
            )
            return row._replace(id=id, error=row.error or repeated or "")
        if changed:
            input = json.loads(row.input.json)
            found = self.ids.find_changed(row.origin, input, recipe, self._columns or [])
            return row._replace(id=found or self.ids.take_unused(row.id, row.origin))
        if same := self.ids.find(row.origin, [row.input.fingerprint]):
            return row._replace(id=same)
        self.ids.put_off(row)
        return None

    def left_over(self) -> AsyncIterator[Record]:
        """The batch's rows that no row of this submit has turned out to be."""
        return self._records(self._listed, lambda id: not self.ids.has_given(id))

    async def _listed(self, cursor: str | None) -> tuple[list[str], str | None]:
        return await self._connection.store.batches.rows(self._load.id, cursor, _PAGE)

    async def _records(
        self, listing: _Listing, wanted: Callable[[str], bool]
    ) -> AsyncIterator[Record]:
        cursor, more = None, True
        while more:
            ids, cursor = await listing(cursor)
            more = cursor is not None
            async for part in self._connection.store.sessions.in_parts([*filter(wanted, ids)]):
                for record in part:
                    yield record
