"""The API's routes for sessions and for the people in their loop."""

from __future__ import annotations

from collections.abc import AsyncIterator
from contextlib import suppress
from typing import Annotated, Any, Literal

from fastapi import APIRouter, Depends, Header, HTTPException, Query, Request, Response
from fastapi.sse import EventSourceResponse, ServerSentEvent

from redraft.core.errors import InvalidInput, NotFound, no_session
from redraft.core.result import Event, Page, Result
from redraft.core.status import Status
from redraft.llm.request import Message
from redraft.reports.overview import Overview
from redraft.reports.troubles import Trouble
from redraft.review.inbox import InboxCounts
from redraft.web.access import Api, needs
from redraft.web.api import bodies
from redraft.web.api.bodies import Id, Limit, Timeout

router = APIRouter(tags=["sessions"])

_STILL_OPEN: dict[int | str, dict[str, Any]] = {
    202: {"model": Result, "description": "Not settled yet."}
}


def key_of(header: str | None, body: str | None) -> str | None:
    """The key from the Idempotency-Key header or the body, which must not disagree."""
    if header and body and header != body:
        raise InvalidInput("The Idempotency-Key header and the body name different keys.")
    return header or body


@router.post(
    "/sessions",
    status_code=201,
    responses={200: {"model": Result, "description": "It was there already."}},
)
@needs("editor")
async def submit(
    body: bodies.Submit,
    client: Api,
    response: Response,
    idempotency_key: Annotated[str | None, Header()] = None,
) -> Result:
    """Start a session. The same job, key and input give the same session."""
    body.key = key_of(idempotency_key, body.key)
    session = await client.submit(**dict(body))
    response.status_code = 201 if session.created else 200
    response.headers["Location"] = f"/v1/sessions/{session.id}"
    result: Result = await session.get()
    return result


@router.get("/sessions")
@needs("viewer")
async def list_sessions(
    client: Api,
    status: Status | None = None,
    job: str | None = None,
    tenant: str | None = None,
    delivery: Literal["behind", "undelivered"] | None = None,
    limit: Limit = 50,
    cursor: str | None = None,
) -> Page[Result]:
    """A page of sessions, newest first."""
    return await client.list(
        status=status, job=job, tenant=tenant, delivery=delivery, limit=limit, cursor=cursor
    )


@router.post("/sessions/retry-failed")
@needs("editor")
async def retry_failed(client: Api, body: bodies.RetryFailed | None = None) -> bodies.Reopened:
    """Give the failed sessions outside batches the attempts that they have left."""
    return bodies.Reopened(reopened=await client.retry_failed(**dict(body or {})))


@router.post("/sessions/redeliver")
@needs("editor")
async def redeliver_many(client: Api, body: bodies.Redeliver | None = None) -> bodies.Sent:
    """Run the post steps again of all that have ended `since` a time, or else of all that are late."""
    return bodies.Sent(sent=await client.redeliver(**dict(body or {})))


@router.post("/sessions/{id}/redeliver")
@needs("editor")
async def redeliver(id: Id, client: Api) -> bodies.Sent:
    """Run a session's post steps again."""
    return bodies.Sent(sent=await client.redeliver(id))


@router.get("/sessions/{id}")
@needs("viewer")
async def get(id: Id, client: Api) -> Result:
    """The session as it is now."""
    return await client.get(id)


@router.delete("/sessions/{id}", status_code=204)
@needs("admin")
async def purge(id: Id, client: Api, force: bool = False) -> None:
    """Delete a finished session, or with `force` an open one."""
    if not await client.purge(id, force=force):
        raise no_session(id)


@router.get("/sessions/{id}/wait", responses=_STILL_OPEN)
@needs("viewer")
async def wait(id: Id, client: Api, response: Response, timeout: Timeout = 30) -> Result:
    """Returns when the session is final or paused."""
    try:
        return await client.wait(id, timeout)
    except TimeoutError:
        response.status_code = 202
        return await client.get(id)


async def _events_to_come(
    id: Id,
    client: Api,
    after: Annotated[int, Query(ge=0, le=2**40)] = 0,
    through_pauses: bool = False,
    last_event_id: Annotated[int | None, Header(ge=0, le=2**40)] = None,
) -> AsyncIterator[Event]:
    """A dependency, because a stream that has begun can no longer choose its status."""
    after = after if last_event_id is None else last_event_id
    log = await client.session(id).log(after)
    if not log.events and log.ended(through_pauses=through_pauses):
        raise HTTPException(204)  # this tells an EventSource to stop reconnecting
    return client.session(id).events(after, through_pauses=through_pauses)


@router.get(
    "/sessions/{id}/events",
    response_class=EventSourceResponse,
    responses={
        200: {"description": "Each event's data is JSON."},
        204: {"description": "There is nothing more to read."},
    },
)
@needs("viewer")
async def events(
    request: Request, source: Annotated[AsyncIterator[Event], Depends(_events_to_come)]
) -> AsyncIterator[ServerSentEvent]:
    """Server-sent events, from after the given one until the session is final or paused."""
    with suppress(NotFound):  # it was purged meanwhile
        async for event in source:
            if not await request.state.is_still_let_in():
                return
            data = event.model_dump_json(exclude_none=True)
            yield ServerSentEvent(id=str(event.id), event=event.type, raw_data=data)


@router.get("/sessions/{id}/messages")
@needs("viewer")
async def messages(id: Id, client: Api) -> list[Message]:
    """The generator's conversation in the latest run. It is wiped when the session ends."""
    await client.get(id)
    return await client.session(id).messages()


@router.post("/sessions/{id}/cancel")
@needs("editor")
async def cancel(id: Id, client: Api) -> Result:
    """Stop a session, keeping its best draft. A final one stays as it is."""
    return await client.cancel(id)


@router.post("/review", responses=_STILL_OPEN)
@needs("editor")
async def review(
    body: bodies.Review, client: Api, response: Response, timeout: Timeout = 120
) -> Result:
    """Score your own draft, as the next attempt under its key. After a 202, send it again."""
    try:
        return await client.review(**dict(body), timeout=timeout)
    except TimeoutError:
        response.status_code = 202
        return await client.session_for(
            body.job, body.key, tenant=client.own_tenant(body.tenant)
        ).get()


@router.get("/inbox")
@needs("viewer")
async def inbox(
    client: Api,
    job: str | None = None,
    batch: str | None = None,
    tenant: str | None = None,
    limit: Limit = 50,
    cursor: str | None = None,
) -> Page[Result]:
    """What waits for a review or an answer, worst score first."""
    return await client.inbox(job=job, batch=batch, tenant=tenant, limit=limit, cursor=cursor)


@router.get("/inbox/counts")
@needs("viewer")
async def inbox_counts(client: Api) -> InboxCounts:
    """How many sessions wait for a person: in all, by job and by batch."""
    return await client.inbox_counts()


@router.get("/sessions/{id}/draft-schema")
@needs("viewer")
async def draft_schema(id: Id, client: Api) -> dict[str, Any]:
    """The JSON Schema that an edit must fit."""
    return await client.draft_schema(id)


@router.post("/sessions/{id}/answer")
@needs("reviewer")
async def answer(id: Id, body: bodies.Answer, client: Api) -> Result:
    """Answer a session's question and wake it."""
    return await client.answer(id, **dict(body))


@router.post("/sessions/{id}/approve")
@needs("reviewer")
async def approve(id: Id, client: Api, body: bodies.Approval | None = None) -> Result:
    """Pass a session that waits for review or, with `seen`, correct one that has ended."""
    return await client.approve(id, **dict(body or {}))


@router.post("/sessions/{id}/retry")
@needs("reviewer")
async def retry(id: Id, client: Api, body: bodies.Decision | None = None) -> Result:
    """Grant one more attempt to a session that waits for review or, with `seen`, has ended."""
    return await client.retry(id, **dict(body or {}))


@router.post("/sessions/{id}/reject")
@needs("reviewer")
async def reject(id: Id, client: Api, body: bodies.Decision | None = None) -> Result:
    """Reject a session that waits for review or, with `seen`, has ended."""
    return await client.reject(id, **dict(body or {}))


@router.post("/sessions/{id}/undo")
@needs("reviewer")
async def undo(id: Id, client: Api, body: bodies.Undo | None = None) -> Result:
    """Take back the last decision on a session."""
    return await client.undo(id, **dict(body or {}))


@router.post("/sessions/{id}/advance")
@needs("editor")
async def advance(id: Id, client: Api) -> Result:
    """Move a plan to its next step."""
    return await client.advance(id)


@router.post("/sessions/{id}/back")
@needs("editor")
async def back(id: Id, client: Api) -> Result:
    """Move a plan to its previous step, which runs again."""
    return await client.back(id)


@router.post("/sessions/{id}/push")
@needs("editor")
async def push(id: Id, body: bodies.Push, client: Api) -> Result:
    """Run a nested workflow next."""
    return await client.push(id, **dict(body))


@router.post("/sessions/{id}/break-out")
@needs("editor")
async def break_out(id: Id, client: Api) -> Result:
    """Skip the rest of a plan's current workflow."""
    return await client.break_out(id)


@router.post("/sessions/{id}/restart")
@needs("editor")
async def restart(id: Id, client: Api) -> Result:
    """Run a plan again from its first step."""
    return await client.restart(id)


@router.get("/overview")
@needs("viewer")
async def overview(client: Api) -> Overview:
    """Counts of sessions, the queues, the live workers and the running totals."""
    return await client.overview()


@router.get("/troubles")
@needs("viewer")
async def troubles(client: Api, batch: str | None = None) -> list[Trouble]:
    """What needs an operator, with the next step for each."""
    return await client.troubles(batch=batch)
