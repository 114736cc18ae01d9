"""The models of one process. pydantic-ai takes seconds to import, so that waits for a call."""

from __future__ import annotations

import asyncio
import importlib
from collections import defaultdict
from dataclasses import replace
from time import monotonic
from typing import TYPE_CHECKING

from redraft.llm.errors import classify_error
from redraft.llm.ramp import Ramp
from redraft.llm.request import Reply, Request

if TYPE_CHECKING:
    from redraft.llm.providers import Providers
    from redraft.settings import Settings


class Gateway:
    """Stands in for `Providers`, and loads them at the first call."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._loading: asyncio.Future[Providers] | None = None
        self._ramps: defaultdict[str, Ramp] = defaultdict(Ramp)

    async def load(self, request: Request) -> Providers:
        """Get ready to make this call, so that it leaves at once when it has been admitted."""
        if self._loading is None:
            self._loading = asyncio.ensure_future(asyncio.to_thread(self._load))
        providers = (
            self._loading.result() if self._loading.done() else await asyncio.shield(self._loading)
        )
        providers.check(request.model, request.main_model)
        return providers

    async def complete(self, request: Request) -> Reply:
        """Make one call, when it is its turn."""
        providers = await self.load(request)
        ramp = self._ramps[request.model]
        await ramp.turn(request.delay)
        began = monotonic()
        try:
            reply = await providers.complete(request)
        except Exception as error:
            if (known := classify_error(error)) and known.cause == "rate_limit":
                ramp.refused()
            raise
        if reply.used_up_for:
            ramp.refused()
        return replace(reply, seconds=monotonic() - began)

    def _load(self) -> Providers:
        providers: Providers = importlib.import_module(f"{__package__}.providers").Providers(
            self._settings
        )
        return providers
