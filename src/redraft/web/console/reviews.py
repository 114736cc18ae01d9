"""The inbox, and what a reviewer's buttons do. A form that is refused comes back with its text."""

from __future__ import annotations

import asyncio
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Annotated, Literal

from fastapi import APIRouter, Depends, Form, Request, Response
from starlette.datastructures import FormData

from redraft.client.asynchronous import AsyncClient
from redraft.client.for_user import UserClient
from redraft.core.errors import Conflict, InvalidInput, NotFound
from redraft.core.progress import last_decision
from redraft.core.result import Page, Result
from redraft.review.decisions import changed_since
from redraft.review.inbox import as_in_inbox, waits_for_person
from redraft.web.access import Api, needs
from redraft.web.api.bodies import Id
from redraft.web.console.rendering import back_to, is_urgent, page, stops_all_work, url
from redraft.web.console.review_form import Refusal, ReviewForm, is_resubmission, note_in
from redraft.web.console.sessions import session_page
from redraft.web.console.starting import sent_file
from redraft.web.downloads import download, file_stem
from redraft.web.guard import typed_name

router = APIRouter()

_LISTED = 25


@dataclass(frozen=True)
class InboxView:
    """Where in the inbox a reviewer is: the filters, and the page of the list."""

    job: str = ""
    batch: str = ""
    cursor: str = ""

    def url(self, path: str = "/inbox", **more: object) -> str:
        """A link that stays in this view."""
        return url(path, **{"job": self.job, "batch": self.batch, "cursor": self.cursor} | more)

    async def row_before(self, client: AsyncClient) -> str | None:
        """The link to the last row of the page before this one."""
        found = await client.inbox(
            job=self.job or None,
            batch=self.batch or None,
            cursor=self.cursor,
            limit=_LISTED,
            backwards=True,
        )
        return self.url(cursor=found.cursor, id=found[0].session_id) if found.items else None

    async def listed(self, client: AsyncClient) -> tuple[InboxView, Page[Result]]:
        """What waits on this page or, once that has been emptied, on the first."""
        found = await client.inbox(
            job=self.job or None,
            batch=self.batch or None,
            cursor=self.cursor or None,
            limit=_LISTED,
        )
        if self.cursor and not found.items:
            return await replace(self, cursor="").listed(client)
        return self, found


View = Annotated[InboxView, Depends()]


@router.get("/inbox")
@needs("viewer")
async def inbox(
    request: Request, client: Api, view: View, id: str = "", draft: str = ""
) -> Response:
    """What waits for a person, with one of them open."""
    return await _inbox_page(request, client, view, id, draft)


async def _inbox_page(
    request: Request,
    client: UserClient,
    view: InboxView,
    id: str,
    pick: object,
    refusal: Refusal | None = None,
) -> Response:
    (view, found), counts = await asyncio.gather(view.listed(client), client.inbox_counts())
    ids = [each.session_id for each in found]
    result = None
    if id or ids:
        with suppress(NotFound):
            result = as_in_inbox(await client.get(id or ids[0]))
            id = result.session_id
    form = None
    if result and waits_for_person(result):
        form = ReviewForm.of(result, await client.draft_rules(result), pick)
    at = ids.index(id) if id in ids else -1
    by_id = {client.batch(name).id: (name, count) for name, count in counts.batches.items()}
    batch = view.batch and client.batch(view.batch).id
    left = counts.total
    if batch:
        left = by_id[batch][1] if batch in by_id and ids else 0
    elif view.job:
        left = counts.jobs.get(view.job, 0)
    return await page(
        request,
        "inbox.html",
        refusal.status if refusal else 200,
        here=view.url(id=id, draft=pick),
        batch=result.batch if result else None,
        concerns=is_urgent if result and result.batch else stops_all_work,
        view=view,
        results=found.items,
        more=found.cursor and view.url(cursor=found.cursor),
        previous=ids[at - 1] if at > 0 else None,
        earlier=await view.row_before(client) if at == 0 and view.cursor else None,
        following=next(iter(ids[at + 1 :]), None),
        counts=counts,
        result=result,
        form=form,
        refusal=refusal,
        jobs=counts.jobs,
        batches=by_id,
        chosen_batch=batch,
        left=left,
    )


@router.post("/sessions/{id}/decide")
@router.post("/sessions/{id}/answer")
@needs("reviewer")
async def decide(request: Request, id: Id, client: Api, view: View) -> Response:
    """Answer a question, or approve, retry or reject a draft, and go on to what waits after it."""
    sent = await request.form()
    by = _person(client, sent)
    in_inbox, seen = sent.get("page") != "session", str(sent.get("seen", ""))
    view, before = await view.listed(client)
    try:
        await _carry_out(client, id, sent, by)
    except (InvalidInput, Conflict, NotFound) as error:
        refusal = Refusal(error, sent)
        pick = sent.get("pick") if isinstance(error, InvalidInput) else None
        if in_inbox or isinstance(error, NotFound):
            return await _inbox_page(request, client, view, id, pick, refusal)
        return await session_page(request, client, id, pick, refusal)
    if not in_inbox:
        return back_to(url(f"/sessions/{id}", done=id, on=seen))
    ids = [each.session_id for each in before]
    following = next(iter(ids[ids.index(id) + 1 :]), None) if id in ids else None
    return back_to(view.url(id=following, done=id, on=seen))


def _person(client: UserClient, sent: FormData) -> str:
    typed = "" if client.is_signed_in else typed_name(str(sent.get("by", "")))
    return typed or client.user.name or "console"


async def _carry_out(client: UserClient, id: str, sent: FormData, by: str) -> None:
    result = await client.get(id)
    action = sent.get("action", "answer")
    seen, note = str(sent.get("seen", "")), note_in(sent)
    if result.revision != seen:
        if is_resubmission(result, await client.draft_schema(id), sent, by):
            return
        raise Conflict(changed_since(result, seen))
    form = ReviewForm.of(result, await client.draft_rules(result), sent.get("pick"))
    if result.question:
        value = form.fields.filled(form.texts(sent))
        await client.answer(id, result.question.id, value, by=by, seen=seen)
    elif action in ("approve", "overrule"):
        shown = [*map(str, sent.getlist("broken"))] if action == "overrule" else False
        await client.approve(id, **form.approval(sent), note=note, by=by, seen=seen, overrule=shown)
    elif action in ("retry", "reject"):
        edit = form.fields.unfinished(form.texts(sent))
        await getattr(client, str(action))(id, edit=edit, note=note, by=by, seen=seen)
    else:
        raise InvalidInput("The form did not say whether to approve, retry or reject.")


@router.post("/sessions/{id}/undo")
@needs("reviewer")
async def undo(
    id: Id, client: Api, view: View, on: Annotated[str, Form()], page: Annotated[str, Form()] = ""
) -> Response:
    """Take back the decision that was made `on` a revision, if it is still the last."""
    result = await client.get(id)
    last, did = last_decision(result), "undo"
    if last and last.revision == on and result.can_undo:
        result = await client.undo(id, seen=result.revision)
    elif not any(each.revision == on for each in result.undone):
        did = "too_late"
    if page == "session" or (did == "undo" and not waits_for_person(result)):
        return back_to(url(f"/sessions/{id}", did=did))
    return back_to(view.url(id=id if waits_for_person(result) else None, did=did))


@router.get("/inbox/sheet")
@needs("viewer")
async def sheet(client: Api, view: View, format: Literal["xlsx", "csv"] = "xlsx") -> Response:
    """All that waits, as a file to review in a spreadsheet."""
    name = (await client.batch(view.batch).status()).name if view.batch else view.job
    return await download(
        lambda path: client.export_inbox(path, job=view.job or None, batch=view.batch or None),
        f"{file_stem(name)}-review.{format}" if name else f"review.{format}",
    )


@router.post("/inbox/sheet")
@needs("reviewer")
async def apply_sheet(request: Request, client: Api, view: View) -> Response:
    """Carry out the decisions in such a file, and say what became of each row."""
    sent = await request.form()
    reading = {"encoding": str(sent.get("encoding", "")) or None}
    file = await sent_file(sent, "file")
    applied = await client.apply_inbox(file, by=_person(client, sent), **reading)
    return await page(request, "applied.html", concerns=stops_all_work, applied=applied, view=view)
