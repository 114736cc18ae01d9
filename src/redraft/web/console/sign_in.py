"""Signing in and out, and the name that a person's decisions are kept under."""

from __future__ import annotations

from typing import Annotated
from urllib.parse import quote, unquote

from fastapi import APIRouter, Form, Request, Response

from redraft.web.api.bodies import Api
from redraft.web.console.rendering import back_to, plain_page
from redraft.web.guard import COOKIE, SIGN_IN_SECONDS, same, sign_in_cookie, signed_in

router = APIRouter()

Field = Annotated[str, Form()]
_NAME_COOKIE, _NAME_SECONDS, _LONGEST_NAME = "redraft_name", 365 * 86400, 80


def person(request: Request, typed: str | None = None) -> str:
    """Who is deciding: the name that they signed in with or, with no token, the one that they gave."""
    if token := request.app.state.settings.api_token:
        found = signed_in(request, token.get_secret_value())
        return found.name if found else "console"
    name = unquote(request.cookies.get(_NAME_COOKIE, "")) if typed is None else typed
    return name.strip()[:_LONGEST_NAME] or "console"


def remembering(name: str, response: Response) -> Response:
    """The response, with a cookie that fills the name in from now on."""
    response.set_cookie(_NAME_COOKIE, quote(name), _NAME_SECONDS, httponly=True, samesite="strict")
    return response


@router.get("/sign-in")
async def sign_in_page(request: Request, next: str = "/") -> Response:
    """The form that asks for the API token."""
    if not request.app.state.settings.api_token:
        return back_to(next)
    return plain_page(request, "sign_in.html", next=next, wrong=False, name="")


@router.post("/sign-in")
async def sign_in(
    request: Request, token: Field = "", name: Field = "", next: Field = "/"
) -> Response:
    """Trade the API token for a cookie."""
    secret = request.app.state.settings.api_token
    if not secret or not same(token, secret.get_secret_value()):
        return plain_page(request, "sign_in.html", 401, next=next, wrong=True, name=name)
    response = back_to(next)
    cookie = sign_in_cookie(token, name.strip()[:_LONGEST_NAME] or "console")
    secure = request.url.scheme == "https"
    response.set_cookie(
        COOKIE, cookie, SIGN_IN_SECONDS, httponly=True, samesite="strict", secure=secure
    )
    return response


@router.post("/sign-out")
async def sign_out(request: Request, client: Api) -> Response:
    """End the sign-in, so that a copy of its cookie is of no use either."""
    token = request.app.state.settings.api_token
    if found := token and signed_in(request, token.get_secret_value()):
        await client.sign_out(found.ticket, SIGN_IN_SECONDS)
    response = back_to("/sign-in")
    response.delete_cookie(COOKIE)
    return response
