"""The console's pages."""

from __future__ import annotations

import asyncio
from typing import Any
from urllib.parse import urlencode

from fastapi import APIRouter, Request, Response
from fastapi.responses import RedirectResponse

from redraft.errors import NotFound
from redraft.report.page import TEMPLATES
from redraft.session.result import Event
from redraft.session.status import Status
from redraft.web.api.bodies import Api, Id
from redraft.web.console.rendering import HERE, page

router = APIRouter()


@router.get("/")
async def overview(request: Request, client: Api) -> Response:
    """The fleet at a glance."""
    fleet, recent, batches = await asyncio.gather(
        client.overview(), client.list(limit=8), client.batches(limit=5)
    )
    return page(request, "overview.html", fleet=fleet, recent=recent.items, batches=batches)


@router.get("/sessions")
async def sessions(
    request: Request, client: Api, status: str = "", job: str = "", cursor: str = ""
) -> Response:
    """A page of sessions, newest first."""
    found = await client.list(status=status or None, job=job or None, cursor=cursor or None)
    more = found.cursor and "?" + urlencode({"status": status, "job": job, "cursor": found.cursor})
    return page(
        request,
        "sessions.html",
        results=found.items,
        more=more,
        wanted=status,
        job=job,
        statuses=list(Status),
    )


@router.get("/find")
async def find(client: Api, q: str) -> Response:
    """Go to the session with this id, this key, or this task id in Flower."""
    for result in await client.find(q := q.strip()):
        return RedirectResponse(f"/sessions/{result.session_id}", 303)
    raise NotFound(f"No session has the id or key {q!r}.")


@router.get("/sessions/{id}")
async def session(request: Request, id: Id, client: Api) -> Response:
    """One session, attempt by attempt."""
    handle = client.session(id)
    result = await handle.get()
    log, messages = await asyncio.gather(handle.log(), handle.messages())
    return page(request, "session.html", result=result, steps=_steps(log.events), messages=messages)


def _steps(events: list[Event]) -> list[dict[str, Any]]:
    steps: dict[tuple[Any, ...], dict[str, Any]] = {}
    for event in (event for event in events if event.type == "step"):
        step = steps.setdefault((event.attempt, event.phase, event.name), {"began": event.at})
        step |= {"event": event, "seconds": (event.at - step["began"]).total_seconds()}
    return list(steps.values())


@router.get("/inbox")
async def inbox(
    request: Request, client: Api, job: str = "", batch: str = "", cursor: str = "", at: int = 0
) -> Response:
    """What waits for a person, with one of them open."""
    found = await client.inbox(
        job=job or None, batch=batch or None, cursor=cursor or None, limit=25
    )
    here = {
        name: value for name, value in (("job", job), ("batch", batch), ("cursor", cursor)) if value
    }
    at = max(0, min(at, len(found) - 1))
    return page(
        request,
        "inbox.html",
        results=found.items,
        at=at,
        filtered=bool(here),
        link=lambda position: "/inbox?" + urlencode(here | {"at": position}),
        more=found.cursor and "/inbox?" + urlencode(here | {"cursor": found.cursor}),
    )


@router.get("/batches")
async def batches(request: Request, client: Api) -> Response:
    """The most recent batches."""
    return page(request, "batches.html", batches=await client.batches(limit=200))


@router.get("/batches/{id}")
async def batch(request: Request, id: Id, client: Api, cursor: str = "") -> Response:
    """One batch, with a page of its rows."""
    handle = client.batch(id)
    status, rows = await asyncio.gather(
        handle.status(), handle.page(limit=25, cursor=cursor or None)
    )
    return page(request, "batch.html", batch=status, rows=rows)


@router.get("/batches/{id}/report")
async def report(request: Request, id: Id, client: Api, what_if: str = "") -> Response:
    """A batch's report. It reads every row, which the live page must not do every two seconds."""
    cases = [case for case in what_if.split(";")[:10] if case.strip()]
    return page(
        request,
        "batch_report.html",
        report=await client.batch(id).report(what_if=cases),
        what_if=what_if,
    )


@router.get("/static/console.css")
async def styles() -> Response:
    """The report's styles and the console's, as one sheet."""
    sheets = (TEMPLATES / "style.css", HERE / "static" / "console.css")
    return Response("".join(sheet.read_text("utf-8") for sheet in sheets), media_type="text/css")


@router.get("/static/console.js")
async def script() -> Response:
    """The console's script."""
    return Response((HERE / "static" / "console.js").read_bytes(), media_type="text/javascript")
