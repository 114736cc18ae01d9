"""Names the batch of an `app.map` that was given no name, so that running it again resumes it."""

from __future__ import annotations

import json
from collections.abc import Iterable
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from redraft.batches.store import BatchStore
from redraft.core.errors import InvalidInput
from redraft.core.ids import digest
from redraft.core.job_spec import JobSpec
from redraft.core.validation import encode
from redraft.files.rows import Row

if TYPE_CHECKING:
    from redraft.storage.connection import Connection

_BATCHES_LOOKED_AT, _ROWS_LOOKED_AT = 200, 50


def sources_of(rows: Iterable[Any], spec: JobSpec) -> set[str]:
    """A hash of what each row's drafts are generated from."""
    found = set()
    for row in rows:
        with suppress(InvalidInput):  # the submit says what is wrong with it
            stored = encode(row.input if isinstance(row, Row) else row, "The row", 2**40)
            found.add(spec.source_of(json.loads(stored)))
    return found


async def usual_name(connection: Connection, job: str, spec: JobSpec, sources: set[str]) -> str:
    """The name of the job's batch that these rows are an edit of, or else a new one.

    The job's name alone would let a test set take the place of a training set. A hash of the rows
    alone would pay for all of them again after one had been added.
    """
    store, prefix = connection.store, f"{job}-rows-"
    own = prefix + digest("".join(sorted(sources)), 4)
    recent = [
        each for each in await store.of(BatchStore).recent(_BATCHES_LOOKED_AT) if each.job == job
    ]
    best, most = own, 0.0
    for batch in (each for each in recent if each.name.startswith(prefix)):
        ids, _ = await store.of(BatchStore).rows(batch.id, None, _ROWS_LOOKED_AT)
        records = await store.sessions.read_many(ids)
        shared = 0
        for record in records:
            with suppress(ValueError, KeyError):
                shared += spec.source_of(record.input) in sources
        share = shared / max(1, len(records))
        if share >= 0.5 and share * batch.rows > most:
            best, most = batch.name, share * batch.rows
    return best
