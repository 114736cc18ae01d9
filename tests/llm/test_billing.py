"""Spend is counted as the provider bills it, and a budget holds by that bill."""

import asyncio
from types import SimpleNamespace

import pytest
from anthropic.types import Usage as AnthropicUsage
from google.genai.types import GenerateContentResponseUsageMetadata as GeminiUsage
from pydantic_ai.usage import RunUsage

from redraft import Job, Settings, Usage
from redraft.llm.billing import Billed, billed_in
from redraft.llm.prices import Prices
from tests.support.model_server import Message, Raw, last_prompt
from tests.support.scripted import state, use_real_models


@pytest.fixture
def model(model, either_client):
    return model


def chat_usage(input, output, total=None, **more):
    return {
        "prompt_tokens": input,
        "completion_tokens": output,
        "total_tokens": total or input + output,
        **more,
    }


def thinking(body):
    thought = body["max_tokens"] - 10
    return Message("OK", usage=chat_usage(100, 10, 110 + thought)), 100 * 1.25e-6 + (
        10 + thought
    ) * 10e-6


def cache_writes(body):
    size = len(last_prompt(body))
    usage = chat_usage(size, 1, prompt_tokens_details={"cache_write_tokens": size})
    return Message("OK", usage=usage), size * 6.25e-6 + 30e-6


def priority(body):
    usage = chat_usage(100, body["max_tokens"])
    return Message("OK", usage=usage, beside={"service_tier": "priority"}), 100 * 0.25e-6 + body[
        "max_tokens"
    ] * 1e-6


def own_cost(body):
    cost = 3 * (100 * 0.15e-6 + 100 * 0.6e-6)
    return Message("OK", usage=chat_usage(100, 100, cost=cost)), cost


def cost_in_ticks(body):
    return Message("OK", usage=chat_usage(100, 100, cost_in_usd_ticks=2_000_000)), 0.0002


def thinking_beyond_the_limit(body):
    usage = chat_usage(100, 10, 3110, completion_tokens_details={"reasoning_tokens": 3000})
    return Message("OK", usage=usage), 100 * 0.3e-6 + 3010 * 0.5e-6


def cost_in_a_header(body):
    return Message(
        "OK", usage=chat_usage(100, 100), headers={"x-litellm-response-cost": "0.0002"}
    ), 0.0002


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("name", "provider", "cap"),
    [
        ("gpt-5", thinking, 0.05),
        ("gpt-5.6", cache_writes, 0.3),
        ("gpt-4o-mini", priority, 0.004),
        ("gpt-4o-mini", own_cost, 0.004),
        ("gpt-4o-mini", cost_in_a_header, 0.004),
        ("gpt-4o-mini", cost_in_ticks, 0.004),
        ("grok-3-mini", thinking_beyond_the_limit, 0.02),
    ],
)
def test_a_budget_holds_by_the_servers_own_bill(new_harness, model, name, provider, cap, stream):
    bills = []

    def reply(body):
        message, cost = provider(body)
        bills.append(cost)
        return message

    async def ask(input, ctx):
        return await ctx.chat("x" * 4000, stream=stream)

    model.reply = reply
    harness = new_harness(model=name, base_url=model.url, max_output_tokens=200)
    harness.include(Job(ask))
    batch = harness.client.submit_batch("ask", range(40), budget_cost=cap)
    harness.drain()
    status = batch.status()
    assert (status.reason, status.usage.cost) == ("budget", pytest.approx(sum(bills)))
    assert 0.1 * cap < sum(bills) <= cap


@pytest.mark.parametrize(
    ("usage", "billed"),
    [
        (chat_usage(10, 5, 115), Billed(10, 105, reasoning=100)),
        (
            chat_usage(10, 50, completion_tokens_details={"reasoning_tokens": 40}),
            Billed(10, 50, reasoning=40),
        ),
        (chat_usage(10, 5, prompt_cache_hit_tokens=8), Billed(10, 5, 8)),
        (
            {"input_tokens": 10, "output_tokens": 5, "input_tokens_details": {"cached_tokens": 4}},
            Billed(10, 5, 4),
        ),
        (
            AnthropicUsage(
                input_tokens=10,
                output_tokens=5,
                cache_read_input_tokens=100,
                cache_creation_input_tokens=20,
            ),
            Billed(130, 5, 100, 20),
        ),
        (
            RunUsage(
                input_tokens=130, output_tokens=5, cache_read_tokens=100, cache_write_tokens=20
            ),
            Billed(130, 5, 100, 20),
        ),
        (
            GeminiUsage(
                prompt_token_count=10,
                candidates_token_count=5,
                thoughts_token_count=9,
                total_token_count=24,
            ),
            Billed(10, 14, reasoning=9),
        ),
        (
            chat_usage(
                1, 1, cost=0.01, is_byok=True, cost_details={"upstream_inference_cost": 0.2}
            ),
            Billed(1, 1, cost=0.01 + 0.2),
        ),
        (chat_usage(1, 1, cost="soon"), Billed(1, 1)),
        (SimpleNamespace(), Billed()),
    ],
)
def test_every_shape_of_usage_is_read(usage, billed):
    assert billed_in(usage) == billed


def test_anthropics_cache_is_counted_for_a_jobs_own_call_and_for_chat(
    new_harness, model, monkeypatch
):
    usage = {
        "input_tokens": 10,
        "output_tokens": 20,
        "cache_read_input_tokens": 1000,
        "cache_creation_input_tokens": 300,
        "cache_creation": {"ephemeral_5m_input_tokens": 200, "ephemeral_1h_input_tokens": 100},
    }

    async def both(own, ctx):
        return await (ctx.charge(AnthropicUsage(**usage)) if own else ctx.chat("Go.")) or "OK"

    reply = {
        "id": "1",
        "type": "message",
        "role": "assistant",
        "model": "claude-haiku-4-5",
        "stop_reason": "end_turn",
    }
    model.script(Raw(body=reply | {"content": [{"type": "text", "text": "OK"}], "usage": usage}))
    monkeypatch.setenv("ANTHROPIC_BASE_URL", model.url)
    harness = new_harness(model="anthropic:claude-haiku-4-5", api_key="sk-own")
    use_real_models(harness)
    for own in (True, False):
        used = harness.run(Job(both), own).usage
        assert (used.tokens, used.cost) == (
            1330,
            pytest.approx((10 + 20 * 5 + 1000 * 0.1 + 200 * 1.25 + 100 * 2) / 1e6),
        )


@pytest.mark.parametrize(
    ("name", "base_url", "priced"),
    [
        ("deepseek-r1:7b", "http://127.0.0.1:11434/v1", False),
        ("gpt-oss-20b", "http://gpu-box:8000/v1", False),
        ("ollama:deepseek-r1:7b", None, False),
        ("mistral-nemo", "http://127.0.0.1:8000/v1", False),
        ("kimi-k2", "http://127.0.0.1:8000/v1", False),
        ("gpt-4o-mini", "http://127.0.0.1:4000/v1", True),
        ("claude-haiku-4-5", "http://127.0.0.1:4000/v1", True),
        ("deepseek-chat", "http://127.0.0.1:4000/v1", True),
        ("llama-3.1-8b-instant", "https://api.groq.com/openai/v1", True),
        ("deepseek:deepseek-r1", None, True),
    ],
)
def test_a_model_on_ones_own_server_is_not_priced_as_the_hosted_one(name, base_url, priced):
    bound = asyncio.run(Prices(Settings(base_url=base_url)).bound(name, 100))
    assert (bound is not None) == priced


def test_a_call_that_asks_for_the_standard_tier_reserves_no_more_than_that():
    async def bounds():
        prices = Prices(Settings())
        return [
            await prices.bound("openai:gpt-4o-mini", 1000, each)
            for each in ({}, {"service_tier": "default"})
        ]

    assert asyncio.run(bounds()) == [pytest.approx((250e-6, 1e-6)), pytest.approx((150e-6, 0.6e-6))]


def greedy(calls, *, reserves=True, raises=False, score=0):
    async def own(input, ctx):
        if reserves:
            await ctx.reserve(50, 50)
        calls.append(input)
        if raises:
            raise ConnectionError("The reply never came.")
        await ctx.charge(input_tokens=350, output_tokens=350)
        return f"draft {len(calls)}"

    job = Job(own)
    job.scorer(lambda draft: score)
    return job


@pytest.mark.parametrize("reserves", [True, False])
def test_an_own_call_beyond_its_reserve_is_shown_and_stops_the_session_at_its_cap(
    harness, caplog, reserves
):
    calls = []
    result = harness.run(
        greedy(calls, reserves=reserves), None, policy={"max_tokens": 500, "max_attempts": 9}
    )
    assert (*state(result), len(calls), result.output) == ("exhausted", "budget", 1, "draft 1")
    assert (result.usage.tokens, result.usage.overruns) == (700, reserves)
    assert ("were reserved" in caplog.text) == reserves


def test_later_reserves_allow_for_what_own_calls_have_used_beyond_them(harness):
    calls = []
    harness.run(job := greedy(calls, score=1), "first")
    batch = harness.client.submit_batch(job, range(100), budget_tokens=5000)
    harness.drain()
    assert (batch.status().reason, batch.status().spent_tokens) == ("budget", 4900)


def test_an_own_call_that_dies_before_its_charge_is_shown_and_counts_towards_the_cap(forgiving):
    calls = []
    result = forgiving.run(
        greedy(calls, raises=True), None, policy={"max_tokens": 250, "max_errors": 9}
    )
    assert (*state(result), len(calls)) == ("exhausted", "budget", 2)
    assert (result.usage.lost_calls, result.usage.lost_tokens, result.usage.tokens) == (2, 200, 0)


def test_an_error_that_reports_a_cost_is_counted_at_that_cost(new_harness, model):
    usage = {"prompt_tokens": 10, "completion_tokens": 9, "cost": 0.02}
    model.script(
        Raw(200, {"error": {"code": 502, "message": "Upstream went away"}, "usage": usage})
    )
    harness = new_harness(model="m", base_url=model.url, prices={"m": {"input": 1, "output": 1}})
    result = harness.run("generate", {"prompt": "Go."}, policy={"max_cost": 0.05})
    assert (result.reason, len(model.requests), result.usage.cost) == ("budget", 2, 0.04)


@pytest.mark.parametrize("price", [0, 0.15])
def test_a_fee_on_a_small_call_is_reserved_for_as_a_fee(price):
    async def bound():
        prices = Prices(Settings(prices={"m": {"input": price, "output": price}}))
        await prices.cost("m", Billed(10, 5, cost=0.005))
        fixed, each = await prices.bound("m", 100)
        return fixed + 1000 * each

    assert 0.005 <= asyncio.run(bound()) < 0.006


def test_a_billed_error_adds_its_cost_though_it_is_no_call():
    assert (Usage(calls=1, cost=1) + Usage(input_tokens=7, cost=5)).cost == 6


@pytest.mark.parametrize(
    ("name", "tier", "factor"),
    [
        ("google:gemini-2.5-flash", "flex", 0.5),
        ("google:gemini-2.5-flash", "priority", 1.8),
        ("openai:gpt-5", "flex", 0.5),
    ],
)
def test_a_tier_has_its_own_price(name, tier, factor):
    prices = Prices(Settings())
    usual, in_tier = (
        asyncio.run(Prices.cost(prices, name, Billed(1000, 1000, tier=each)))
        for each in (None, tier)
    )
    assert in_tier == pytest.approx(factor * usual)


def test_a_price_from_the_settings_makes_a_write_to_the_cache_dearer():
    prices = Prices(Settings(prices={"m": {"input": 1, "output": 1}}))
    assert asyncio.run(prices.cost("m", Billed(10**6, 0, cache_write=10**6))) == pytest.approx(1.25)


def test_vertex_keeps_its_price_for_a_model_that_the_gemini_api_has_replaced():
    cost = asyncio.run(Prices(Settings()).cost("google-vertex:gemini-2.5-pro", Billed(1000, 1000)))
    assert cost == pytest.approx((1.25 + 10) / 1000)
