"""The pages on sessions: the list, the search, and one session with the grounds for its verdict."""

from __future__ import annotations

import asyncio
from typing import Any

from fastapi import APIRouter, Request, Response

from redraft.client.asynchronous import AsyncClient
from redraft.core.fleet import INTERNAL_JOB
from redraft.core.result import Event
from redraft.core.status import DECIDABLE, Status
from redraft.jobs.requests import MAX_PAGE
from redraft.review.inbox import waits_for_person
from redraft.web.api.bodies import Api, Id
from redraft.web.console.rendering import any_trouble, back_to, page, stops_all_work, url
from redraft.web.console.review_form import Refusal, ReviewForm
from redraft.web.console.sign_in import person

router = APIRouter()


@router.get("/sessions")
async def sessions(
    request: Request,
    client: Api,
    status: str = "",
    job: str = "",
    delivery: str = "",
    cursor: str = "",
) -> Response:
    """A page of sessions, newest first."""
    found = await client.list(
        status=status or None,
        job=job.strip() or None,
        delivery=delivery or None,
        cursor=cursor or None,
    )
    return await page(
        request,
        "sessions.html",
        results=found.items,
        more=found.cursor
        and url("/sessions", status=status, job=job, delivery=delivery, cursor=found.cursor),
        wanted=status,
        job=job,
        delivery=delivery,
        statuses=list(Status),
    )


@router.get("/find")
async def find(request: Request, client: Api, q: str) -> Response:
    """The sessions and batches that a text names. If there is only one, its own page."""
    results, batches = await asyncio.gather(
        client.find(q := q.strip()), client.batches(limit=MAX_PAGE)
    )
    named = [
        each for each in batches if q and (q == each.id or q.casefold() in each.name.casefold())
    ]
    named = [each for each in named if not results or len(q) > 3]
    if len(results) + len(named) == 1:
        return back_to(
            f"/sessions/{results[0].session_id}" if results else f"/batches/{named[0].id}"
        )
    return await page(
        request,
        "found.html",
        200 if results or named else 404,
        concerns=stops_all_work,
        q=q,
        results=results,
        batches=named,
        names={each.id: each.name for each in batches},
    )


@router.get("/sessions/{id}")
async def session(request: Request, id: Id, client: Api, draft: str = "") -> Response:
    """One session, attempt by attempt."""
    return await session_page(request, client, id, draft)


async def session_page(
    request: Request,
    client: AsyncClient,
    id: str,
    pick: object,
    refusal: Refusal | None = None,
) -> Response:
    """The page of one session, with a form if a person can decide on it."""
    handle = client.session(id)
    result = await handle.get()
    log, messages = await asyncio.gather(handle.log(), handle.messages())
    is_own = result.job.startswith(INTERNAL_JOB)
    has_form = waits_for_person(result) or (result.status in DECIDABLE and not is_own)
    return await page(
        request,
        "session.html",
        refusal.status if refusal else 200,
        here=url(f"/sessions/{id}", draft=pick),
        batch=result.batch,
        concerns=any_trouble if result.batch and not result.done else stops_all_work,
        result=result,
        form=await ReviewForm.of(client, result, pick) if has_form and not result.audit else None,
        is_open=bool(pick or refusal),
        refusal=refusal,
        name=person(request, refusal.by if refusal else None),
        steps=_steps(log.events),
        messages=messages,
    )


@router.post("/sessions/{id}/cancel")
async def cancel(id: Id, client: Api) -> Response:
    """Cancel a session."""
    await client.cancel(id)
    return back_to(f"/sessions/{id}")


@router.post("/sessions/redeliver")
async def redeliver_late(client: Api) -> Response:
    """Send every result again that is behind or undelivered."""
    await client.redeliver()
    return back_to("/")


@router.post("/sessions/{id}/redeliver")
async def redeliver(id: Id, client: Api) -> Response:
    """Send one result again."""
    await client.redeliver(id)
    return back_to(f"/sessions/{id}")


def _steps(events: list[Event]) -> list[dict[str, Any]]:
    steps: dict[tuple[Any, ...], dict[str, Any]] = {}
    for event in (event for event in events if event.type == "step"):
        step = steps.setdefault((event.attempt, event.phase, event.name), {"began": event.at})
        step |= {"event": event, "seconds": (event.at - step["began"]).total_seconds()}
    return list(steps.values())
