"""The models of one process. pydantic-ai takes seconds to import, so that waits for a call."""

from __future__ import annotations

import asyncio
import importlib
from typing import TYPE_CHECKING

from redraft.llm.request import Models, Reply, Request

if TYPE_CHECKING:
    from redraft.settings import Settings


class Gateway:
    """Stands in for `Providers`, and loads them at the first call."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._loading: asyncio.Future[Models] | None = None

    async def complete(self, request: Request) -> Reply:
        """Make one call."""
        if self._loading is None:
            self._loading = asyncio.ensure_future(asyncio.to_thread(self._load))
        providers = await asyncio.shield(self._loading)
        return await providers.complete(request)

    def _load(self) -> Models:
        providers: Models = importlib.import_module(f"{__package__}.providers").Providers(
            self._settings
        )
        return providers
