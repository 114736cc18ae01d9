"""What a model's tokens cost: from the `prices` setting, else from genai-prices."""

from __future__ import annotations

import asyncio
import importlib
import math
import re
import time
from collections.abc import Mapping
from datetime import datetime, timedelta
from functools import lru_cache
from typing import TYPE_CHECKING, Any, NamedTuple

from redraft.core.attempt import Usage
from redraft.llm.billing import Billed
from redraft.llm.request import LOCAL
from redraft.llm.routes import route_to

if TYPE_CHECKING:
    from redraft.core.settings import Settings

# Any other model on an unknown server may be someone's own copy, though a company sells it by that name.
_CLOSED_WEIGHTS = re.compile(
    r"(^|[/.])((chat)?gpt-(?!oss)|o\d|codex|claude|gemini|grok|sonar|nova-|deepseek-(chat|reasoner)$"
    r"|mistral-(medium|large-latest)|qwen[\d.]*-(max|plus|turbo|flash))",
    re.IGNORECASE,
)
BUDGETING, WEIGHING = "A budget in money", "A ladder that weighs costs"
"""What needs a price."""
_MOST_MARKUP = 4
_STEP = 1000
"""Rates rise with the input's length, at multiples of this many tokens."""
_HALF_PRICE = ("batch", "flex")
_AT_MOST_STANDARD = {"default", "flex", "standard_only", "on_demand"}
_TIERS = {
    **{(provider, "batch"): 0.5 for provider in ("openai", "anthropic", "google")},
    ("openai", "flex"): 0.5,
    ("openai", "priority"): 2,
    ("google", "flex"): 0.5,
    ("google", "priority"): 1.8,
}
"""What a tier usually costs, against the standard price."""
_WRITE, _WRITE_1H = 1.25, 2
"""What a write to the cache usually costs, against input, where a provider bills one."""
_VERTEX = re.compile(r"^google-(vertex|cloud):|aiplatform\.googleapis\.com")
_REROUTED = re.compile(r"From (\d{4}-\d\d-\d\d) the Gemini API routes")


class Rates(NamedTuple):
    """US dollars for a request, and for one token of each kind."""

    request: float = 0
    input: float = 0
    cache_read: float = 0
    cache_write: float = 0
    cache_write_1h: float = 0
    output: float = 0

    def times(self, factor: float) -> Rates:
        """Each of them, multiplied."""
        return Rates(*(each * factor for each in self))

    def cost(self, billed: Billed) -> float:
        """What these tokens come to."""
        read = min(billed.cache_read, billed.input)
        written = min(billed.cache_write, billed.input - read)
        for_an_hour = min(billed.cache_write_1h, written)
        return (
            self.request
            + (billed.input - read - written) * self.input
            + read * self.cache_read
            + (written - for_an_hour) * self.cache_write
            + for_an_hour * self.cache_write_1h
            + billed.output * self.output
        )


class _Listing(NamedTuple):
    """A model in genai-prices."""

    provider: str
    name: str
    as_of: datetime | None = None
    """The time whose price holds for it, if that is not now."""


class Prices:
    """The prices of models, each looked up once, and what their providers have charged on top."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._listings: dict[str, asyncio.Future[_Listing | None]] = {}
        self._markups: dict[str, float] = {}
        self._fees: dict[str, float] = {}

    async def cost(self, model: str, billed: Billed) -> float | None:
        """US dollars, or None if the model has no price. The provider's own figure wins."""
        rates = await self._rates(model, billed.input, billed.tier)
        listed = rates.cost(billed) if rates else None
        if billed.cost is None:
            return listed
        if listed is not None and billed.cost > listed * self._markups.get(model, 1.001):
            # What is far above the list is more likely a fee for the call than a dearer token.
            markup = min(billed.cost / listed, _MOST_MARKUP) if listed else 1
            self._markups[model] = markup
            self._fees[model] = max(self._fees.get(model, 0), billed.cost - listed * markup)
        return billed.cost

    async def usage(self, model: str, billed: Billed, *, calls: int = 1) -> Usage:
        """What a bill adds to a session's usage."""
        return usage_of(billed, await self.cost(model, billed), calls)

    async def of_a_token(self, model: str, delivery: str) -> tuple[float, float] | None:
        """The usual price of an input token and of an output token, or None if there is none."""
        rates = await self._rates(model, 1, delivery if delivery in _HALF_PRICE else None)
        return (rates.input, rates.output) if rates else None

    async def has_flex(self, model: str) -> bool | None:
        """Whether genai-prices has a lower price in the flex tier. None if it lacks the model."""
        flex, usual = [await self._listed(model, 1, tier) for tier in ("flex", None)]
        return flex != usual if flex else None

    async def bound(
        self,
        model: str,
        input_tokens: int,
        settings: Mapping[str, Any] | None = None,
        tier: str | None = None,
    ) -> tuple[float, float] | None:
        """The most that this much input can cost under these settings, and each output token after it.

        A provider may write any input to its cache, and an account may have priority as its default tier.
        Only a batch is sure of its `tier`.
        """
        asked = _choices(settings) if settings else set()
        tiers: list[str | None] = [tier]
        if not tier:
            tiers += asked - _AT_MOST_STANDARD
            if not asked & _AT_MOST_STANDARD:
                tiers.append("priority")
        found = []
        for possible in tiers:
            if rates := await self._rates(model, input_tokens, possible):
                found.append(rates)
        if not found:
            return None
        dearest, markup = _dearest(*found), self._markups.get(model, 1)
        each = max(
            dearest.input, dearest.cache_write, dearest.cache_write_1h if "1h" in asked else 0
        )
        fixed = markup * (dearest.request + input_tokens * each) + self._fees.get(model, 0)
        return fixed, markup * dearest.output

    async def _rates(self, model: str, input_tokens: int, tier: str | None) -> Rates | None:
        if price := self._settings.prices.get(model):
            read = price.input if price.cache_read is None else price.cache_read
            write = _WRITE * price.input if price.cache_write is None else price.cache_write
            given = Rates(0, price.input, read, write, write * _WRITE_1H / _WRITE, price.output)
            return given.times(0.5e-6 if tier in _HALF_PRICE else 1e-6)
        if model.startswith(LOCAL):
            return Rates()
        rates = await self._listed(model, input_tokens, tier)
        if rates is None or tier is None:
            return rates
        listing = self._listings[model].result()
        factor = _TIERS.get((listing.provider, tier)) if listing else None
        # genai-prices gives the standard price for a tier that it lacks.
        if factor and rates == await self._listed(model, input_tokens, None):
            return rates.times(factor)
        return rates

    async def _listed(self, model: str, input_tokens: int, tier: str | None) -> Rates | None:
        if model not in self._listings:
            self._listings[model] = asyncio.ensure_future(asyncio.to_thread(self._find, model))
        finding = self._listings[model]
        listing = finding.result() if finding.done() else await asyncio.shield(finding)
        if listing is None:
            return None
        size = max(1, math.ceil(input_tokens / _STEP)) * _STEP
        return _listed_rates(listing, size, tier, int(time.time() // 60))

    def _find(self, model: str) -> _Listing | None:
        library = importlib.import_module("genai_prices")
        route = route_to(self._settings, model)
        if route.base_url:
            name, server = route.name, {"provider_api_url": route.base_url}
        else:
            provider, _, name = model.partition(":")
            name = name or model
            server = {"provider_id": provider}
        for where in (server, {}) if _CLOSED_WEIGHTS.search(name) else (server,):
            try:
                found = library.calc_price(library.Usage(input_tokens=1), name, **where)
            except LookupError:
                continue
            # genai-prices has one price for both, but Vertex goes on serving a model that the
            # Gemini API has replaced with another.
            rerouted = _REROUTED.search(found.model.price_comments or "")
            if rerouted and _VERTEX.search(str(route.base_url or model)):
                day_before = datetime.fromisoformat(f"{rerouted[1]}T00:00Z") - timedelta(days=1)
                return _Listing(found.provider.id, name, day_before)
            return _Listing(found.provider.id, name)
        return None


def usage_of(billed: Billed, cost: float | None, calls: int) -> Usage:
    """The usage of so many calls. With no `cost`, they count as having no price."""
    return Usage(
        input_tokens=billed.input,
        output_tokens=billed.output,
        cost=cost or 0,
        calls=calls,
        unpriced_calls=calls if cost is None else 0,
    )


@lru_cache(256)
def _dearest(*rates: Rates) -> Rates:
    return Rates(*map(max, zip(*rates, strict=True)))


@lru_cache(1024)
def _listed_rates(listing: _Listing, size: int, tier: str | None, minute: int) -> Rates:
    """The rates for an input of this size. Some change with the time of day, hence the minute."""
    library = importlib.import_module("genai_prices")
    if not tier:
        context = None
    elif tier == "batch":
        context = {"processing": tier}
    elif tier == "fast" and listing.provider == "anthropic":
        context = {"speed": tier}
    else:
        context = {"service_tier": tier}

    def price(input_tokens: int = size, **tokens: int) -> float:
        usage = library.Usage(input_tokens=input_tokens, **tokens)
        found = library.calc_price(
            usage,
            listing.name,
            provider_id=listing.provider,
            price_context=context,
            genai_request_timestamp=listing.as_of,
        )
        return found.total_price  # type: ignore[no-any-return]

    request = price(0)

    def each(**tokens: int) -> float:
        return float((price(**tokens) - request) / size)

    return Rates(
        float(request),
        input=each(),
        cache_read=each(cache_read_tokens=size),
        cache_write=each(cache_write_tokens=size),
        cache_write_1h=each(cache_write_tokens=size, cache_write_1h_tokens=size),
        output=float(price(output_tokens=1) - price()),
    )


def _choices(settings: Mapping[str, Any]) -> set[str]:
    """The tiers, speeds and cache lifetimes that a call's settings ask for."""
    extra = settings.get("extra_body")
    named = {**settings, **(extra if isinstance(extra, Mapping) else {})}
    return {
        value
        for name, value in named.items()
        if isinstance(value, str)
        and (name.endswith(("service_tier", "speed")) or ("cache" in name and value == "1h"))
    }


def no_price(model: str, what: str = BUDGETING) -> str:
    """The message for a model that has no price, where `what` needs one."""
    return (
        f"{what} needs a price, and the model '{model}' has none. Give it in dollars "
        "per million tokens, or 0 if it is free: "
        f"""REDRAFT_PRICES='{{"{model}": {{"input": 0.15, "output": 0.6}}}}'"""
    )
