"""Sends the requests of a provider's SDK over redraft's own connections.

It keeps the raw response, for what the SDKs drop: headers, costs, and errors within a 200.
"""

from __future__ import annotations

import json
from collections.abc import AsyncIterator, Iterator, Mapping
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import httpx2

from redraft.llm.connections import Connections, no_reply
from redraft.llm.errors import NoReply

if TYPE_CHECKING:
    from aiohttp import ClientResponse

_FRAMING = ("content-length", "transfer-encoding")

_current: ContextVar[Wire | None] = ContextVar("wire", default=None)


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


@dataclass
class Wire:
    """The latest HTTP response within one call. It stays empty if the client does not use httpx."""

    status: int | None = None
    headers: Mapping[str, str] = field(default_factory=dict)
    chunks: list[bytes] = field(default_factory=list)

    def last_with(self, name: str) -> Mapping[str, Any]:
        """The JSON body, or a stream's last event, that has a value under this name."""
        body = b"".join(self.chunks)
        is_stream = "event-stream" in self.headers.get("content-type", "")
        for part in reversed(body.split(b"\n")) if is_stream else [body]:
            if name.encode() in part:
                with suppress(ValueError):
                    found = json.loads(part.removeprefix(b"data:"))
                    if isinstance(found, dict) and found.get(name):
                        return found
        return {}


@contextmanager
def listening() -> Iterator[Wire]:
    """Collect the response of the call that is made within."""
    wire = Wire()
    token = _current.set(wire)
    try:
        yield wire
    finally:
        _current.reset(token)


def tap(client: Any) -> None:
    """Have this httpx client's responses recorded for `listening`."""
    client.event_hooks["response"].append(_keep)


async def _keep(response: Any) -> None:
    wire = _current.get()
    if wire is None:
        return
    wire.status, wire.headers, wire.chunks = response.status_code, dict(response.headers), []
    read = response.aiter_bytes

    async def aiter_bytes(*args: Any, **kwargs: Any) -> AsyncIterator[bytes]:
        del response.aiter_bytes  # the response and this function must not keep each other alive
        async for chunk in read(*args, **kwargs):
            wire.chunks.append(chunk)
            yield chunk

    response.aiter_bytes = aiter_bytes
