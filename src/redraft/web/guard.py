"""Decides who may use the server, before any route sees the request."""

from __future__ import annotations

import hmac
import ipaddress
import secrets
from collections.abc import Awaitable, Callable
from hashlib import sha256
from typing import TYPE_CHECKING, NamedTuple
from urllib.parse import quote

from itsdangerous import BadData, URLSafeTimedSerializer
from starlette.datastructures import MutableHeaders
from starlette.requests import Request
from starlette.responses import RedirectResponse, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from redraft.core.errors import Unavailable
from redraft.web.origins import is_from_another_site, url_part
from redraft.web.problems import problem, too_large

if TYPE_CHECKING:
    from redraft.client.asynchronous import AsyncClient
    from redraft.core.settings import Settings

COOKIE = "redraft_console"
SIGN_IN_SECONDS = 12 * 3600
_OPEN_PATHS = ("/health", "/sign-in", "/static/console.css")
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


def same(given: str, secret: str) -> bool:
    """Whether a secret matches, compared in constant time."""
    return hmac.compare_digest(given.encode(errors="replace"), secret.encode())


class SignIn(NamedTuple):
    """What a valid cookie says. `ticket` tells this sign-in from every other."""

    name: str
    ticket: str


def sign_in_cookie(token: str, name: str) -> str:
    """The cookie of someone who has signed in.

    It proves knowledge of the token without holding it, and ends when the token changes.
    """
    return _signer(token).dumps([name, secrets.token_hex(8)])


def signed_in(request: Request, token: str) -> SignIn | None:
    """What the request's cookie says, if that is genuine and has not expired."""
    try:
        return SignIn(*_signer(token).loads(request.cookies.get(COOKIE, ""), SIGN_IN_SECONDS))
    except BadData:
        return None


def _signer(token: str) -> URLSafeTimedSerializer:
    return URLSafeTimedSerializer(token, salt=COOKIE, signer_kwargs={"digest_method": sha256})


class Guard:
    """Middleware that checks the host, the origin and the token."""

    def __init__(
        self,
        app: ASGIApp,
        settings: Settings,
        client: AsyncClient,
        most_bytes: int,
        explain: Callable[[Request, Exception], Awaitable[Response]],
    ) -> None:
        self._app, self._client, self._explain = app, client, explain
        self._most_bytes = most_bytes
        self._token = settings.api_token.get_secret_value() if settings.api_token else None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Refuse the request, or pass it on."""
        if scope["type"] != "http":
            return await self._app(scope, receive, send)

        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message).update(_HEADERS)
            await send(message)

        answer = await self._refusal(Request(scope, receive)) or self._app
        return await answer(scope, receive, send_with_headers)

    async def _refusal(self, request: Request) -> Response | None:
        headers, path = request.headers, request.scope["path"]
        host = headers.get("host", "")
        # A page elsewhere can point its own name at 127.0.0.1, and then counts as this site.
        if not self._token and not is_loopback(url_part(f"//{host}", "hostname")):
            return problem(403, "Without REDRAFT_API_TOKEN, this server answers only to localhost.")
        if request.method not in ("GET", "HEAD") and is_from_another_site(headers):
            return problem(403, "Another web site may not send requests here.")
        length = headers.get("content-length", "")
        if (
            length.isdecimal() and int(length) > self._most_bytes
        ):  # FastAPI would say so in plain text
            return too_large(self._most_bytes)
        if not self._token or path in _OPEN_PATHS:
            return None
        scheme, _, credentials = headers.get("authorization", "").partition(" ")
        if scheme.lower() == "bearer" and same(credentials, self._token):
            return None
        if found := signed_in(request, self._token):
            try:
                if not await self._client.is_signed_out(found.ticket):
                    return None
            except Unavailable as error:
                return await self._explain(request, error)
        if "text/html" in headers.get("accept", "") and not path.startswith("/v1/"):
            # After a form, it is the page with that form, where the typed text is put back.
            back = str(request.url) if request.method == "GET" else headers.get("referer", "/")
            onward = f"{url_part(back, 'path')}?{url_part(back, 'query')}".rstrip("?")
            return RedirectResponse(f"/sign-in?next={quote(onward)}", 303)
        return problem(
            401, "Send 'Authorization: Bearer' with the API token.", {"WWW-Authenticate": "Bearer"}
        )
