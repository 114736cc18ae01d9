"""The pages on batches, and what an operator's buttons do to one."""

from __future__ import annotations

import asyncio
from typing import Annotated, Literal

from fastapi import APIRouter, Form, Query, Request, Response

from redraft.client.asynchronous import AsyncClient
from redraft.client.batches import AsyncBatch
from redraft.core.errors import InvalidInput
from redraft.review.audit import WANTED_SHARE
from redraft.uploads.api import Uploads
from redraft.web.access import Api, needs
from redraft.web.api.bodies import Id
from redraft.web.console.rendering import any_trouble, back_to, page, url
from redraft.web.console.staleness import Seen, check_unchanged, of_batch
from redraft.web.downloads import download, file_stem

router = APIRouter()

_MOST_FILTERED_LIVE, _ROWS_ON_A_PAGE = 20_000, 25


@router.get("/batches")
@needs("viewer")
async def batches(request: Request, client: Api) -> Response:
    """The most recent batches."""
    return await page(
        request,
        "batches.html",
        here="/batches",
        concerns=lambda each: not each.schedule,
        batches=await client.batches(limit=200),
    )


@router.get("/batches/{id}")
@needs("viewer")
async def batch(
    request: Request, id: Id, client: Api, cursor: str = "", status: str = "", below: str = ""
) -> Response:
    """One batch, with a page of its rows. `status` may name several, with commas."""
    handle, wanted = client.batch(id), {"status": status, "below": below}
    found, rows = await asyncio.gather(
        handle.status(),
        handle.page(
            limit=_ROWS_ON_A_PAGE,
            cursor=cursor or None,
            status=_statuses(status),
            below=_score(below),
        ),
    )
    path = f"/batches/{found.id}"
    is_cheap = not (status or below) or found.rows <= _MOST_FILTERED_LIVE
    return await page(
        request,
        "batch.html",
        here=url(path, **wanted, cursor=cursor) if is_cheap else None,
        batch=found.id,
        concerns=any_trouble,
        shown=found,
        upload=await Uploads(client).latest_of(found.id) if client.user.may("editor") else None,
        rows=rows,
        wanted=wanted,
        first=cursor and url(path, **wanted),
        more=rows.cursor and url(path, **wanted, cursor=rows.cursor),
    )


@router.get("/batches/{id}/report")
@needs("viewer")
async def report(
    request: Request,
    id: Id,
    client: Api,
    what_if: str = "",
    wanted: Annotated[float, Query(gt=0, lt=100)] = 100 * WANTED_SHARE,
) -> Response:
    """A batch's report. It reads every row, which the live page must not do every two seconds."""
    cases = [each for each in what_if.split(";")[:10] if each.strip()]
    handle = client.batch(id)
    mistake = None
    try:
        made = await handle.report(what_if=cases, wanted=wanted / 100)
    except InvalidInput as error:
        made = await handle.report(wanted=wanted / 100)
        mistake = str(error)
    return await page(
        request,
        "batch_report.html",
        422 if mistake else 200,
        batch=handle.id,
        report=made,
        what_if=what_if,
        wanted=wanted,
        mistake=mistake,
    )


@router.get("/batches/{id}/comparison")
@needs("viewer")
async def comparison(
    request: Request, id: Id, client: Api, start: Annotated[int, Query(ge=0)] = 0
) -> Response:
    """A comparison's figures, and a page of its drafts side by side."""
    handle = client.batch(id)
    made = await handle.comparison(drafts=_ROWS_ON_A_PAGE, start=start)
    following = start + _ROWS_ON_A_PAGE
    return await page(
        request,
        "batch_comparison.html",
        batch=handle.id,
        comparison=made,
        start=start,
        more=following if following < made.rows else None,
    )


@router.get("/batches/{id}/export")
@needs("viewer")
async def export(id: Id, client: Api, format: Literal["csv", "xlsx", "jsonl"]) -> Response:
    """Every row as a file. Unlike the API's route, this one shows an error as a page."""
    handle = client.batch(id)
    return await download(
        handle.export, f"{file_stem((await handle.status()).name)}-results.{format}"
    )


@router.post("/batches/{id}/steer")
@needs("editor")
async def steer(
    id: Id,
    client: Api,
    action: Annotated[Literal["pause", "resume", "cancel"], Form()],
    budget_tokens: Annotated[int | None, Form()] = None,
    budget_cost: Annotated[float | None, Form()] = None,
    seen: Seen = "",
) -> Response:
    """Pause, resume or cancel a batch."""
    handle = await _as_seen(client, id, seen)
    if action == "resume":
        await handle.resume(budget_tokens=budget_tokens, budget_cost=budget_cost)
    else:
        await getattr(handle, action)()
    return back_to(f"/batches/{id}")


@router.post("/batches/{id}/rerun")
@needs("editor")
async def rerun(
    id: Id,
    client: Api,
    which: Annotated[Literal["ticked", "matching"], Form()] = "matching",
    row: Annotated[list[str] | None, Form()] = None,
    status: Annotated[str, Form()] = "",
    below: Annotated[str, Form()] = "",
    seen: Seen = "",
    revision: Seen = "",
) -> Response:
    """Give another round to the rows that were ticked, or to all that match a filter."""
    handle = await _as_seen(client, id, seen)
    if revision and row:  # from the page of that one row
        check_unchanged(revision, (await client.get(row[0])).revision, "The row")
    if which == "ticked":
        rows = await handle.reprocess(session_ids=row, keep_paused=True) if row else 0
    else:
        rows = await handle.reprocess(
            status=_statuses(status), below=_score(below), keep_paused=True
        )
    return back_to(url(f"/batches/{id}", did="rerun" if rows else "no_rerun", rows=rows))


@router.post("/batches/{id}/audit")
@needs("reviewer")
async def audit(
    id: Id, client: Api, sample: Annotated[int, Form()] = 50, seen: Seen = ""
) -> Response:
    """Send a random sample of the rows to the inbox."""
    rows = await (await _as_seen(client, id, seen)).audit(sample)
    if not rows:
        return back_to(url(f"/batches/{id}/report", did="no_audit"))
    return back_to(url("/inbox", batch=id, did="audit", rows=rows))


async def _as_seen(client: AsyncClient, id: str, seen: str) -> AsyncBatch:
    handle = client.batch(id)
    check_unchanged(seen, of_batch(await handle.status()), "The batch")
    return handle


def _statuses(given: str) -> list[str]:
    return [each for each in given.split(",") if each]


def _score(given: str) -> float | None:
    try:
        return float(given) if given else None
    except ValueError:
        raise InvalidInput(f"The score must be a number from 0 to 1, not {given!r}.") from None
