"""Gives each row of a submit its session id.

A row with a key keeps its id whatever changes. One without is known by its content, so after a
change it has to be found again by the part of its content that has stayed.
"""

from __future__ import annotations

import json
import pickle
import sqlite3
from collections.abc import AsyncIterator, Collection, Iterator, Sequence, Set
from contextlib import suppress
from typing import Any

from redraft.batches.rows import ReadRow
from redraft.batches.store import BatchStore, Load
from redraft.core.ids import digest, fingerprint
from redraft.core.job_spec import JobSpec, content_hash
from redraft.core.record import Record
from redraft.core.status import Reason
from redraft.storage.store import Store

_PAGE = 500


class RowIds:
    """The ids that one submit has given out. They are kept in a temporary file, so memory stays flat."""

    def __init__(self) -> None:
        self._db = sqlite3.connect("", check_same_thread=False)
        self._db.execute(
            "CREATE TABLE given (id TEXT PRIMARY KEY, origin TEXT, repeats INT) WITHOUT ROWID"
        )
        self._db.execute("CREATE TABLE stored (trait TEXT, id TEXT, UNIQUE (trait, id))")
        self._db.execute("CREATE INDEX in_order ON stored (trait)")
        self._db.execute("CREATE TABLE counts (trait PRIMARY KEY, count INT) WITHOUT ROWID")
        self._db.execute("CREATE TABLE later (row BLOB)")

    def close(self) -> None:
        """Delete the temporary file."""
        self._db.close()

    def take(self, id: str, origin: str) -> tuple[str, str | None]:
        """The id or, if a row has it already, a numbered one, with where that row stands."""
        if self._give(id, origin):
            return id, None
        first, repeats = self._db.execute(
            "SELECT origin, repeats FROM given WHERE id = ?", (id,)
        ).fetchone()
        repeats += 1
        while not self._give(f"{id}-{repeats}", origin):
            repeats += 1
        self._db.execute("UPDATE given SET repeats = ? WHERE id = ?", (repeats, id))
        return f"{id}-{repeats}", first

    def count(self, trait: str | int) -> int:
        """How many times this has been asked with the same trait, this time included."""
        if self._db.execute("INSERT OR IGNORE INTO counts VALUES (?, 1)", (trait,)).rowcount:
            return 1
        self._db.execute("UPDATE counts SET count = count + 1 WHERE trait = ?", (trait,))
        return int(
            self._db.execute("SELECT count FROM counts WHERE trait = ?", (trait,)).fetchone()[0]
        )

    def note(self, record: Record, spec: JobSpec, columns: Sequence[Set[str]]) -> None:
        """Remember a stored row that has no key, so that its id can be found."""
        if record.reason is Reason.INVALID_INPUT and not record.policy and not record.earlier:
            return  # a bad row has nothing to pass on
        traits = [record.id, record.fingerprint, *_traits(record.input, spec, columns)]
        for each in record.earlier:
            traits += [f"once {trait}" for trait in _traits(each.input, spec, columns)]
        self._db.executemany(
            "INSERT OR IGNORE INTO stored VALUES (?, ?)", [(each, record.id) for each in traits]
        )

    def find_changed(
        self, origin: str, input: Any, spec: JobSpec, columns: Sequence[Set[str]], *, loosely: bool
    ) -> str | None:
        """The id of the stored row that is most like this input, as it is now or as it once was.

        Unless it is matched `loosely`, all its own cells must be the same.
        """
        traits = _traits(input, spec, columns)
        if not loosely:
            traits = [each for each in traits if each.startswith(("cells 0", "content"))]
        return self.find(origin, [*traits, *(f"once {trait}" for trait in traits)])

    def find(self, origin: str, traits: Collection[str]) -> str | None:
        """The id of the first stored row that shares a trait and has not been given out."""
        for trait in traits:
            while found := self._first_with(trait):
                self._db.execute("DELETE FROM stored WHERE rowid = ?", found[:1])
                if self._give(found[1], origin):
                    return found[1]
        return None

    def take_unused(self, id: str, origin: str) -> str:
        """Like `take`, but never the id of a stored row, whose content has changed since it got it."""
        while self._first_with(new := self.take(id, origin)[0]):
            self._db.execute("DELETE FROM given WHERE id = ?", (new,))
            id = digest(id)
        return new

    def has_given(self, id: str) -> bool:
        """Whether a row of this submit has the id."""
        return bool(self._db.execute("SELECT 1 FROM given WHERE id = ?", (id,)).fetchone())

    def put_off(self, row: object) -> None:
        """Keep a changed row until those that have not changed have had their own ids."""
        self._db.execute("INSERT INTO later VALUES (?)", (pickle.dumps(row),))

    def rows_put_off(self) -> Iterator[Any]:
        """Those rows, in the order in which they came."""
        for (stored,) in self._db.execute("SELECT row FROM later ORDER BY rowid"):
            yield pickle.loads(stored)

    def _first_with(self, trait: str) -> tuple[int, str] | None:
        query = "SELECT rowid, id FROM stored WHERE trait = ? ORDER BY rowid LIMIT 1"
        found: tuple[int, str] | None = self._db.execute(query, (trait,)).fetchone()
        return found

    def _give(self, id: str, origin: str) -> bool:
        return bool(
            self._db.execute("INSERT OR IGNORE INTO given VALUES (?, ?, 1)", (id, origin)).rowcount
        )


def _traits(input: Any, spec: JobSpec, columns: Sequence[Set[str]]) -> list[str]:
    """What a changed row with no key is recognised by, the surest first.

    Each of `columns` is a set of its own cells, which tell it even under another template.
    """
    source = spec.source_of(input)
    traits = [f"all that is read {source} {spec.checks_of(input)}"]
    for number, names in enumerate(columns if isinstance(input, dict) else ()):
        own = names - {"prompt", "system"}
        cells = {name: input[name] for name in own if input.get(name, "") != ""}
        if cells:
            traits.append(f"cells {number} {fingerprint(json.dumps(cells))}")
    return [f"content {content_hash('', input)}", *traits[:2], f"source {source}", *traits[2:]]


class RowPlacer:
    """Gives rows their final ids. A row with no key goes by its content, so it needs an `index` first."""

    def __init__(self, store: Store, load: Load) -> None:
        self._store, self._load = store, load
        self.ids = RowIds()
        self._columns: list[set[str]] | None = None

    @property
    def is_indexed(self) -> bool:
        """Whether `index` has run."""
        return self._columns is not None

    async def index(self, spec: JobSpec, columns: list[set[str]]) -> None:
        """Note the stored rows that have no key, the retired ones too. `columns` tell rows apart."""
        sessions, self._columns = self._store.sessions, columns
        async for ids in self._stored_ids():
            async for part in sessions.in_parts(ids):
                keyless = [each for each in part if each.job == self._load.job and not each.key]
                latest = dict.fromkeys(each.id for each in keyless)
                for record in await sessions.with_previous(keyless, latest):
                    with suppress(ValueError, KeyError):
                        self.ids.note(record, spec, columns)

    def placed(
        self, row: ReadRow, spec: JobSpec, *, existed: bool, changed: bool
    ) -> ReadRow | None:
        """The row with its final id, or None if that has to wait for the end of the input."""
        if row.key or row.error or not existed:
            id, first = self.ids.take(row.id, row.origin)
            error = row.error
            if first and row.key and not error:
                error = f"{row.origin}: the key '{row.key}' was already used at {first}."
            return row._replace(id=id, error=error)
        if changed:
            input = json.loads(row.input.json)
            found = self.ids.find_changed(
                row.origin, input, spec, self._columns or [], loosely=not self._load.append
            )
            return row._replace(id=found or self.ids.take_unused(row.id, row.origin))
        if same := self.ids.find(row.origin, [row.input.fingerprint]):
            return row._replace(id=same)
        self.ids.put_off(row)
        return None

    async def left_over(self) -> AsyncIterator[list[str]]:
        """The ids of the batch's rows that no row of this submit has turned out to be, in parts."""
        async for ids in self._present_ids():
            yield [id for id in ids if not self.ids.has_given(id)]

    async def _present_ids(self) -> AsyncIterator[list[str]]:
        cursor, more = None, True
        while more:
            ids, cursor = await self._store.of(BatchStore).rows(self._load.id, cursor, _PAGE)
            more = cursor is not None
            yield ids

    async def _stored_ids(self) -> AsyncIterator[list[str]]:
        async for ids in self._present_ids():
            yield ids
        async for part in self._store.sessions.listed(batch_id=self._load.id, counters="retired"):
            yield [each.id for each in part]
