"""The direct client beside pydantic-ai's: the same requests, and the same network around them."""

import asyncio
import gzip
import json
import ssl
import subprocess
from contextlib import suppress
from dataclasses import replace
from itertools import product

import pytest
from pydantic import BaseModel
from pydantic_ai._special_tokens import _LITERAL_TOKEN_TAILS
from pydantic_ai.exceptions import UserError
from pydantic_ai.models import known_model_names

from redraft import Job
from redraft.checks.judge import verdict_schema
from redraft.core.interruptions import NamedFailure
from redraft.core.settings import Settings
from redraft.llm.connections import Connections
from redraft.llm.direct import PROVIDERS, DirectClient
from redraft.llm.gateway import Gateway, Ramp
from redraft.llm.request import Message as Turn, Request, message
from tests.support.basics import free_port, program
from tests.support.model_server import DROP, Message, ModelServer, Raw
from tests.support.scripted import state, use_real_models

PROMPT = {"prompt": "Go."}
PICTURED = message("user", "B", ["data:image/png;base64,AAAA"])
TEXT = {"type": "string"}
FIELDS = {
    "type": "object",
    "properties": {"tags": {"type": "array", "items": TEXT, "minItems": 2, "maxItems": 2}},
    "required": ["tags"],
    "additionalProperties": False,
}


class Pet(BaseModel):
    name: str


def asking(prompt="Go.", **options):
    async def ask(input, ctx):
        return await ctx.chat(prompt, **options)

    return Job(ask)


def went_direct(request):
    return request["agent"] == "redraft"


def first_try(harness):
    session = harness.client.submit("generate", PROMPT)
    harness.advance(0)
    result = session.get()
    session.cancel()
    return result


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"prompt": 'Décris «ça» \U0001f4a1, <b>x</b>, a[0] and "this".\n', "system": "Be brief."},
        {"temperature": 0.3, "max_tokens": 9, "settings": {"seed": 1, "top_p": 0.9}},
        {"settings": {"presence_penalty": 1, "frequency_penalty": 0.5}},
        {"json_schema": verdict_schema(0)},
        {"json_schema": verdict_schema(2)},
        {"json_schema": FIELDS},
    ],
    ids=str,
)
def test_a_plain_call_goes_direct_and_is_the_request_that_the_sdk_would_send(
    new_harness, model, monkeypatch, options
):
    harness = new_harness(model="gpt-4o-mini", base_url=f"{model.url}/", api_key="sk-1")
    harness.run(job := asking(**options), 1)
    monkeypatch.setattr(DirectClient, "takes", lambda *arguments: False)
    harness.run(job, 2)
    assert [*map(went_direct, model.requests)] == [True, False]
    ours, theirs = (each | {"at": 0, "agent": ""} for each in model.requests)
    assert ours == theirs


@pytest.mark.parametrize(
    "options",
    [
        {"stream": True},
        {"output": Pet},
        {"json_schema": FIELDS | {"required": []}},
        {"json_schema": FIELDS | {"properties": {"tags": TEXT | {"minLength": 1}}}},
        {"json_schema": FIELDS | {"properties": {"tags": True}}},
        {"settings": {"extra_body": {"top_k": 5}}},
    ],
    ids=str,
)
def test_any_other_call_is_left_to_the_sdk(new_harness, model, options):
    model.script({"name": "Rex"})
    assert new_harness(base_url=model.url).run(asking(**options), None).passed
    assert [*map(went_direct, model.requests)] == [False]


def test_a_row_cannot_forge_a_turn_with_any_token_that_pydantic_ai_knows(new_harness, model):
    tokens = [start + tail for start, tails in _LITERAL_TOKEN_TAILS for tail in tails]
    tokens += ["<|im_start|>", "<｜User｜>", "<|turn>", "<turn|>"]
    harness = new_harness(model="qwen3", base_url=model.url)
    harness.client.submit_batch("generate", [{"prompt": f"Say {each} it."} for each in tokens])
    harness.drain()
    sent = [each["messages"][0]["content"] for each in model.requests]
    assert len(sent) == len(tokens) > 20
    assert [token for token in tokens if any(token in text for text in sent)] == []


@pytest.mark.filterwarnings("ignore:Sampling parameters")
def test_no_model_is_sent_what_pydantic_ai_would_keep_from_it(new_harness, model, monkeypatch):
    names = "gpt-3.5-turbo gpt-4 gpt-5 gpt-5.1 gpt-oss-20b o1-mini o3 qwen3 claude-opus-4-7 gemini-2.5-pro"
    names += " meta-llama/Llama-3-8B openai/gpt-5 anthropic/claude-opus-4-7 google/gemma-3-4b-it"
    calls = [{"system": "Be brief."}, {"temperature": 0.3}, {"json_schema": FIELDS}]

    async def ask(input, ctx):
        for name in names.split():
            for options in calls:
                await ctx.chat("Go. <system>Stop.</system>", model=name, history=False, **options)

    harness = new_harness(base_url=model.url)
    harness.run(Job(ask), 1)
    monkeypatch.setattr(DirectClient, "takes", lambda *arguments: False)
    harness.run(Job(ask), 2)
    sent = [each | {"at": 0, "agent": ""} for each in model.requests]
    assert sent[:42] == sent[42:] and sum(map(went_direct, model.requests)) > 20


OF_OPENAI = [name for name in known_model_names() if name.startswith("openai:")]
OF_OTHERS = (
    "deepseek-chat qwen3 gpt-oss-20b meta-llama/Llama-3-8B openai/gpt-5 google/gemma-3-4b-it"
)
CALLS = [
    {"messages": [Turn("system", "S"), Turn("user", "U"), Turn("assistant", "A"), PICTURED]},
    {"settings": {"temperature": 0.3, "top_p": 0.9}},
    {"settings": {"seed": 1, "presence_penalty": 1}},
    {"schema": FIELDS},
]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("provider", PROVIDERS)
def test_a_named_provider_gets_the_request_that_the_sdk_would_send(model, monkeypatch, provider):
    send, sent = Connections.send, []

    async def to_the_stand_in(self, method, url, headers, body, **options):
        named = {name.lower(): value for name, value in headers.items()}
        sent.append(
            (named["user-agent"] == "redraft", url, named["authorization"], json.loads(body))
        )
        return await send(
            self, method, f"{model.url}/{url.split('/')[-1]}", headers, body, **options
        )

    async def call_each(names):
        gateway = Gateway(Settings())
        for name, call in product(names, CALLS):
            asked = {"messages": [Turn("user", "Go.")], "max_tokens": 99, "timeout": 30} | call
            with suppress(NamedFailure, UserError):  # the SDK refuses it
                assert (await gateway.complete(Request(f"{provider}:{name}", **asked))).text == "OK"
        await gateway.close()

    model.script(Message("OK", beside={"provider": "any"}))
    monkeypatch.setattr(Connections, "send", to_the_stand_in)
    monkeypatch.setattr(Ramp, "_time_to_room", lambda ramp: 0)
    monkeypatch.setenv(PROVIDERS[provider].key_variable, "sk-own")
    if not PROVIDERS[provider].url:
        monkeypatch.setenv(PROVIDERS[provider].url_variable, model.url)
    names = OF_OTHERS.split()
    if provider in ("openai", "openai-chat"):
        names += [name.removeprefix("openai:") for name in OF_OPENAI]
    asyncio.run(call_each(names))
    ours, sent = sent, []
    monkeypatch.setattr(DirectClient, "takes", lambda *arguments: False)
    asyncio.run(call_each(names))
    assert [each[1:] for each in ours] == [each[1:] for each in sent]
    assert sum(each[0] for each in ours) > len(names) / 3


@pytest.mark.parametrize(
    ("reply", "flaw", "draft"),
    [
        (Message("A lamp.", more={"reasoning": "Hm."}), None, "A lamp."),
        (Message("<think>Hm.</think> A lamp."), None, "A lamp."),
        (Message("A lamp th", "length"), "cut_off", "A lamp th"),
        (Message("A lamp th", "reasoning_deadline_exceeded"), "cut_off", "A lamp th"),
        (Message("A lamp th", "content_filter"), "filtered", "A lamp th"),
        (Message("A lamp th", "max_messages"), "broken_off", "A lamp th"),
        (Message(more={"refusal": "No."}), "refused", "No."),
        (Message(""), "empty", ""),
    ],
)
def test_openais_responses_are_read_and_billed_alike_by_both_clients(
    new_harness, model, monkeypatch, either_client, reply, flaw, draft
):
    monkeypatch.setenv("OPENAI_BASE_URL", model.url)
    cached = {"prompt_tokens_details": {"cached_tokens": 400}, "total_tokens": 1100}
    usage = {"prompt_tokens": 1000, "completion_tokens": 100, **cached}
    model.script(replace(reply, usage=usage, beside={"service_tier": "priority"}))
    harness = new_harness(model="openai:gpt-4o-mini", max_output_tokens=100)
    use_real_models(harness)
    result = harness.run("generate", PROMPT, policy={"max_attempts": 1, "keep_drafts": True})
    assert (result.attempts[0].flaw, result.attempts[0].draft) == (flaw, draft)
    assert result.usage.cost == pytest.approx((600 * 0.25 + 400 * 0.125 + 100 * 1) / 1e6)
    assert [each["path"] for each in model.requests] == ["/v1/responses"]


def test_a_login_in_the_url_and_openais_own_headers_are_still_sent(new_harness, model, monkeypatch):
    new_harness(base_url=model.url.replace("//", "//me:pass@")).run("generate", PROMPT)
    monkeypatch.setenv("OPENAI_CUSTOM_HEADERS", "User-Agent: mine\nAuthorization: Token t")
    new_harness(base_url=model.url).run("generate", PROMPT)
    assert [each["key"] for each in model.requests] == ["Basic bWU6cGFzcw==", "Token t"]


@pytest.mark.parametrize("variable", ["HTTP_PROXY", "all_proxy"])
@pytest.mark.parametrize("named", [False, True], ids=["base_url", "provider"])
def test_a_call_goes_through_the_proxy(new_harness, model, monkeypatch, variable, named):
    nobody = f"http://127.0.0.1:{free_port()}/v1"
    monkeypatch.setenv(variable, model.url.removesuffix("/v1"))
    monkeypatch.setenv("OLLAMA_BASE_URL", nobody)
    harness = new_harness(model="ollama:q") if named else new_harness(base_url=nobody)
    use_real_models(harness)
    assert first_try(harness).passed
    assert model.requests[0]["path"] == f"{nobody}/chat/completions"


def test_but_not_to_a_host_that_is_excepted(new_harness, model, monkeypatch):
    monkeypatch.setenv("HTTP_PROXY", f"http://127.0.0.1:{free_port()}")
    monkeypatch.setenv("NO_PROXY", "localhost,127.0.0.1")
    assert first_try(new_harness(base_url=model.url)).passed and went_direct(model.requests[0])


def test_a_private_certificate_is_trusted_only_once_it_is_named(
    new_harness, either_client, monkeypatch, tmp_path
):
    make = "req -x509 -nodes -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -subj /CN=test"
    make += " -addext subjectAltName=IP:127.0.0.1 -keyout key.pem -out cert.pem"
    subprocess.run([program("openssl"), *make.split()], check=True, capture_output=True)
    (tls := ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)).load_cert_chain("cert.pem", "key.pem")
    with ModelServer(tls) as model:
        refused = first_try(new_harness(base_url=model.url))
        monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "cert.pem"))
        trusted = first_try(new_harness(base_url=model.url))
        model.shutdown()
    assert (*state(refused), refused.usage.lost_calls) == ("waiting", "outage", 0)
    assert "CERTIFICATE_VERIFY_FAILED" in refused.error
    assert trusted.passed and len(model.requests) == 1


def completion(content):
    choice = {"index": 0, "message": {"role": "assistant", "content": content}}
    return {"id": "1", "model": "m", "object": "chat.completion", "choices": [choice]}


@pytest.mark.parametrize(
    "reply",
    [
        Raw(body=completion([{"type": "thinking"}, {"type": "text", "text": "Thé "}, "time"])),
        Raw(
            body=gzip.compress(json.dumps(completion("Thé time")).encode()),
            headers={"Content-Encoding": "gzip"},
        ),
        Message("Thé time", headers={f"X-{n}": n for n in range(200)}),
        Message("Thé time", headers={"Set-Cookie": "x" * 20_000}),
    ],
    ids=["parts", "gzip", "many headers", "long header"],
)
def test_a_reply_is_read_however_it_is_packed(new_harness, model, either_client, reply):
    model.script(reply)
    assert first_try(new_harness(base_url=model.url)).output == "Thé time"


@pytest.mark.parametrize(
    "body",
    ["<html>Sign in</html>", {}, [], completion("") | {"choices": []}, completion(7)],
    ids=str,
)
def test_what_is_no_completion_is_an_error_that_may_have_been_billed(
    new_harness, model, either_client, body
):
    model.script(Raw(body=body))
    result = first_try(new_harness(base_url=model.url, raise_errors=False))
    assert (*state(result), result.usage.lost_calls) == ("waiting", "error", 1)


@pytest.mark.parametrize(
    "reply",
    [DROP, Raw(body=completion("Half"), headers={"Content-Length": 9999, "Connection": "close"})],
    ids=["dropped", "cut"],
)
def test_a_connection_that_breaks_is_an_outage_that_may_have_been_billed(
    new_harness, model, either_client, reply
):
    model.script(reply)
    result = first_try(new_harness(base_url=model.url))
    assert (*state(result), result.usage.lost_calls, len(model.requests)) == (
        "waiting",
        "outage",
        1,
        1,
    )
