"""Signing in and out, and the name that a person gives where nobody signs in."""

from __future__ import annotations

from typing import Annotated
from urllib.parse import quote

from fastapi import APIRouter, Form, Request, Response

from redraft.client.asynchronous import AsyncClient
from redraft.users.api import named, proof_of
from redraft.web.access import Api, needs
from redraft.web.console.rendering import back_to, plain_page
from redraft.web.guard import (
    COOKIE,
    NAME_COOKIE,
    SIGN_IN_SECONDS,
    secret_matches,
    sign_in_cookie,
    typed_name,
)

router = APIRouter()

Field = Annotated[str, Form()]
_NAME_SECONDS = 365 * 86400


@router.get("/sign-in")
@needs("anyone")
async def sign_in_page(request: Request, next: str = "/") -> Response:
    """The form that asks for a token."""
    visitor = request.state.visitor
    if visitor and not visitor.is_signed_in:
        return back_to(next)
    return plain_page(request, "sign_in.html", next=next, wrong=None, name="")


@router.post("/sign-in")
@needs("anyone")
async def sign_in(
    request: Request, token: Field = "", name: Field = "", next: Field = "/"
) -> Response:
    """Trade a user's token, or the API token and a name, for a cookie."""
    client: AsyncClient = request.app.state.client
    secret, name = request.app.state.settings.api_token, typed_name(name)

    def refusal(why: str) -> Response:
        return plain_page(request, "sign_in.html", 401, next=next, wrong=why, name=name)

    cookie: str | None
    if secret and secret_matches(token, secret.get_secret_value()):
        name = name or "admin"
        if named(await client.users.list(), name):
            return refusal("That name is a user's. Sign in with their token, or give another.")
        cookie = sign_in_cookie(token, name)
    else:
        cookie = await cookie_of_user(client, token.strip())
    if cookie is None:
        return refusal("That is not the API token, nor any user's.")
    return signed_in_with(cookie, request, back_to(next))


async def cookie_of_user(client: AsyncClient, token: str) -> str | None:
    """A new sign-in for the user whose token this is, if there is one."""
    proof = proof_of(token)
    account = await client.users.account(proof)
    if account is None:
        return None
    return sign_in_cookie(account.cookie_key, account.user.name, proof)


def signed_in_with(cookie: str, request: Request, response: Response) -> Response:
    """The response, with the cookie of a sign-in."""
    secure = request.url.scheme == "https"
    response.set_cookie(
        COOKIE, cookie, SIGN_IN_SECONDS, httponly=True, samesite="strict", secure=secure
    )
    return response


@router.post("/sign-out")
@needs("viewer")
async def sign_out(request: Request, client: Api) -> Response:
    """End the sign-in, so that a copy of its cookie is of no use either."""
    if sign_in_id := request.state.visitor.sign_in_id:
        await client.sign_out(sign_in_id, SIGN_IN_SECONDS)
    response = back_to("/sign-in")
    response.delete_cookie(COOKIE)
    return response


@router.post("/name")
@needs("viewer")
async def keep_name(by: Field = "", next: Field = "/") -> Response:
    """Keep a typed name. static/name.js sets the same cookie, to each tab's own name."""
    response = back_to(next)
    response.set_cookie(NAME_COOKIE, quote(typed_name(by)), _NAME_SECONDS, samesite="strict")
    return response
