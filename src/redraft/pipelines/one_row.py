"""One input for a pipeline, which runs as a batch of one row."""

from __future__ import annotations

import json
from collections.abc import Iterator
from typing import Any, NamedTuple

from pydantic import BaseModel

from redraft.batches.loading import load
from redraft.batches.models import batch_id
from redraft.batches.options import BatchOptions
from redraft.batches.store import BatchStore
from redraft.core.errors import Conflict, InvalidInput
from redraft.core.fleet import PIPELINE_JOB
from redraft.core.ids import digest, random_id, row_id
from redraft.core.settings import Settings
from redraft.core.validation import check_key, encode
from redraft.files.frames import plain_cell
from redraft.files.rows import Row, Table
from redraft.jobs.job_file import JobFile
from redraft.jobs.requests import SubmitOptions
from redraft.pipelines.loading import PipelineLoader
from redraft.storage.connection import Connection

_NOT_FOR_PIPELINES = ("delay", "session_id", "plan", "urgent")


class _OneRow(Table):
    name, path = "", None

    def __init__(self, file: JobFile, row: Row) -> None:
        self._row, self.job_file, self.stages = row, file.path, file.stages
        self.columns = {name: name for name in row.input}

    def __iter__(self) -> Iterator[Row]:
        yield self._row


class OneRow(NamedTuple):
    """What to give `submit_batch`, and the id that the row then has."""

    table: Table
    options: dict[str, Any]
    id: str
    is_new: bool


def names_for(settings: Settings, file: JobFile, key: str, tenant: str | None) -> tuple[str, str]:
    """The name of the batch, and the id of its row."""
    name = f"{file.path}#{key[:100]}-{digest(f'{tenant}/{key}', 4)}"
    return name, row_id(batch_id(settings, name), PIPELINE_JOB, "key", key)


async def one_row(
    connection: Connection, file: JobFile, input: Any, options: SubmitOptions
) -> OneRow:
    """Hold an input to the pipeline and to what its key had before, as `submit` does for a job."""
    for name in _NOT_FOR_PIPELINES:
        if options.get(name):
            raise InvalidInput(f"A pipeline takes no {name}.")
    if isinstance(input, BaseModel):
        input = input.model_dump(mode="json")
    if not hasattr(input, "keys"):
        raise InvalidInput("The input of a pipeline must be a dict or a model.")
    given = options.get("key")
    key, tenant = random_id(8) if given is None else check_key(given), options.get("tenant")
    name, id = names_for(connection.settings, file, key, tenant)
    table = _OneRow(file, Row(plain_cell(dict(input)), key, "The input"))
    terms = {"name": name, "policy": options.get("policy"), "tenant": tenant, "fresh": True}
    terms["queue"] = options.get("queue")
    loader = PipelineLoader(connection, table, BatchOptions.of(**terms, dry_run=True))
    _, tried = await load(loader)
    if tried.problems:
        raise InvalidInput(tried.problems[0])
    stored = await connection.store.sessions.read_many([id])
    if stored and options.get("rerun"):
        if not stored[0].status.final:
            raise Conflict(f"The session with key {key!r} is still open. Let it end, then rerun.")
        await connection.store.of(BatchStore).purge(batch_id(connection.settings, name))
        stored = []
    if stored and options.get("on_change") != "restart":
        cells = json.loads(
            encode(next(iter(table)).input, "The input", connection.settings.max_bytes)
        )
        if cells != stored[0].input:
            raise Conflict(
                f'The session with key {key!r} has another input. Use another key, or on_change="restart".'
            )
    return OneRow(table, terms, id, not stored)
