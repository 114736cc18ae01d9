"""The pages on sessions: the list, the search, and one session with the grounds for its verdict."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator
from typing import Any

from fastapi import APIRouter, Request, Response

from redraft.client.asynchronous import AsyncClient
from redraft.client.for_user import UserClient
from redraft.core.fleet import INTERNAL_JOB
from redraft.core.result import Event, Result
from redraft.core.status import DECIDABLE, Status
from redraft.history.models import HistoryEntry, Kind
from redraft.jobs.requests import MAX_PAGE
from redraft.review.inbox import waits_for_person
from redraft.web.access import Api, needs
from redraft.web.api.bodies import Id
from redraft.web.console.rendering import any_trouble, back_to, page, stops_all_work, url
from redraft.web.console.review_form import Refusal, ReviewForm
from redraft.web.console.staleness import Seen, check_unchanged

router = APIRouter()

_ATTEMPTS_SHOWN, _MOST_PAGES = 60, 10


@router.get("/sessions")
@needs("viewer")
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
@needs("viewer")
async def find(request: Request, client: Api, q: str) -> Response:
    """The sessions and batches that have a text in them. If there is only one, its own page."""
    q = q.strip()
    results, batches = await asyncio.gather(client.search(q), client.batches(limit=MAX_PAGE))
    named = [
        each for each in batches if q and (q == each.id or q.casefold() in each.name.casefold())
    ]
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
        all_batches=batches,
    )


@router.get("/sessions/{id}")
@needs("viewer")
async def session(request: Request, id: Id, client: Api, draft: str = "") -> Response:
    """One session, attempt by attempt."""
    return await session_page(request, client, id, draft)


async def session_page(
    request: Request,
    client: UserClient,
    id: str,
    pick: object,
    refusal: Refusal | None = None,
) -> Response:
    """The page of one session, with a form if a person can decide on it."""
    handle, result = client.session(id), await client.get(id)
    log, messages = await asyncio.gather(handle.log(), handle.messages())
    is_own = result.job.startswith(INTERNAL_JOB)
    has_form = waits_for_person(result) or (result.status in DECIDABLE and not is_own)
    has_form = has_form and client.user.may("reviewer") and not result.audit
    rules = await client.draft_rules(result)
    return await page(
        request,
        "session.html",
        refusal.status if refusal else 200,
        here=url(f"/sessions/{id}", draft=pick),
        batch=result.batch,
        concerns=any_trouble if result.batch and not result.done else stops_all_work,
        result=result,
        form=ReviewForm.of(result, rules, pick) if has_form else None,
        is_open=bool(pick or refusal),
        refusal=refusal,
        checks=rules.checks if rules else (),
        written=await _entries_by_attempt(client, result),
        steps=_steps(log.events),
        messages=messages,
    )


@router.post("/sessions/{id}/cancel")
@needs("editor")
async def cancel(id: Id, client: Api, seen: Seen = "") -> Response:
    """Cancel a session."""
    check_unchanged(seen, (await client.get(id)).revision, "The session")
    await client.cancel(id)
    return back_to(f"/sessions/{id}")


@router.post("/sessions/redeliver")
@needs("editor")
async def redeliver_late(client: Api) -> Response:
    """Send every result again that is behind or undelivered."""
    await client.redeliver()
    return back_to("/")


@router.post("/sessions/{id}/redeliver")
@needs("editor")
async def redeliver(id: Id, client: Api) -> Response:
    """Send one result again."""
    await client.redeliver(id)
    return back_to(f"/sessions/{id}")


async def _entries_by_attempt(client: AsyncClient, result: Result) -> dict[int, list[HistoryEntry]]:
    """By its number, the entry of each attempt's draft, and then those of its calls that have a prompt."""
    wanted = {(each.number, each.digest) for each in result.attempts[-_ATTEMPTS_SHOWN:]}
    found: dict[int, list[HistoryEntry]] = {}
    entries: list[HistoryEntry] = []
    async for entry in _newest_entries(client, result.session_id):
        if entry.kind == "draft":
            if not wanted:
                break
            entries = [entry]
            if entry.attempt and (entry.attempt, entry.digest or "") in wanted:
                wanted.remove((entry.attempt, entry.digest or ""))
                found[entry.attempt] = entries
        elif entries and entry.prompt and entry.attempt == entries[0].attempt:
            entries.insert(1, entry)
    return found


async def _newest_entries(client: AsyncClient, id: str) -> AsyncIterator[HistoryEntry]:
    """A session's calls and drafts."""
    after = None
    for _ in range(_MOST_PAGES):
        kinds: list[Kind] = ["call", "draft"]
        found = await client.history(id, kind=kinds, after=after, limit=200, newest_first=True)
        for entry in found.items:
            yield entry
        after = found.cursor
        if after is None:
            return


def _steps(events: list[Event]) -> list[dict[str, Any]]:
    steps: dict[tuple[Any, ...], dict[str, Any]] = {}
    for event in events:
        if event.type != "step":
            continue
        step = steps.setdefault((event.attempt, event.phase, event.name), {"began": event.at})
        step |= {"event": event, "seconds": (event.at - step["began"]).total_seconds()}
    return list(steps.values())
