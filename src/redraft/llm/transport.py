"""Sends the requests of a provider's SDK over redraft's own connections."""

from __future__ import annotations

from collections.abc import AsyncIterator, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import httpx2

from redraft.llm.connections import Connections, no_reply
from redraft.llm.errors import NoReply

if TYPE_CHECKING:
    from aiohttp import ClientResponse

_FRAMING = ("content-length", "transfer-encoding")


def reroute(client: Any, connections: Connections) -> None:
    """Give an httpx2 client these connections. What it sends through a proxy keeps its own.

    A client that is built with a transport ignores the proxy variables, so it is swapped in after.
    """
    if isinstance(client, httpx2.AsyncClient):
        client._transport = _Transport(connections)  # noqa: SLF001


class _Transport(httpx2.AsyncBaseTransport):
    """The OpenAI SDK has one like it, which reports a dropped connection as one never made."""

    def __init__(self, connections: Connections) -> None:
        self._connections = connections

    async def handle_async_request(self, request: httpx2.Request) -> httpx2.Response:
        url = request.url  # httpx has put any login in it into a header
        with _as_httpx_errors():
            response = await self._connections.send(
                request.method,
                str(url.copy_with(userinfo=b"") if url.userinfo else url),
                {name: value for name, value in request.headers.items() if name not in _FRAMING},
                await request.aread() or None,
                timeout=request.extensions.get("timeout", {}).get("read"),
                decompress=False,
            )
        return httpx2.Response(
            response.status, headers=response.raw_headers, stream=_Body(response)
        )


class _Body(httpx2.AsyncByteStream):
    def __init__(self, response: ClientResponse) -> None:
        self._response = response

    async def __aiter__(self) -> AsyncIterator[bytes]:
        with _as_httpx_errors():
            async for chunk in self._response.content.iter_any():
                yield chunk

    async def aclose(self) -> None:
        self._response.release()


@contextmanager
def _as_httpx_errors() -> Iterator[None]:
    try:
        with no_reply():
            yield
    except NoReply as error:
        raise (httpx2.ReadError if error.sent else httpx2.ConnectError)(str(error)) from error
