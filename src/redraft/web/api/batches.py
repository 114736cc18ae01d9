"""The API's routes for batches. `{id}` is a batch's id, or its name if that is a plain word."""

from __future__ import annotations

from contextlib import suppress
from functools import partial
from typing import Annotated, Any, Literal

from fastapi import APIRouter, Header, Query, Response
from fastapi.responses import StreamingResponse
from pydantic import BaseModel

from redraft.batches.models import BatchStatus, Submitted
from redraft.batches.sample import Projection
from redraft.builtin.jobs import BUILT_IN
from redraft.compare.report import Comparison
from redraft.core.errors import NotFound
from redraft.core.policy import Share
from redraft.core.result import Page, Result
from redraft.core.status import Status
from redraft.jobs.job_file import pipeline_of
from redraft.reports.report import Report
from redraft.review.audit import WANTED_SHARE
from redraft.web.access import Api, needs
from redraft.web.api import bodies
from redraft.web.api.bodies import Id, Limit, Timeout
from redraft.web.api.sessions import key_of
from redraft.web.downloads import MEDIA_TYPES, download, file_stem

router = APIRouter(prefix="/batches", tags=["batches"])


class Accepted(BaseModel):
    """A batch after a submit, and what the submit did with its rows.

    After a dry run the batch is as it was, or None if it does not exist yet.
    """

    batch: BatchStatus | None
    submitted: Submitted


class Drawn(BaseModel):
    """How many rows have gone to the inbox."""

    drawn: int


@router.post("", status_code=201, responses={200: {"model": Accepted, "description": "A dry run."}})
@needs("editor")
async def submit_batch(
    body: bodies.SubmitBatch,
    client: Api,
    response: Response,
    idempotency_key: Annotated[str | None, Header()] = None,
) -> Accepted:
    """Submit rows as one batch. Under the same name (or Idempotency-Key), only what a change touches runs."""
    given: dict[str, Any] = dict(body) | {"name": key_of(idempotency_key, body.name)}
    # With the job at hand, its free checks run here and the forecast is exact.
    job = BUILT_IN.get(given.pop("job"), body.job)
    rows, stages = given.pop("rows"), given.pop("stages")
    if stages is not None:
        rows = pipeline_of({"stages": stages}, None).rows(rows)
    batch = await client.submit_batch(job, rows, **given)
    if body.dry_run:
        response.status_code, status = 200, None
        with suppress(NotFound):
            status = await batch.status()
        return Accepted(batch=status, submitted=batch.submitted)
    response.headers["Location"] = f"/v1/batches/{batch.id}"
    return Accepted(batch=await batch.status(), submitted=batch.submitted)


@router.get("")
@needs("viewer")
async def list_batches(client: Api, limit: Limit = 50) -> list[BatchStatus]:
    """The most recently submitted batches."""
    return await client.batches(limit=limit)


@router.get("/{id}")
@needs("viewer")
async def batch_status(id: Id, client: Api) -> BatchStatus:
    """A batch's progress and spend."""
    return await client.batch(id).status()


@router.delete("/{id}", status_code=204)
@needs("admin")
async def purge_batch(id: Id, client: Api, force: bool = False) -> None:
    """Delete a batch and its results. One with open rows needs `force`."""
    await client.batch(id).purge(force=force)


@router.get(
    "/{id}/wait", responses={202: {"model": BatchStatus, "description": "Not settled yet."}}
)
@needs("viewer")
async def wait_for_batch(
    id: Id, client: Api, response: Response, timeout: Timeout = 30
) -> BatchStatus:
    """Returns when no row needs a worker, or the batch is paused."""
    try:
        return await client.batch(id).wait(timeout)
    except TimeoutError:
        response.status_code = 202
        return await client.batch(id).status()


@router.post("/{id}/pause")
@needs("editor")
async def pause_batch(id: Id, client: Api) -> BatchStatus:
    """Start no more model calls."""
    return await client.batch(id).pause()


@router.post("/{id}/resume")
@needs("editor")
async def resume_batch(id: Id, client: Api, body: bodies.Terms | None = None) -> BatchStatus:
    """Go on, under new caps if given."""
    return await client.batch(id).resume(**dict(body or {}))


@router.post("/{id}/cancel")
@needs("editor")
async def cancel_batch(id: Id, client: Api) -> BatchStatus:
    """Cancel every open row. Each keeps its best draft."""
    return await client.batch(id).cancel()


@router.post("/{id}/recount")
@needs("editor")
async def recount_batch(id: Id, client: Api) -> BatchStatus:
    """Rebuild the counts from the rows."""
    return await client.batch(id).recount()


@router.post("/{id}/reprocess")
@needs("editor")
async def reprocess_batch(
    id: Id, client: Api, body: bodies.Reprocess | None = None
) -> bodies.Reopened:
    """Give finished rows another round."""
    return bodies.Reopened(reopened=await client.batch(id).reprocess(**dict(body or {})))


@router.post("/{id}/audit")
@needs("reviewer")
async def audit_batch(id: Id, client: Api, body: bodies.Audit | None = None) -> Drawn:
    """Send a random sample of the scored rows to the inbox, with their scores hidden."""
    return Drawn(drawn=await client.batch(id).audit(**dict(body or {})))


@router.get("/{id}/results")
@needs("viewer")
async def batch_results(
    id: Id,
    client: Api,
    limit: Limit = 50,
    cursor: str | None = None,
    status: Annotated[list[Status] | None, Query()] = None,
    below: Share | None = None,
) -> Page[Result]:
    """A page of the rows' results, in input order."""
    await client.batch(id).status()
    return await client.batch(id).page(limit=limit, cursor=cursor, status=status, below=below)


@router.get("/{id}/projection")
@needs("viewer")
async def batch_projection(
    id: Id, client: Api, concurrency: Annotated[int | None, Query(ge=1, le=10**6)] = None
) -> Projection:
    """The rows of the latest `sample`, and the whole input's pass rate, cost and time, with ranges."""
    return await client.batch(id).projection(concurrency=concurrency)


@router.get("/{id}/report")
@needs("viewer")
async def batch_report(
    id: Id,
    client: Api,
    what_if: Annotated[list[str] | None, Query(max_length=10)] = None,
    wanted: Annotated[float, Query(gt=0, lt=1)] = WANTED_SHARE,
) -> Report:
    """What passed and what it cost.

    Each `what_if` is a policy to replay, such as `threshold=0.7,max_attempts=2`. `wanted` is the
    share of passed rows that people should accept, for the threshold that an audit gives.
    """
    return await client.batch(id).report(what_if=what_if or (), wanted=wanted)


@router.get("/{id}/comparison")
@needs("viewer")
async def batch_comparison(
    id: Id,
    client: Api,
    drafts: Annotated[int, Query(ge=0, le=1000)] = 0,
    start: Annotated[int, Query(ge=0)] = 0,
) -> Comparison:
    """How a comparison's candidates did, with the `drafts` of so many rows from `start` on."""
    return await client.batch(id).comparison(drafts=drafts, start=start)


@router.get(
    "/{id}/export",
    response_class=StreamingResponse,
    responses={200: {"content": {kind: {} for kind in MEDIA_TYPES.values()}}},
)
@needs("viewer")
async def export_batch(
    id: Id,
    client: Api,
    format: Literal["jsonl", "csv", "tsv", "xlsx", "parquet"] = "jsonl",
    form: Literal["results", "chat", "pairs"] = "results",
    status: Annotated[list[Status] | None, Query()] = None,
) -> Response:
    """Every row as a file. With `keep_calls`, the other forms are training data, as JSON Lines."""
    batch = client.batch(id)
    return await download(
        partial(batch.export, form=form, status=status),
        f"{file_stem((await batch.status()).name)}-{form}.{format}",
    )
