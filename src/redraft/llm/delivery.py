"""Whether a model can take calls at half price, as far as that shows without calling it."""

from __future__ import annotations

from typing import TYPE_CHECKING

from redraft.llm.prices import Prices
from redraft.llm.request import LOCAL
from redraft.llm.routes import route_to

if TYPE_CHECKING:
    from redraft.settings import Settings


def no_batch_api(model: str) -> str:
    """The message for batch delivery on a model that has none."""
    return (
        f"The model '{model}' has no batch API. Batch delivery takes models that are named "
        "openai:, anthropic: or google:, with no base URL. Use one of those, or --delivery now."
    )


async def refusal(settings: Settings, prices: Prices, model: str, delivery: str) -> str | None:
    """Why a model cannot be used with this delivery. Only pydantic-ai has the last word on a batch API."""
    is_named = not (model.startswith(LOCAL) or route_to(settings, model).base_url)
    if delivery == "batch":
        return None if is_named else no_batch_api(model)
    if delivery != "flex":
        return None
    provider, has_flex = model.partition(":")[0] if is_named else "", await prices.has_flex(model)
    # The list of prices lacks Google's flex tier, and OpenAI's newest models.
    if (
        has_flex
        or provider.startswith("google")
        or (has_flex is None and provider.startswith("openai"))
    ):
        return None
    return (
        f"The model '{model}' has no flex tier. Google's models have one, and some of OpenAI's, "
        "such as openai:gpt-5-mini. Use one of those, or --delivery batch or now."
    )
