"""What the console's buttons do. Each ends in a redirect, so a reload repeats nothing."""

from __future__ import annotations

import re
from typing import Annotated, Literal

from fastapi import APIRouter, Form, Request, Response
from fastapi.responses import RedirectResponse

from redraft.errors import Conflict
from redraft.session.result import Result, draft_under_review, parse_edit
from redraft.session.schemas import typed_in
from redraft.web.api.bodies import Api, Id
from redraft.web.console.rendering import page, shown
from redraft.web.guard import COOKIE, SIGN_IN_SECONDS, same, sign_in_cookie, signed_in_as

router = APIRouter()

Field = Annotated[str, Form()]
_OWN_PATH = re.compile(r"/(?!/)[\w./?=&%+:-]*", re.ASCII)


def _back_to(path: str) -> Response:
    return RedirectResponse(path if _OWN_PATH.fullmatch(path) else "/", 303)


def _person(request: Request) -> str:
    token = request.app.state.settings.api_token
    return (token and signed_in_as(request, token.get_secret_value())) or "console"


@router.get("/sign-in")
async def sign_in_page(request: Request, next: str = "/") -> Response:
    """The form that asks for the API token."""
    if not request.app.state.settings.api_token:
        return _back_to(next)
    return page(request, "sign_in.html", next=next, wrong=False)


@router.post("/sign-in")
async def sign_in(
    request: Request, token: Field = "", name: Field = "", next: Field = "/"
) -> Response:
    """Trade the API token for a cookie."""
    secret = request.app.state.settings.api_token
    if not secret or not same(token, secret.get_secret_value()):
        return page(request, "sign_in.html", 401, next=next, wrong=True)
    response, cookie = _back_to(next), sign_in_cookie(token, name.strip()[:80] or "console")
    secure = request.url.scheme == "https"
    response.set_cookie(
        COOKIE, cookie, SIGN_IN_SECONDS, httponly=True, samesite="strict", secure=secure
    )
    return response


@router.post("/sign-out")
async def sign_out() -> Response:
    """Drop the cookie."""
    response = _back_to("/sign-in")
    response.delete_cookie(COOKIE)
    return response


@router.post("/sessions/{id}/cancel")
async def cancel(id: Id, client: Api) -> Response:
    """Cancel a session."""
    await client.cancel(id)
    return _back_to(f"/sessions/{id}")


@router.post("/sessions/{id}/answer")
async def answer(
    request: Request,
    id: Id,
    client: Api,
    question_id: Field,
    value: Field = "",
    back: Field = "/inbox",
) -> Response:
    """Answer a question with what was typed."""
    question = (await client.get(id)).question
    typed = typed_in(_unix_lines(value), question.json_schema if question else {})
    await client.answer(id, question_id, typed, by=_person(request))
    return _back_to(back)


@router.post("/sessions/{id}/decide")
async def decide(
    request: Request,
    id: Id,
    client: Api,
    action: Annotated[Literal["approve", "retry", "reject"], Form()],
    seen: Annotated[int, Form()],
    draft: Field = "",
    note: Field = "",
    back: Field = "/inbox",
) -> Response:
    """Approve, retry or reject a session that waits for review."""
    result, by = await client.get(id), _person(request)
    if len(result.attempts) != seen:
        raise Conflict("This session has had another attempt since you opened it. Read it again.")
    if action == "approve":
        await client.approve(id, edit=_edit(result, _unix_lines(draft)), note=note, by=by)
    else:
        await getattr(client, action)(id, note=note, by=by)
    return _back_to(back)


def _edit(result: Result, text: str) -> object:
    """None if the reviewer changed nothing."""
    draft = draft_under_review(result)
    if text == _unix_lines(shown(draft)).replace("\0", "\ufffd"):  # as a browser sends it back
        return None
    return parse_edit(result, text)


def _unix_lines(text: str) -> str:
    return text.replace("\r\n", "\n").replace("\r", "\n")


@router.post("/batches/{id}/steer")
async def steer(
    id: Id,
    client: Api,
    action: Annotated[Literal["pause", "resume", "cancel"], Form()],
    budget_tokens: Annotated[int | None, Form()] = None,
    budget_cost: Annotated[float | None, Form()] = None,
) -> Response:
    """Pause, resume or cancel a batch."""
    batch = client.batch(id)
    if action == "resume":
        await batch.resume(budget_tokens=budget_tokens, budget_cost=budget_cost)
    else:
        await getattr(batch, action)()
    return _back_to(f"/batches/{id}")
