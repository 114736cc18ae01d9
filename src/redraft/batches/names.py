"""Finds the earlier batch of rows that were given no name, so that running them again resumes it."""

from __future__ import annotations

import json
import os
from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from redraft.batches.models import BatchStatus, batch_id
from redraft.batches.store import BatchStore
from redraft.core.errors import InvalidInput
from redraft.core.fleet import PIPELINE_JOB
from redraft.core.ids import digest
from redraft.core.job_spec import JobSpec
from redraft.core.validation import encode
from redraft.files.rows import Row, Table

if TYPE_CHECKING:
    from redraft.storage.connection import Connection

_BATCHES_LOOKED_AT, _ROWS_LOOKED_AT = 200, 50


async def name_for(connection: Connection, job: str, table: Table, tenant: str | None) -> str:
    """The name of a file's batch. It is the file's path for the first job that runs on it.

    Each further job or tenant has its own batch, whose name ends in the job's name or file.
    """
    if not table.name:
        return ""
    if table.stages:
        job = PIPELINE_JOB
    label = job
    if table.job_file:
        label = os.path.relpath(table.job_file, os.path.dirname(table.path or table.job_file))
    if tenant:
        label = f"{label} for {tenant}"
    batches, own = connection.store.of(BatchStore), f"{table.name} ({label})"
    first = await batches.fields(batch_id(connection.settings, table.name))
    if not first:
        return own if await batches.fields(batch_id(connection.settings, own)) else table.name
    file = table.job_file or ""
    is_same_job = first["job"] == job and first.get("job_file", file) == file
    return table.name if is_same_job and first.get("tenant") == tenant else own


async def batches_of_file(
    connection: Connection, source: str, tenant: str | None
) -> list[BatchStatus]:
    """The latest batches with a key that were read from this file, or from one that has been moved."""
    found = []
    for batch in await connection.store.of(BatchStore).recent(_BATCHES_LOOKED_AT):
        if not (batch.key and batch.source) or batch.tenant != tenant:
            continue
        if batch.source == source or not os.path.exists(batch.source):
            found.append(batch)
    return found


def sources_of(rows: Iterable[Any], spec: JobSpec) -> Counter[str]:
    """A hash of what each row's drafts are generated from."""
    found = Counter[str]()
    for row in rows:
        with suppress(InvalidInput):  # the submit says what is wrong with it
            stored = encode(row.input if isinstance(row, Row) else row, "The row", 2**40)
            found[spec.source_of(json.loads(stored))] += 1
    return found


async def usual_name(
    connection: Connection,
    job: str,
    job_file: str,
    spec: JobSpec,
    sources: Counter[str],
    tenant: str | None,
) -> str:
    """The name of the job's batch that these rows are an edit of, or else a new one.

    The job's name alone would let a test set take the place of a training set. A hash of the rows
    alone would pay for all of them again after one had been added.
    """
    store, prefix = connection.store, f"{job}-rows-"
    if tenant:
        prefix = f"{tenant}:{prefix}"
    own = prefix + digest(job_file + "".join(sorted(sources)), 4)
    batches = store.of(BatchStore)
    best, most, count = own, 0.0, sources.total()
    for batch in await batches.recent(_BATCHES_LOOKED_AT):
        if batch.job != job or not batch.name.startswith(prefix):
            continue
        if (await batches.fields(batch.id)).get("job_file", job_file) != job_file:
            continue
        ids, _ = await batches.rows(batch.id, None, _ROWS_LOOKED_AT)
        records = await store.sessions.read_many(ids)
        shared = 0
        for record in records:
            with suppress(ValueError, KeyError):
                if spec.source_of(record.input) in sources:
                    shared += 1
        share = shared / max(1, len(records))
        is_a_small_part = 2 * count < batch.rows
        if share >= 0.5 and not is_a_small_part and share * batch.rows > most:
            best, most = batch.name, share * batch.rows
    return best
