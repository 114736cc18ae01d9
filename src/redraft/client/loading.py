"""Sends a batch's rows to Redis a chunk at a time, so that memory stays flat."""

from __future__ import annotations

import json
import sys
from collections.abc import AsyncIterator, Iterable, Mapping
from dataclasses import replace
from typing import Any

from redraft.client.batches import AsyncBatch, batch_id
from redraft.client.connection import Connection
from redraft.client.requests import AnyJob, name_of, queue_of
from redraft.client.row_slips import RowSlips
from redraft.errors import InvalidInput
from redraft.session.batch import BatchOptions, Submitted
from redraft.session.checks import BUILT_IN_JOBS, input_format, with_text_as_data
from redraft.session.fleet import PRIVATE_QUEUE
from redraft.session.formats import format_of
from redraft.session.identity import fingerprint, random_id, row_id
from redraft.session.limits import check_key, clip, encode
from redraft.session.policy import check_overrides, overrides_format
from redraft.store.batches import Load, StoredRow
from redraft.tables.columns import column_name
from redraft.tables.rows import Row, Table
from redraft.telemetry import submit_span

_CHUNK_ROWS, _CHUNK_BYTES = 500, 2 * 1024 * 1024
_MOST_COLUMNS, _MOST_PROBLEMS = 1000, 100


class Loader:
    """Takes one submit's rows, gives each its id, and sends them in chunks.

    Nothing is written until the first chunk is full, so a file that cannot be read does no harm.
    """

    def __init__(
        self, connection: Connection, job: AnyJob, rows: Any, options: BatchOptions
    ) -> None:
        if isinstance(rows, str | bytes | Mapping):
            raise InvalidInput(
                "rows must be an iterable of inputs. For a file, use read_rows(path)."
            )
        self._connection, self._job, self._source = connection, job, rows
        self._path = rows.path if isinstance(rows, Table) else None
        name = options.name or (rows.name if isinstance(rows, Table) else None)
        self._name = check_key(name or f"batch-{random_id(4)}", "batch name")
        self._id = batch_id(connection.settings, self._name)
        self._key = options.key and column_name(options.key)
        self._job_name, self._queue = name_of(job), queue_of(job, options.queue)
        self._options, self._overrides = options, check_overrides(options.policy)
        self._format = max(overrides_format(self._overrides), format_of(options))
        self._slips = RowSlips(rows.templated if isinstance(rows, Table) else ())
        self._opened: tuple[Load, int] | None = None
        self._chunk: list[StoredRow] = []
        self._size = self._sent = 0
        self._columns: dict[str, bool] = {}
        self._started = self._kept = self._changed = self._bad = 0
        self._problems: list[str] = []

    def take(self, item: Any) -> bool:
        """Add a row to the chunk. Says whether the chunk is now full, and should be sent."""
        row = item if isinstance(item, Row) else Row(item)
        origin = row.origin or f"row {self._sent + len(self._chunk) + 1}"
        if self._job_name in BUILT_IN_JOBS and isinstance(row.input, dict):
            self._slips.check(row.input, origin)
            if isinstance(self._source, Table) and self._source.all_text:
                row = replace(
                    row, input=with_text_as_data(row.input), identity=row.identity or row.input
                )
        stored = self._stored(row, origin)
        self._chunk.append(stored)
        self._size += len(stored.input)
        return len(self._chunk) >= _CHUNK_ROWS or self._size >= _CHUNK_BYTES

    async def send(self) -> tuple[Load, int]:
        """Send the rows taken so far, opening the batch first if need be."""
        self._opened = load, epoch = self._opened or await self._open()
        if self._chunk:
            added = await self._connection.store.batches.add(load, epoch, self._sent, self._chunk)
            self._sent += len(self._chunk)
            self._started += added.started
            self._kept += added.kept
            self._changed += added.changed
            self._bad += len(added.problems)
            self._problems += added.problems[: _MOST_PROBLEMS - len(self._problems)]
            self._chunk, self._size = [], 0
        return load, epoch

    async def finish(self) -> AsyncBatch:
        """Send the last rows, seal the batch, and give a handle on it."""
        load, epoch = await self.send()
        await self._connection.store.batches.seal(load, epoch, self._headers())
        submitted = Submitted(
            started=self._started,
            kept=self._kept,
            changed=self._changed,
            bad=self._bad,
            problems=self._problems,
            notes=self._slips.notes,
        )
        return AsyncBatch(self._connection, self._name, submitted)

    async def broken_off(self, error: InvalidInput) -> InvalidInput:
        """Pause a batch whose rows could not be read to their end, and give the error to raise."""
        if self._opened is None:
            return error
        await self._connection.store.batches.pause(self._id)
        return InvalidInput(
            f"{error} The first {self._sent:,} rows are in, and paused. Mend this, and submit again."
        )

    def _headers(self) -> dict[str, str]:
        headers = self._source.columns if isinstance(self._source, Table) else None
        return headers or {column: column for column in self._columns}

    async def _open(self) -> tuple[Load, int]:
        store, job = self._connection.store, self._job
        # The fleet knows best which model it runs. A job at hand speaks only for a queue of its own.
        own = None if isinstance(job, str) else job.recipe(self._connection.settings)
        served_here = own is not None and self._queue.startswith(PRIVATE_QUEUE)
        recipe = own if served_here else await store.fleet.recipe(self._job_name)
        stamp = recipe.stamp(self._overrides) if recipe else None
        with submit_span(self._job_name) as trace:
            load = Load(
                self._id,
                self._name,
                self._path,
                self._job_name,
                self._queue,
                self._overrides,
                stamp,
                trace,
            )
        return load, await store.batches.open(load, self._options, self._headers())

    def _stored(self, row: Row, origin: str) -> StoredRow:
        input, key, error = "null", None, row.error
        try:
            input = encode(row.input, "The row", self._connection.settings.max_bytes)
            key = row.key or self._key_of(
                row.input if isinstance(row.input, dict) else json.loads(input)
            )
            key = key and check_key(key)
        except InvalidInput as problem:
            key, error = None, error or str(problem)
        # Empty cells do not count, so that a new, empty column runs nothing again.
        identity = row.input if row.identity is None else row.identity
        content = fingerprint(input)
        if (
            not error
            and isinstance(identity, dict)
            and (identity != row.input or "" in identity.values())
        ):
            content = fingerprint(encode(_without_gaps(identity), "The row", sys.maxsize))
        # A bad row has an id of its own, so that it does not take the place of a good result.
        kind, name = ("bad", content) if error else ("key", key) if key else ("content", content)
        id = row_id(self._id, self._job_name, kind, name)
        fault = clip(f"{origin}: {error}") if error else ""
        needed = max(self._format, input_format(self._job_name, row.input))
        return StoredRow(id, key or "", input, content, origin, fault, needed)

    def _key_of(self, fields: Any) -> str | None:
        if not isinstance(fields, dict):
            return None
        key = None
        for column, value in fields.items():
            is_key = self._columns.get(column)
            if is_key is None:
                is_key = column_name(str(column)) == self._key
                if len(self._columns) < _MOST_COLUMNS:
                    self._columns[column] = is_key
            if is_key and value is not None:
                if isinstance(value, dict | list):
                    raise InvalidInput(f"{column}: a key must be text or a number.")
                key = str(value).strip()
        return key or None


async def in_turn(rows: Iterable[Any]) -> AsyncIterator[Any]:
    """Plain rows, for an `async for`."""
    for row in rows:
        yield row


def _without_gaps(row: dict[str, Any]) -> dict[str, Any]:
    return {column: cell for column, cell in row.items() if cell != ""}
