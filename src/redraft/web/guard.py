"""Finds out who sends a request, before any route sees it. web/access.py says what they may do."""

from __future__ import annotations

import hmac
import ipaddress
import secrets
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from hashlib import sha256
from typing import TYPE_CHECKING, NamedTuple
from urllib.parse import quote, unquote

from itsdangerous import BadData, URLSafeTimedSerializer
from starlette.datastructures import MutableHeaders
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import RedirectResponse, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from redraft.core.errors import Unavailable
from redraft.core.validation import well_formed
from redraft.users.api import TOKEN_PREFIX, proof_of, tidy_name
from redraft.users.models import LONGEST_NAME, User
from redraft.web.origins import is_from_another_site, url_part
from redraft.web.problems import problem

if TYPE_CHECKING:
    from redraft.client.asynchronous import AsyncClient
    from redraft.core.settings import Settings

COOKIE, NAME_COOKIE = "redraft_console", "redraft_name"
SIGN_IN_SECONDS = 12 * 3600
_NEED_NO_STORE = ("/health", "/static/console.css")
_HEADERS = {
    "Content-Security-Policy": "default-src 'none'; style-src 'self'; script-src 'self'; "
    "connect-src 'self'; img-src data:; form-action 'self'; base-uri 'none'; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "same-origin",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Cache-Control": "no-store",
}


def is_loopback(host: str) -> bool:
    """Whether only this machine can reach the host."""
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def secret_matches(given: str, secret: str) -> bool:
    """Whether a secret matches, compared in constant time."""
    return hmac.compare_digest(given.encode(errors="replace"), secret.encode())


class Visitor(NamedTuple):
    """Who sends a request. Only a sign-in to the console has a `sign_in_id`."""

    user: User
    is_signed_in: bool
    sign_in_id: str | None = None


def sign_in_cookie(key: str, name: str, proof: str = "") -> str:
    """The cookie of a user with their `proof`, or of someone who has typed the API token and a name.

    It holds no token, and ends when the `key` that signs it does.
    """
    return _signer(key).dumps([name, secrets.token_hex(8), proof])


def _signer(key: str) -> URLSafeTimedSerializer:
    return URLSafeTimedSerializer(key, salt=COOKIE, signer_kwargs={"digest_method": sha256})


def typed_name(text: str) -> str:
    """A name that a person gives themselves."""
    return tidy_name(well_formed(text))[:LONGEST_NAME]


class Guard:
    """Middleware that checks the host, the origin and the token."""

    def __init__(
        self,
        app: ASGIApp,
        settings: Settings,
        client: AsyncClient,
        most_bytes: int,
        is_local: bool,
        explain: Callable[[Request, Exception], Awaitable[Response]],
    ) -> None:
        self._app, self._client, self._explain = app, client, explain
        self._most_bytes, self._is_local = most_bytes, is_local
        self._has_users: bool | None = None
        self._token = settings.api_token.get_secret_value() if settings.api_token else None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Refuse the request, or pass it on."""
        if scope["type"] != "http":
            return await self._app(scope, receive, send)

        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message).update(_HEADERS)
            await send(message)

        request, answer = Request(scope, receive), self._app
        try:
            answer = await self._refusal(request) or answer
        except Unavailable as error:
            answer = await self._explain(request, error)
        return await answer(scope, receive, send_with_headers)

    async def _refusal(self, request: Request) -> Response | None:
        headers, path = request.headers, request.scope["path"]
        request.state.visitor = None
        if request.method not in ("GET", "HEAD") and is_from_another_site(headers):
            return problem(403, "Another web site may not send requests here.")
        length = headers.get("content-length", "")
        # FastAPI would say so in plain text.
        if length.isdecimal() and int(length) > self._most_bytes:
            return await self._explain(request, HTTPException(413))
        if path in _NEED_NO_STORE:
            return None
        if await self._is_open(request):
            # A page elsewhere can point its own name at 127.0.0.1, and then counts as this site.
            if not is_loopback(url_part(f"//{headers.get('host', '')}", "hostname")):
                return problem(
                    403,
                    "With no user and no REDRAFT_API_TOKEN, this server answers only to localhost.",
                )
            name = typed_name(unquote(request.cookies.get(NAME_COOKIE, "")))
            request.state.visitor = Visitor(User(name=name, role="admin"), is_signed_in=False)
        else:
            request.state.visitor = await self._by_token(request) or await self._by_cookie(request)
        request.state.is_still_let_in = partial(self._is_still_let_in, request)
        if request.state.visitor or path == "/sign-in":
            return None
        if "text/html" in headers.get("accept", "") and not path.startswith("/v1/"):
            # After a form, it is the page with that form, where the typed text is put back.
            back = str(request.url) if request.method == "GET" else headers.get("referer", "/")
            onward = f"{url_part(back, 'path')}?{url_part(back, 'query')}".rstrip("?")
            return RedirectResponse(f"/sign-in?next={quote(onward)}", 303)
        return problem(
            401,
            "Send 'Authorization: Bearer' with a user's token or the API token.",
            {"WWW-Authenticate": "Bearer"},
        )

    async def _is_still_let_in(self, request: Request) -> bool:
        """For a stream, which may outlast its user. It reads Redis, so it goes on without the database."""
        with suppress(Unavailable):
            return await self._refusal(request) is None
        return True

    async def _is_open(self, request: Request) -> bool:
        """The token of a user who was removed must not turn into an admin's."""
        if self._token or not self._is_local or _bearer(request).startswith(TOKEN_PREFIX):
            return False
        try:
            self._has_users = await self._client.users.exist()
        except Unavailable:  # submits go on while the database is down
            if self._has_users is None:
                raise
        return not self._has_users

    async def _by_token(self, request: Request) -> Visitor | None:
        token = _bearer(request)
        if self._token and secret_matches(token, self._token):
            return Visitor(User(name="", role="admin"), is_signed_in=False)
        account = await self._client.users.account(proof_of(token)) if token else None
        return Visitor(account.user, is_signed_in=True) if account else None

    async def _by_cookie(self, request: Request) -> Visitor | None:
        cookie = request.cookies.get(COOKIE, "")
        match _signer("").loads_unsafe(cookie)[1]:  # it says whose key to verify it with
            case [str(name), str(sign_in_id), ""] if self._token:
                user, key = User(name=name, role="admin"), self._token
            case [_, str(sign_in_id), str(proof)] if account := await self._client.users.account(
                proof
            ):
                user, key = account
            case _:
                return None
        try:
            _signer(key).loads(cookie, SIGN_IN_SECONDS)
        except BadData:
            return None
        if await self._client.is_signed_out(sign_in_id):
            return None
        return Visitor(user, is_signed_in=True, sign_in_id=sign_in_id)


def _bearer(request: Request) -> str:
    scheme, _, credentials = request.headers.get("authorization", "").partition(" ")
    return credentials.strip() if scheme.lower() == "bearer" else ""
