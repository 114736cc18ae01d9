"""Several servers side by side, fallbacks, strict chat templates and reasoning models."""

import asyncio

import pytest
from hypothesis import given, strategies as st

from redraft import InvalidInput, Job, Settings
from redraft.cli.commands import doctor
from redraft.llm import request
from redraft.llm.gateway import Gateway
from redraft.llm.quirks import strict_turns
from redraft.llm.routes import route_to
from tests.support.model_server import Failure, Message, ModelServer
from tests.support.scripted import state, use_real_models

PROMPT = {"prompt": "Go."}


@pytest.fixture
def model(model, either_client):
    return model


@pytest.fixture
def spare():
    with ModelServer() as server:
        yield server
        server.shutdown()


@pytest.fixture
def both(new_harness, model, spare, monkeypatch):
    monkeypatch.setenv("SPARE_PASS", "spare-secret")
    endpoints = {"spare": {"base_url": spare.url, "api_key_env": "SPARE_PASS"}}
    return lambda **more: new_harness(
        model="m", base_url=model.url, api_key="main-secret", endpoints=endpoints, **more
    )


def keys(server):
    return {(each["model"], each["key"]) for each in server.requests}


def test_a_writer_and_a_judge_each_get_only_their_own_key(both, model, spare):
    spare.script({"issues": [], "score": 1})
    assert both(judge_model="spare:big:latest").run("generate", PROMPT | {"rubric": "Good."}).passed
    assert (keys(model), keys(spare)) == (
        {("m", "Bearer main-secret")},
        {("big:latest", "Bearer spare-secret")},
    )


def test_an_endpoints_key_is_hidden_and_a_missing_one_is_named(both, spare, monkeypatch):
    spare.script(Failure(400, message="Not spare-secret."))
    assert (
        "spare-secret"
        not in both().run("generate", PROMPT, policy={"models": ["spare:x"]}).model_dump_json()
    )
    monkeypatch.delenv("SPARE_PASS")
    result = both().run("generate", PROMPT, policy={"models": ["spare:x"]})
    assert (result.reason, "SPARE_PASS" in result.error, len(spare.requests)) == (
        "bad_key",
        True,
        1,
    )


def test_the_api_key_goes_to_the_first_models_provider_alone():
    settings = Settings(api_key="k", endpoints={"spare": {"base_url": "http://x"}})
    found = [
        route_to(settings, name, "openai:a").key for name in ("openai:b", "anthropic:c", "spare:d")
    ]
    assert found == ["k", None, None]


@pytest.mark.parametrize(
    "endpoints",
    [
        {"a:b": {"base_url": "http://x"}},
        {"local": {"base_url": "http://x"}},
        {"a": {}},
        {"a": {"base_url": "http://x", "api_key_env": "sk-123"}},
    ],
)
def test_an_endpoint_that_cannot_work_is_refused(endpoints):
    with pytest.raises(InvalidInput, match="REDRAFT_ENDPOINTS") as raised:
        Settings.load(endpoints=endpoints)
    assert "sk-123" not in str(raised.value)


def test_calls_move_to_the_fallback_during_an_outage_and_back_afterwards(both, model, spare):
    harness, policy = both(), {"fallback": ["spare:s"]}

    def answered_by(name):
        batch = harness.client.submit_batch(
            "generate", [{"prompt": f"{name} {n}"} for n in range(100)], policy=policy
        )
        harness.drain()
        return [result.attempts[0].model for result in batch.results()]

    model.script(Failure(503))
    assert answered_by("during") == ["spare:s"] * 100 and len(model.requests) < 60
    model.script("fine")
    harness.advance(5)
    assert harness.run("generate", PROMPT, policy=policy).attempts[0].model == "m"
    assert answered_by("after") == ["m"] * 100


def test_when_both_are_down_the_first_to_return_is_used(both, model, spare):
    harness = both()
    model.script(Failure(503))
    spare.script(Failure(503))
    sessions = [
        harness.client.submit("generate", {"prompt": f"{n}"}, policy={"fallback": ["spare:s"]})
        for n in range(9)
    ]
    for _ in range(10):
        harness.advance(2)
    model.script("fine")
    harness.drain()
    assert {each.get().attempts[0].model for each in sessions} == {
        "m"
    } and harness._clock.offset < 35


def test_a_call_that_timed_out_goes_to_the_fallback_next(both, model, spare, time_out):
    model.reply = lambda body: time_out() or model.hang(body)
    result = both().run("generate", PROMPT, policy={"fallback": ["spare:s"]})
    assert (result.attempts[0].model, result.usage.lost_calls) == ("spare:s", 1)


@given(
    st.lists(
        st.builds(
            request.Message,
            st.sampled_from(["system", "user", "assistant"]),
            st.text("ab ", max_size=3),
        )
    )
)
def test_any_conversation_fits_a_strict_template_and_loses_no_text(messages):
    turns = strict_turns(messages)
    roles = [turn.role for turn in turns[turns[0].role == "system" :]]
    assert roles == (["user", "assistant"] * len(roles))[: len(roles)] != []
    assert sum(turn.content.count("a") for turn in turns) == sum(
        each.content.count("a") for each in messages
    )


@pytest.mark.parametrize("takes_system", [True, False])
def test_a_server_with_a_strict_template_takes_a_flow_and_a_typed_call(
    new_harness, model, takes_system
):
    def strict(body):
        roles = [message["role"] for message in body["messages"]]
        if "system" in roles and not takes_system:
            return Failure(400, message="System role not supported")
        roles = roles[roles[0] == "system" :]
        return (
            "7"
            if roles == (["user", "assistant"] * 9)[: len(roles)]
            else Failure(400, message="Wrong roles.")
        )

    async def untidy(input, ctx):
        turns = [
            ("assistant", "Hello."),
            ("user", "One."),
            ("system", "Late rule."),
            ("user", "Two."),
        ]
        ctx.messages += [request.Message(*turn) for turn in turns]
        return await ctx.chat("Three.", system="A rule.", output=int)

    model.reply = strict
    assert new_harness(base_url=model.url).run(Job(untidy), None).output == 7


def thinker(needs, most=10**9):
    def reply(body):
        limit = body["max_tokens"]
        if limit > most:
            return Failure(400, message=f"max_tokens is too large: at most {most}.")
        used = min(limit, needs)
        usage = {"prompt_tokens": 5, "completion_tokens": used, "total_tokens": used + 5}
        return Message("OK", usage=usage) if limit > needs else Message("", "length", usage=usage)

    return reply


def test_the_output_limit_is_raised_for_a_model_that_thinks(new_harness, model):
    model.reply, harness = thinker(5000), new_harness(base_url=model.url)
    first, second = (harness.run("generate", {"prompt": word}) for word in "ab")
    assert (first.passed, len(first.attempts), first.usage.calls, second.usage.calls) == (
        True,
        1,
        2,
        1,
    )
    assert first.usage.tokens + second.usage.tokens == model.tokens


def test_but_only_within_the_budget(new_harness, model):
    model.reply = thinker(5000)
    result = new_harness(base_url=model.url).run("generate", PROMPT, policy={"max_tokens": 6000})
    assert state(result) == ("exhausted", "budget") and model.tokens <= 6000


@pytest.mark.parametrize(
    ("settings", "reply"),
    [({"max_output_tokens": 2048}, thinker(5000)), ({}, thinker(5000, most=4096))],
)
def test_a_batch_stops_early_when_the_limit_cannot_be_raised(new_harness, model, settings, reply):
    model.reply, harness = reply, new_harness(base_url=model.url, **settings)
    batch = harness.client.submit_batch(
        "generate", [{"prompt": f"{n}"} for n in range(500)], first_wave=4
    )
    harness.drain()
    status = batch.status()
    assert (status.reason, "--max-output-tokens" in status.message) == ("output_limit", True)
    assert status.usage.calls <= 16


@pytest.mark.parametrize(
    ("needs", "settings", "level"),
    [(100, {}, "ok"), (5000, {}, "warn"), (5000, {"max_output_tokens": 99}, "fail")],
)
def test_doctor_finds_a_model_that_thinks(model, needs, settings, level):
    model.reply = thinker(needs)
    finding = asyncio.run(doctor._model(Settings(base_url=model.url, **settings), "m", call=True))
    assert (finding.level, "--max-output-tokens" in finding.message) == (level, True)


def test_a_provider_that_says_its_limit_is_used_up_is_not_called_until_there_is_room(
    new_harness, model
):
    spent = {"x-ratelimit-remaining-tokens": "1", "x-ratelimit-reset-tokens": "20s"}
    model.script(Message("one", headers=spent), "two")
    harness = new_harness(base_url=model.url)
    assert isinstance(harness.model, Gateway)
    assert harness.run("generate", PROMPT).passed and harness._clock.offset == 0
    assert harness.run("generate", PROMPT).passed and 15 < harness._clock.offset < 21


def test_headers_meant_for_openai_reach_no_endpoint(both, spare, monkeypatch):
    monkeypatch.setenv("OPENAI_CUSTOM_HEADERS", "Authorization: Bearer openai-secret")
    both().run("generate", PROMPT, policy={"models": ["spare:x"]})
    assert keys(spare) == {("x", "Bearer spare-secret")}


def test_with_no_main_model_the_key_still_goes_to_one_provider(
    new_harness, model, spare, monkeypatch
):
    monkeypatch.setenv("OPENAI_BASE_URL", model.url)
    monkeypatch.setenv("OLLAMA_BASE_URL", spare.url)

    async def two(input, ctx):
        await ctx.chat("One.", model="openai-chat:gpt-4o-mini")
        return await ctx.chat("Two.", model="ollama:q")

    harness = new_harness(model=None, api_key="main-secret")
    use_real_models(harness)
    assert harness.run(Job(two), None).passed
    assert keys(model) == {("gpt-4o-mini", "Bearer main-secret")} and "secret" not in str(
        keys(spare)
    )


def test_a_row_that_is_too_long_lowers_no_other_rows_limit(new_harness, model):
    thinking, too_long = (
        thinker(5000),
        Failure(400, "context_length_exceeded", "Input is too long."),
    )
    model.reply = lambda body: too_long if "Long" in str(body["messages"]) else thinking(body)
    harness = new_harness(model="m", base_url=model.url)
    reasons = [
        harness.run("generate", {"prompt": each}).status for each in ("One.", "Long.", "Two.")
    ]
    assert reasons == ["passed", "failed", "passed"] and model.requests[-1]["max_tokens"] == 8192


@pytest.mark.parametrize("fault", [Failure(500), Failure(504)], ids=["500", "504"])
def test_a_row_that_fails_on_the_fallback_too_ends(both, model, spare, fault):
    model.reply = spare.reply = lambda body: fault if "Row 7." in str(body["messages"]) else "OK"
    harness, rows = both(), [{"prompt": f"Row {n}."} for n in range(30)]
    batch = harness.client.submit_batch("generate", rows, policy={"fallback": ["spare:s"]})
    harness.drain()
    assert (batch.status().counts["failed"], batch.status().counts["passed"]) == (1, 29)
    assert harness._clock.offset < 100
    assert batch.status().usage.lost_calls <= 16
