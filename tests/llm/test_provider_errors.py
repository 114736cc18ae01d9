"""Every provider's errors, on every path that calls a model."""

import asyncio
import json

import pytest
from anthropic import AsyncAnthropic
from openai import AsyncOpenAI
from pydantic_ai import Agent
from pydantic_ai.models.openai import OpenAIChatModel
from pydantic_ai.providers.openai_compatible import OpenAICompatibleProvider

from redraft import Job, Settings
from redraft.cli.commands import doctor
from redraft.llm.errors import used_up_for
from tests.support.marks import long
from tests.support.model_server import Message, ModelServer, Raw
from tests.support.providers import BEHAVIOURS
from tests.support.scripted import state, use_real_models

OWN_CLIENTS = {
    "openai": ("openai:gpt-4o-mini", "OPENAI_BASE_URL"),
    "azure": ("azure:gpt-4o-mini", "AZURE_OPENAI_ENDPOINT"),
    "anthropic": ("anthropic:claude-haiku-4-5", "ANTHROPIC_BASE_URL"),
    "google": ("google:gemini-2.5-flash", "GOOGLE_GEMINI_BASE_URL"),
    "groq": ("groq:llama-3.1-8b-instant", "GROQ_BASE_URL"),
    "ollama": ("ollama:qwen3", "OLLAMA_BASE_URL"),
}


def job_on(path, url):
    async def generate(input, ctx):
        if path in ("chat", "stream"):
            return await ctx.chat("Go.", stream=path == "stream")
        if path == "chat-by-sdk":
            return await ctx.chat("Go.", settings={"stop_sequences": ["END"]})
        await ctx.reserve(10, 10)
        asked = {"model": "m", "messages": [{"role": "user", "content": "Go."}]}
        if path == "agent":
            model = OpenAIChatModel("m", provider=OpenAICompatibleProvider("c", base_url=url))
            return (await Agent(model, model_settings={"max_retries": 0}).run("Go.")).output
        if path == "anthropic-sdk":
            async with AsyncAnthropic(base_url=url, api_key="none", max_retries=0) as sdk:
                return await sdk.messages.create(**asked, max_tokens=10)
        async with AsyncOpenAI(base_url=url, api_key="none", max_retries=0) as sdk:
            return await sdk.chat.completions.create(**asked)

    return Job(generate, name="call")


def first_outcome(harness, job, input=None):
    """The session after one try, with the model's earlier troubles forgotten."""
    if isinstance(job, Job):
        harness.include(job)
    session = harness.client.submit(job, input, policy={"max_attempts": 1})
    harness.advance(0)
    result = session.get()
    session.cancel()
    harness.db.delete(*harness.db.keys(f"{harness.prefix}rate:*") or ["none"])
    return result


SAYS = {
    "rate_limit": "limiting our rate",
    "outage": "is unavailable",
    "crowded": "has no room",
    "bad_request": "not retried",
    "bad_key": "refused the API key",
    "quota": "credit is used up",
    "bad_model": "no such model",
}


def mistakes(behaviour, result):
    """What is wrong with how a session took a behaviour."""
    ends = {"sample": ("exhausted", "max_attempts"), "bad_request": ("failed", "bad_request")}
    if state(result) != ends.get(behaviour.expected, ("waiting", "outage")):
        return [f"{behaviour}: {state(result)} {result.error}"]
    if behaviour.expected == "sample":
        return [] if result.attempts[0].flaw == "malformed" else [f"{behaviour}: no flaw"]
    is_right = SAYS[behaviour.expected] in result.error and not set("{<") & set(result.error)
    return [] if is_right else [f"{behaviour}: {result.error}"]


@pytest.mark.parametrize(
    "path", ["chat", "chat-by-sdk", *long("stream", "agent", "openai-sdk", "anthropic-sdk")]
)
def test_each_error_is_classed_alike_on_every_path(new_harness, model, path):
    harness, found = new_harness(model="m", base_url=model.url, raise_errors=False), []
    for behaviour in BEHAVIOURS:
        if behaviour.response.status == 200 and path not in ("chat", "chat-by-sdk", "stream"):
            continue  # an SDK hands that to the job as a reply
        model.script(behaviour.response)
        found += mistakes(behaviour, first_outcome(harness, job_on(path, model.url)))
    assert found == []


@pytest.mark.usefixtures("either_client")
def test_and_for_a_judge(new_harness, model):
    harness, found = new_harness(model="m", base_url=model.url, raise_errors=False), []
    for behaviour in BEHAVIOURS:
        model.script("a draft", behaviour.response, {"issues": [], "score": 1})
        result = first_outcome(harness, "generate", {"prompt": "Go.", "rubric": "Good."})
        found += (
            [] if behaviour.expected == "sample" and result.passed else mistakes(behaviour, result)
        )
    assert found == []


def test_and_by_the_direct_client_in_openais_other_api(new_harness, model, monkeypatch):
    monkeypatch.setenv("OPENAI_BASE_URL", model.url)
    harness, found = new_harness(model="openai:gpt-4o-mini", raise_errors=False), []
    use_real_models(harness)
    for behaviour in BEHAVIOURS:
        if "choices" not in str(behaviour.response.body):  # only a chat completion has those
            model.script(behaviour.response)
            found += mistakes(behaviour, first_outcome(harness, job_on("chat", None)))
    assert found == []
    assert {(each["agent"], each["path"]) for each in model.requests} == {
        ("redraft", "/v1/responses")
    }


@pytest.mark.usefixtures("either_client")
@pytest.mark.parametrize("provider", OWN_CLIENTS)
def test_and_through_each_providers_own_client(new_harness, model, monkeypatch, provider):
    name, variable = OWN_CLIENTS[provider]
    monkeypatch.setenv(variable, model.url)
    monkeypatch.setenv("OPENAI_API_VERSION", "2024-10-21")
    harness, found = new_harness(model=name, api_key="sk-own", raise_errors=False), []
    use_real_models(harness)
    for behaviour in (each for each in BEHAVIOURS if each.provider == provider):
        model.script(behaviour.response)
        before = len(model.requests)
        found += mistakes(behaviour, first_outcome(harness, job_on("chat", None)))
        assert len(model.requests) == before + 1, behaviour
    assert found == []


@pytest.mark.usefixtures("either_client")
def test_doctor_names_each_error(model):
    settings = Settings(model="m", base_url=model.url)
    for behaviour in BEHAVIOURS[::4]:
        model.script(behaviour.response)
        finding = asyncio.run(doctor._model(settings, "m", call=True))
        assert finding.level == "fail" and not set("{<") & set(finding.message), behaviour


@pytest.mark.parametrize("behaviour", [each for each in BEHAVIOURS if each.wait], ids=str)
@pytest.mark.usefixtures("either_client")
def test_the_wait_that_a_provider_asks_for_is_kept(new_harness, model, behaviour):
    harness = new_harness(model="m", base_url=model.url)
    model.script(behaviour.response, "fine")
    result = harness.run("generate", {"prompt": "Go."})
    assert result.passed and len(model.requests) == 2
    assert behaviour.wait - 2 < harness._clock.offset < behaviour.wait + 2


def test_an_error_in_the_middle_of_a_stream_is_an_outage_that_may_have_been_billed(
    new_harness, model
):
    chunk = {"id": "1", "created": 1, "model": "m", "object": "chat.completion.chunk"}
    events = [
        chunk | {"choices": [{"index": 0, "delta": {"content": "Half"}}]},
        chunk
        | {"error": {"code": "server_error", "message": "Provider disconnected"}, "choices": []},
    ]
    model.script(Raw(events=events), Message("whole"))
    result = new_harness(model="m", base_url=model.url).run(job_on("stream", None), None)
    assert (result.output, len(result.attempts), result.usage.lost_calls) == ("whole", 1, 1)


@pytest.mark.usefixtures("either_client")
def test_a_server_that_is_not_there_is_not_billed_and_the_message_says_what_to_check(
    new_harness, model
):
    model.shutdown()
    model.server_close()
    result = first_outcome(
        new_harness(model="m", base_url=model.url), "generate", {"prompt": "Go."}
    )
    assert (*state(result), result.usage.lost_calls) == ("waiting", "outage", 0)
    assert "check that the server runs" in result.error


@pytest.mark.usefixtures("either_client")
def test_a_wait_of_a_day_is_probed_and_then_everything_goes_on(new_harness, model):
    harness = new_harness(model="m", base_url=model.url)
    model.script(Raw(429, {"error": {"message": "Slow down."}}, {"Retry-After": "86400"}), "fine")
    first = harness.client.submit("generate", {"prompt": "Go."})
    harness.advance(0)
    others = [harness.client.submit("generate", {"prompt": f"{n}"}) for n in range(20)]
    harness.advance(0)
    assert len(model.requests) == 1 and "Slow down" in others[0].get().error
    harness.drain()
    assert all(each.get().passed for each in (first, *others)) and harness._clock.offset < 35


@pytest.mark.usefixtures("either_client")
def test_a_redirect_is_followed_on_the_same_server_and_else_named(new_harness, model):
    harness = new_harness(model="m", base_url=model.url, api_key="sk-own")
    model.script(Raw(308, "", {"Location": "/v2/chat/completions"}), "fine")
    assert harness.run("generate", {"prompt": "Go."}).passed
    assert [(each["path"], each["key"]) for each in model.requests][1] == (
        "/v2/chat/completions",
        "Bearer sk-own",
    )
    with ModelServer() as other:
        model.script(Raw(308, "", {"Location": f"{other.url}/chat/completions?key=hidden"}))
        error = first_outcome(harness, "generate", {"prompt": "Go."}).error
        other.shutdown()
    assert other.url in error and "hidden" not in error and other.requests == []


@pytest.mark.usefixtures("either_client")
def test_redirects_that_never_end_are_named_and_cost_nothing(new_harness, model):
    harness = new_harness(model="m", base_url=model.url)
    model.script(*[Raw(308, "Moved.", {"Location": "/v1/chat/completions"})] * 5)
    result = first_outcome(harness, "generate", {"prompt": "Go."})
    assert "moved to /v1/chat/completions" in result.error
    assert result.usage.tokens == 0


def test_each_allowance_in_the_headers_is_compared_with_what_it_counts():
    def wait(kind, left):
        name = f"anthropic-ratelimit-{kind}"
        return used_up_for({f"{name}-remaining": str(left), f"{name}-reset": "5s"}, 9000, 100)

    assert [wait("output-tokens", 2000), wait("input-tokens", 9050)] == [None, None]
    assert [wait("output-tokens", 50), wait("input-tokens", 2000), wait("tokens", 9050)] == [5] * 3


def test_openai_is_told_to_keep_no_reply_unless_the_job_asks_it_to(new_harness, model, monkeypatch):
    async def kept(input, ctx):
        return await ctx.chat("Go.", settings=json.loads(input))

    monkeypatch.setenv("OPENAI_BASE_URL", model.url)
    harness = new_harness(model="openai:gpt-4o-mini", api_key="sk-own")
    use_real_models(harness)
    model.script(Raw(400, {"error": {"message": "No."}}))
    for settings in ("{}", '{"openai_store": true}'):
        harness.run(Job(kept), settings)
    assert [(each["path"], each["store"]) for each in model.requests] == [
        ("/v1/responses", False),
        ("/v1/responses", True),
    ]
