"""Keeps the raw response of a call, for what the SDKs drop: headers, costs, and errors within a 200."""

from __future__ import annotations

import json
from collections.abc import AsyncIterator, Iterator, Mapping
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

_current: ContextVar[Wire | None] = ContextVar("wire", default=None)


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
                    if isinstance(
                        found := json.loads(part.removeprefix(b"data:")), dict
                    ) and found.get(name):
                        return found
        return {}


@contextmanager
def listening() -> Iterator[Wire]:
    """Collect the response of the call that is made within."""
    token = _current.set(wire := Wire())
    try:
        yield wire
    finally:
        _current.reset(token)


def tap(client: Any) -> None:
    """Let `listening` hear this httpx client."""
    client.event_hooks["response"].append(_keep)


async def _keep(response: Any) -> None:
    if (wire := _current.get()) is None:
        return
    wire.status, wire.headers, wire.chunks = response.status_code, dict(response.headers), []
    read = response.aiter_bytes

    async def aiter_bytes(*args: Any, **kwargs: Any) -> AsyncIterator[bytes]:
        del response.aiter_bytes  # the response and this function must not keep each other alive
        async for chunk in read(*args, **kwargs):
            wire.chunks.append(chunk)
            yield chunk

    response.aiter_bytes = aiter_bytes
