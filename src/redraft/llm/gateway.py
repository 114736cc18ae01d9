"""The models of one process: which client makes each call, and when.

Each client's libraries are imported at its first call, because some take seconds.
"""

from __future__ import annotations

import asyncio
import importlib
import math
from collections import Counter, defaultdict, deque
from collections.abc import Awaitable, Callable
from dataclasses import replace
from functools import cached_property, lru_cache, partial
from time import monotonic
from typing import TYPE_CHECKING, Any

from dotenv import load_dotenv

from redraft.core.errors import RedraftError
from redraft.core.interruptions import NamedFailure
from redraft.core.status import Reason
from redraft.llm.delivery import no_batch_api
from redraft.llm.errors import classify_error
from redraft.llm.quirks import Quirks
from redraft.llm.request import LOCAL, Reply, Request
from redraft.llm.routes import Route, route_to

if TYPE_CHECKING:
    from pydantic_ai.models import Model

    from redraft.core.settings import Settings
    from redraft.llm.connections import Connections
    from redraft.llm.direct import DirectClient
    from redraft.llm.local import LocalModel
    from redraft.llm.provider_batches import ProviderBatches
    from redraft.llm.providers import Providers, SdkClient

_FIRST_WAVE, _IDLE_SECONDS = 6, 15
_FIRST_REST, _REST = 0.25, 0.08
"""The first wave has to connect, too."""
_SHORTEST_RUN, _LONGEST_RUN = 4, 10


class Gateway:
    """Sends each call to a local model, straight to its server, or through pydantic-ai."""

    def __init__(self, settings: Settings) -> None:
        self._route_to = lru_cache(256)(partial(route_to, settings))
        self._imports: dict[str, asyncio.Future[Any]] = {}
        self._ramps: defaultdict[str, Ramp] = defaultdict(Ramp)
        self._quirks: defaultdict[str, Quirks] = defaultdict(Quirks)
        self._endings: Counter[tuple[str, bool]] = Counter()
        self._local: dict[str, LocalModel] = {}
        self._direct: dict[Route, DirectClient | None] = {}
        self._providers: Providers | None = None
        self._first_with_key: str | None = None
        """It stands in for a main model that is not set, so that `api_key` has only one provider."""

    async def load(self, request: Request) -> None:
        """Get ready to make this call, so that it leaves at once when it has been admitted.

        Raises `NamedFailure` if its model cannot be called, as far as that shows without a call.
        """
        await self._call_for(request, self._quirks[request.model])

    async def complete(self, request: Request) -> Reply:
        """Make one call, when it is its turn. A provider's error is raised for `classify_error`."""
        ramp = self._ramps[request.model]
        number = await ramp.turn(request.delay)
        began = monotonic()
        try:
            reply = await self._learning_quirks(request)
        except Exception as error:
            known = classify_error(error)
            if known and known.cause == "rate_limit":
                ramp.refused(number)
            raise
        if reply.used_up_for:
            ramp.stop()
        ending = self._ending_of(reply, request.model)
        return replace(reply, seconds=monotonic() - began, finish_reason=ending)

    def ramp(self, model: str) -> Ramp:
        """The turns of this process's calls to a model."""
        return self._ramps[model]

    async def batches(self, request: Request) -> ProviderBatches:
        """The batch API of a request's model. Raises `NamedFailure` if it has none."""
        client = None
        if not request.model.startswith(LOCAL):
            route = self._route(request)
            if not route.base_url:
                client = await self._sdk_client(route, Quirks())
        if client is None or client.model.batch_max_requests is None:
            raise NamedFailure(Reason.BAD_MODEL, no_batch_api(request.model))
        api: ProviderBatches = (await self._module("provider_batches")).ProviderBatches(client)
        return api

    async def sdk_model(self, request: Request) -> Model:
        """A request's model as pydantic-ai has it. Raises `NamedFailure` if there can be none."""
        return (await self._sdk_client(self._route(request), self._quirks[request.model])).model

    def quirks(self, model: str) -> Quirks:
        """What a model's server has refused so far."""
        return self._quirks[model]

    def learn(self, error: Exception, request: Request, quirks: Quirks) -> bool:
        """Whether the error of a request, made under `quirks`, tells how to make it so that it works."""
        if learnt := quirks.after(error, request):
            self._quirks[request.model] |= learnt
        return bool(learnt)

    async def close(self) -> None:
        """Close the connections to the servers."""
        if "_connections" in vars(self):
            await self._connections.close()

    def _ending_of(self, reply: Reply, model: str) -> str | None:
        """No ending means a broken reply, but only from a server that usually names one."""
        named, missing = self._endings[model, True], self._endings[model, False]
        self._endings[model, bool(reply.finish_reason)] += 1
        if not reply.finish_reason and missing < 3 * named:
            return "missing"
        return reply.finish_reason

    async def _learning_quirks(self, request: Request) -> Reply:
        while True:
            quirks = self._quirks[request.model]
            call = await self._call_for(request, quirks)
            try:
                return await call(request)
            except Exception as error:
                if not self.learn(error, request, quirks):
                    raise

    async def _call_for(
        self, request: Request, quirks: Quirks
    ) -> Callable[[Request], Awaitable[Reply]]:
        agent = request.of_agent
        if agent and agent.model:
            client = (await self._module("providers")).SdkClient(agent.model)
            return partial(client.complete, quirks=quirks)
        if request.model.startswith(LOCAL):
            if request.image_sizes or (agent and agent.parameters.tool_defs):
                raise NamedFailure(
                    Reason.BAD_MODEL,
                    f"'{request.model}' takes only text. For pictures or tools, serve the model "
                    "with vLLM, Ollama or llama.cpp, and set REDRAFT_BASE_URL.",
                )
            return (await self._local_model(request.model)).complete
        route = self._route(request)
        if route not in self._direct:
            module = await self._module("direct")
            self._direct[route] = module.direct_client(route, self._connections)
        direct = self._direct[route]
        if direct and direct.takes(request, quirks):
            return partial(direct.complete, quirks=quirks)
        return partial((await self._sdk_client(route, quirks)).complete, quirks=quirks)

    async def _sdk_client(self, route: Route, quirks: Quirks) -> SdkClient:
        module = await self._module("providers")
        if self._providers is None:
            self._providers = module.Providers(self._connections)
        return self._providers.client(route, quirks)

    def _route(self, request: Request) -> Route:
        route = self._route_to(request.model, request.main_model or self._first_with_key)
        if route.key and not self._first_with_key:
            self._first_with_key = request.model
        return route

    async def _local_model(self, name: str) -> LocalModel:
        module = await self._module("local")
        if name not in self._local:
            try:
                self._local[name] = module.LocalModel(name.removeprefix(LOCAL))
            except RedraftError as error:
                raise NamedFailure(Reason.BAD_MODEL, str(error)) from None
        return self._local[name]

    @cached_property
    def _connections(self) -> Connections:
        from redraft.llm.connections import Connections

        return Connections()

    async def _module(self, name: str) -> Any:
        """A module of this package, imported in a thread so that other runs go on."""
        if not self._imports:
            # Providers read their own keys, such as OPENAI_API_KEY.
            load_dotenv(".env", encoding="utf-8-sig")
        if name not in self._imports:
            importing = asyncio.to_thread(importlib.import_module, f"{__package__}.{name}")
            self._imports[name] = asyncio.ensure_future(importing)
        module = self._imports[name]
        return module.result() if module.done() else await asyncio.shield(module)


class Withdrawn(Exception):
    """A call was not sent, because the provider refused others while it waited for its turn."""


class Ramp:
    """The turns of one process's calls to one model.

    They go out in growing waves. A provider's limit shows only in its refusals, and hundreds of
    calls sent at once would nearly all be refused before the first of those came back.
    """

    def __init__(self) -> None:
        self.is_overrun = False
        """The latest refusal was one of a run that chance does not explain."""
        self._used = self._widens_at = -math.inf
        self._allowed = self._sent = self._stops = 0
        self._refused: deque[int] = deque(maxlen=10 * _LONGEST_RUN)

    async def turn(self, delay: float) -> int:
        """Wait for this call's turn, and for at least `delay` seconds. Gives its number, or raises `Withdrawn`."""
        stops = self._stops
        if monotonic() - self._used > _IDLE_SECONDS:
            self._allowed, self._sent, self._widens_at = _FIRST_WAVE, 0, monotonic() + _FIRST_REST
            self._refused.clear()
        self._used = monotonic()
        if delay:
            await asyncio.sleep(delay)
        while wait := self._time_to_room():
            await asyncio.sleep(wait)
            if self._stops != stops:
                raise Withdrawn
        self._sent += 1
        return self._sent

    def refused(self, number: int) -> None:
        """Note a refusal. The more calls there have been, the longer the runs that come by chance."""
        self._refused.append(number)
        run = min(_SHORTEST_RUN + number // 12, _LONGEST_RUN)
        self.is_overrun = (
            self._most_within(run, number) >= run or self._most_within(run + 2, number) > run
        )
        if self.is_overrun:
            self.stop()

    def stop(self) -> None:
        """Withdraw the calls that are waiting for their wave. The fleet's pace takes over from here."""
        self._stops += 1

    def _most_within(self, calls: int, number: int) -> int:
        """The most refusals among any so many calls in a row that include this one."""
        refused = {each for each in self._refused if abs(each - number) < calls}
        starts = range(number - calls + 1, number + 1)
        return max(len(refused.intersection(range(first, first + calls))) for first in starts)

    def _time_to_room(self) -> float:
        """Each rest counts from when its wave really left, so a busy process does not skip any."""
        if self._sent < self._allowed:
            return 0
        now = monotonic()
        if now < self._widens_at:
            return self._widens_at - now
        self._allowed += max(2, self._allowed - 3 * len(self._refused))
        self._widens_at = now + _REST
        return 0
