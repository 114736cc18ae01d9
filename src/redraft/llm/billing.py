"""What a provider says that it will bill for a call, read from any of the shapes of usage."""

from __future__ import annotations

from collections.abc import Mapping
from decimal import Decimal
from typing import Any, NamedTuple

_CACHE_READ = (
    "cache_read_tokens",
    "prompt_tokens_details.cached_tokens",
    "input_tokens_details.cached_tokens",
    "prompt_cache_hit_tokens",
    "cached_content_token_count",
    "cachedContentTokenCount",
)
_CACHE_WRITE = (
    "cache_write_tokens",
    "prompt_tokens_details.cache_write_tokens",
    "input_tokens_details.cache_write_tokens",
)


class Billed(NamedTuple):
    """A call's tokens. `input` includes the cached ones, and `output` the reasoning."""

    input: int = 0
    output: int = 0
    cache_read: int = 0
    cache_write: int = 0
    cache_write_1h: int = 0
    """Those of the cache writes that are kept for an hour, and cost more."""
    reasoning: int = 0
    cost: float | None = None
    """US dollars, if the provider says."""
    tier: str | None = None
    """The service tier, such as "priority"."""


def billed_in(usage: Any) -> Billed:
    """Read a usage object or dict of pydantic-ai, OpenAI and its kin, Anthropic or Gemini."""
    is_dict = isinstance(usage, dict)

    def find(*paths: str) -> Any:
        for path in paths:
            found = usage.get(path) if is_dict and "." not in path else _at(usage, path)
            if found:
                return found
        return 0

    # Anthropic counts its cache beside the input. All others count it within.
    read_apart = find("cache_read_input_tokens")
    written_apart = find("cache_creation_input_tokens")
    input = find("prompt_tokens", "prompt_token_count", "promptTokenCount")
    if not input:
        input = find("input_tokens") + read_apart + written_apart
    said = find(
        "output_tokens", "completion_tokens", "candidates_token_count", "candidatesTokenCount"
    )
    # Gemini and xAI count thinking in the total alone, and bill it as output.
    hidden = 0
    if input:
        total = find("total_tokens", "total_token_count", "totalTokenCount")
        hidden = max(0, total - input - said)
    reasoning = find(
        "output_reasoning_tokens",
        "completion_tokens_details.reasoning_tokens",
        "output_tokens_details.reasoning_tokens",
    )
    tier = "fast" if find("speed") == "fast" else find("service_tier")
    return Billed(
        input,
        said + hidden,
        cache_read=read_apart or find(*_CACHE_READ),
        cache_write=written_apart or find(*_CACHE_WRITE),
        cache_write_1h=find("cache_write_1h_tokens", "cache_creation.ephemeral_1h_input_tokens"),
        reasoning=max(reasoning, hidden),
        cost=_reported_cost(usage),
        tier=tier if isinstance(tier, str) else None,
    )


def with_charges(billed: Billed, tier: object, headers: Mapping[str, str]) -> Billed:
    """The usage, with the tier and the cost that the rest of its response gives."""
    # LiteLLM says 0 for a model that it has no price for.
    in_header = dollars(headers.get("x-litellm-response-cost")) or None
    return billed._replace(
        tier=str(tier) if tier else billed.tier,
        cost=in_header if billed.cost is None else billed.cost,
    )


def dollars(value: Any) -> float | None:
    """A reported cost as a number, or None if it is not one."""
    if not isinstance(value, int | float | Decimal | str):
        return None
    try:
        amount = float(value)
    except ValueError:
        return None
    return amount if 0 <= amount <= 10**6 else None


def _reported_cost(usage: Any) -> float | None:
    cost = _at(usage, "logfire_ai_gateway.cost") or _at(usage, "cost")
    if cost is None:
        ticks = _at(usage, "cost_in_usd_ticks")  # xAI's
        return dollars(ticks / 10**10) if isinstance(ticks, int) else None
    total = dollars(_at(cost, "total_cost") or cost)  # Perplexity itemises it
    if total is not None and _at(usage, "is_byok"):  # OpenRouter's own part is then only a fee
        total += dollars(_at(usage, "cost_details.upstream_inference_cost")) or 0
    return total


def _at(value: Any, path: str) -> Any:
    for name in path.split("."):
        if value is None:
            break
        value = (
            value.get(name) if isinstance(value, (dict, Mapping)) else getattr(value, name, None)
        )
    return value
