"""The HTTP connections to models' servers, on aiohttp.

httpx, which the SDKs use, looks through its whole pool at each request. With hundreds of calls in
flight, that costs more than all the rest of a call.
"""

from __future__ import annotations

import asyncio
import importlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import lru_cache
from typing import Any

import aiohttp

from redraft.llm.errors import NoReply

_MOST_TO_A_SERVER, _CONNECT_SECONDS = 1000, 10
_MOST_REDIRECTS = 5
_IDLE_SECONDS = 4
"""Many servers close an idle connection after five, and a call sent just then would count as billed."""


class Connections:
    """One pool for all the models of a process. It trusts the certificates that httpx would."""

    def __init__(self) -> None:
        self._session: aiohttp.ClientSession | None = None
        self._trust: asyncio.Future[Any] | None = None

    async def send(
        self,
        method: str,
        url: str,
        headers: Mapping[str, str],
        body: bytes | None,
        *,
        timeout: float | None,
        decompress: bool = True,
    ) -> aiohttp.ClientResponse:
        """Send a request, and give the response with its body unread. Call it within `no_reply`."""
        if self._session is None:
            self._session = aiohttp.ClientSession(
                connector=aiohttp.TCPConnector(
                    limit=0, limit_per_host=_MOST_TO_A_SERVER, keepalive_timeout=_IDLE_SECONDS
                ),
                cookie_jar=aiohttp.DummyCookieJar(),
                max_field_size=2**16,
                max_headers=1000,
            )
        for tries in range(1, _MOST_REDIRECTS + 1):
            response = await self._session.request(
                method,
                url,
                headers=headers,
                data=body,
                ssl=await self._trusted() if url.startswith("https") else True,
                timeout=_timeouts(timeout),
                allow_redirects=False,
                auto_decompress=decompress,
            )
            onward = _redirected(response, headers) if 300 < response.status < 400 else None
            if onward is None or tries == _MOST_REDIRECTS:
                break
            response.release()
            url, headers = onward
        return response

    async def close(self) -> None:
        """Close every connection. A later request opens new ones."""
        session, self._session = self._session, None
        if session:
            await session.close()

    async def _trusted(self) -> Any:
        if self._trust is None:
            self._trust = asyncio.ensure_future(
                asyncio.to_thread(lambda: importlib.import_module("httpx2").create_ssl_context())
            )
        return await asyncio.shield(self._trust)


def _redirected(
    response: aiohttp.ClientResponse, headers: Mapping[str, str]
) -> tuple[str, Mapping[str, str]] | None:
    """The URL and the headers to go on with. Neither a key nor a prompt goes to another server."""
    here, is_download = response.url, response.method == "GET"
    try:
        there = here.join(type(here)(response.headers["location"], encoded=True))
    except (KeyError, ValueError):
        return None
    is_upgrade = (here.port, there.port, there.scheme) == (80, 443, "https")
    is_same = here.host == there.host and (here.port == there.port or is_upgrade)
    if is_same and (is_download or response.status in (307, 308)):
        return str(there), {name: each for name, each in headers.items() if name.lower() != "host"}
    return (str(there), {}) if is_download else None


@lru_cache(64)
def _timeouts(read: float | None) -> aiohttp.ClientTimeout:
    return aiohttp.ClientTimeout(sock_connect=_CONNECT_SECONDS, sock_read=read)


@contextmanager
def no_reply() -> Iterator[None]:
    """Turn aiohttp's errors into `NoReply`, which says whether the request may have arrived."""
    try:
        yield
    except aiohttp.ClientError as error:
        unsent = aiohttp.ClientConnectorError | aiohttp.ConnectionTimeoutError | aiohttp.InvalidURL
        raise NoReply(
            str(error) or type(error).__name__, sent=not isinstance(error, unsent)
        ) from error
