"""What a model's tokens cost: from the `prices` setting, else from genai-prices."""

from __future__ import annotations

import asyncio
import importlib
from typing import TYPE_CHECKING, Any

from redraft.llm.request import LOCAL

if TYPE_CHECKING:
    from redraft.settings import Settings


class Prices:
    """The prices of models, each looked up once."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._library: Any = None
        self._lookups: dict[str, dict[str, str] | None] = {}

    async def cost(
        self, model: str, input_tokens: int, output_tokens: int, cached_tokens: int = 0
    ) -> float | None:
        """US dollars, or None if the model has no price."""
        parts = await self._parts(model, input_tokens, output_tokens, cached_tokens)
        return None if parts is None else sum(parts)

    async def bound(self, model: str, input_tokens: int) -> tuple[float, float] | None:
        """The cost of this much input, and of each output token after it.

        Price tiers rise with the input's length, so a bound on the input also bounds the rates.
        """
        return await self._parts(model, input_tokens, 1, 0)

    async def _parts(
        self, model: str, input_tokens: int, output_tokens: int, cached_tokens: int
    ) -> tuple[float, float] | None:
        if price := self._settings.prices.get(model):
            return input_tokens * price.input / 1e6, output_tokens * price.output / 1e6
        if model.startswith(LOCAL):
            return 0.0, 0.0
        if model not in self._lookups:
            self._lookups[model] = await asyncio.to_thread(self._find, model)
        if (lookup := self._lookups[model]) is None:
            return None
        usage = self._library.Usage(
            input_tokens=input_tokens,
            output_tokens=output_tokens,
            cache_read_tokens=min(cached_tokens, input_tokens),
        )
        priced = self._library.calc_price(usage, **lookup)
        return float(priced.total_price - priced.output_price), float(priced.output_price)

    def _find(self, model: str) -> dict[str, str] | None:
        self._library = importlib.import_module("genai_prices")
        provider, _, name = model.partition(":")
        if url := self._settings.base_url:
            lookups = [{"model_ref": model, "provider_api_url": url}, {"model_ref": model}]
        else:
            lookups = [{"model_ref": name, "provider_id": provider}, {"model_ref": name or model}]
        for lookup in lookups:
            try:
                self._library.calc_price(self._library.Usage(input_tokens=1), **lookup)
            except LookupError:
                continue
            return lookup
        return None


def no_price(model: str) -> str:
    """The message for a budget in money on a model that has no price."""
    return (
        f"A budget in money needs a price, and the model '{model}' has none. Give it in dollars "
        f"""per million tokens: REDRAFT_PRICES='{{"{model}": {{"input": 0.15, "output": 0.6}}}}'"""
    )
