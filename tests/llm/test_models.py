"""Model calls over real HTTP, through either client."""

import pytest
from openai import AsyncOpenAI
from pydantic import BaseModel
from pydantic_ai import Agent
from pydantic_ai.models.openai import OpenAIChatModel
from pydantic_ai.providers.openai_compatible import OpenAICompatibleProvider
from pydantic_graph import GraphBuilder

from redraft import Job
from tests.support.model_server import DROP, Failure, last_prompt
from tests.support.scripted import state, use_real_models

PROMPT = {"prompt": "Say three words."}


class Pet(BaseModel):
    name: str


@pytest.fixture
def model(model, either_client):
    return model


@pytest.fixture
def served(new_harness, model):
    return new_harness(
        model="gpt-4o-mini", base_url=model.url, api_key="sk-very-secret", raise_errors=False
    )


def test_a_call_records_its_tokens_and_cost_and_always_has_an_output_limit(served, model):
    model.script("one two")
    usage = served.run("generate", PROMPT | {"guards": False}).usage
    assert (usage.input_tokens, usage.output_tokens, usage.calls) == (3, 2, 1)
    assert usage.cost == pytest.approx(3 * 0.15e-6 + 2 * 0.6e-6)
    assert (model.requests[0]["max_tokens"], model.requests[0]["key"]) == (
        2048,
        "Bearer sk-very-secret",
    )


@pytest.mark.parametrize(
    "fault", [Failure(429), Failure(500), Failure(502), Failure(503), Failure(408), DROP]
)
def test_an_outage_spends_no_attempt_and_no_error_and_the_sdk_does_not_retry(served, model, fault):
    model.script(fault, fault, fault, "fine")
    session = served.client.submit("generate", PROMPT, policy={"max_errors": 1, "max_attempts": 1})
    served.advance(0)
    assert (*state(session.get()), len(model.requests)) == ("waiting", "outage", 1)
    served.drain()
    assert (session.get().status, session.get().usage.calls, len(model.requests)) == (
        "passed",
        1,
        4,
    )


def test_a_model_that_does_not_answer_in_time_is_an_outage_and_narrows_the_calls(served, model):
    served.run(
        "generate", PROMPT
    )  # so that the short timeout below does not cover the SDK's import
    model.reply = model.hang
    sessions = [
        served.client.submit("generate", PROMPT, policy={"timeout": 3, "max_errors": 1})
        for _ in range(8)
    ]
    served.advance(0)
    assert {state(session.get()) for session in sessions} == {("waiting", "outage")}
    assert int(served.db.hget(f"{served.prefix}rate:gpt-4o-mini", "width")) <= 4
    model.script("fine")
    served.drain()
    assert all(session.get().passed for session in sessions)


def test_retry_after_is_honoured_and_holds_back_every_other_session(served, model):
    model.script(Failure(429, headers={"Retry-After": "120"}), "fine")
    first = served.client.submit("generate", PROMPT)
    served.advance(0)
    second = served.client.submit("generate", PROMPT)
    served.advance(100)
    assert (len(model.requests), first.get().status, second.get().status) == (
        1,
        "waiting",
        "waiting",
    )
    served.advance(40)
    assert first.get().passed and second.get().passed


@pytest.mark.parametrize(
    ("fault", "reason", "cause"),
    [
        (
            Failure(401, "invalid_api_key", "Wrong key: sk-very-secret"),
            "outage",
            "refused the API key",
        ),
        (Failure(429, "insufficient_quota"), "outage", "quota or credit"),
        (Failure(404, "model_not_found"), "outage", "no such model"),
        (Failure(400, "context_length_exceeded", "Too long."), "bad_request", "Too long."),
    ],
)
def test_a_refusal_names_its_cause_at_once(served, model, fault, reason, cause):
    model.script(fault)
    session = served.client.submit("generate", PROMPT)
    served.advance(0)
    result = session.get()
    assert (result.reason, len(model.requests)) == (reason, 1)
    assert cause in result.error
    assert "sk-very-secret" not in result.model_dump_json()


def test_a_judge_outage_does_not_regenerate_the_draft(served, model):
    model.script("the draft", Failure(503), DROP, {"issues": [], "score": 1})
    assert served.run("generate", PROMPT | {"rubric": "Good."}).passed
    assert [last_prompt(body) for body in model.requests].count(
        f"{PROMPT['prompt']}\n\nIt will be judged by this: Good."
    ) == 1


def test_a_reply_cut_off_by_the_server_does_not_pass(new_harness, model):
    model.script("one two three four")
    result = new_harness(base_url=model.url, max_output_tokens=3).run("generate", PROMPT)
    assert (result.status, result.output) == ("exhausted", "one two three")


@pytest.mark.parametrize(
    ("output", "reply", "value"),
    [
        (Pet, {"name": "Rex"}, {"name": "Rex"}),
        (list[int], {"value": [1]}, [1]),
        (bool, "true", True),
    ],
)
def test_a_typed_call_sends_its_schema(served, model, output, reply, value):
    async def typed(input, ctx):
        return await ctx.chat("Go.", output=output)

    model.script(reply)
    assert served.run(Job(typed), None).output == value
    assert model.requests[0]["response_format"]["json_schema"]["schema"]["type"] == "object"


def test_a_server_that_refuses_a_schema_or_the_old_limit_field_is_learnt_once(served, model):
    def picky(body):
        if "max_tokens" in body:
            return Failure(400, message="Use 'max_completion_tokens' instead.")
        return (
            Failure(400, message="response_format is unavailable")
            if "response_format" in body
            else {"name": "x"}
        )

    async def typed(input, ctx):
        return await ctx.chat("Go.", output=Pet)

    model.reply = picky
    assert served.run(Job(typed), 1).passed and served.run(Job(typed), 2).passed
    assert len(model.requests) == 4


def test_streamed_text_arrives_as_events_and_is_counted(served, model):
    async def streamed(input, ctx):
        return await ctx.chat("Go.", stream=True)

    model.script("a b c d")
    result = served.run(Job(streamed), None)
    assert (
        "".join(event.text or "" for event in served.client.session(result.session_id).events())
        == "a b c d"
    )
    assert result.usage.output_tokens == 4


def test_a_provider_by_name_gets_the_key_and_an_unknown_one_says_so(
    new_harness, model, monkeypatch
):
    monkeypatch.setenv("OPENAI_BASE_URL", model.url)
    harness = new_harness(model="openai-chat:gpt-4o-mini", api_key="sk-named")
    use_real_models(harness)
    assert harness.run("generate", PROMPT).usage.cost > 0
    assert model.requests[0]["key"] == "Bearer sk-named"
    assert state(harness.run("generate", PROMPT, policy={"models": ["nobody:model"]})) == (
        "failed",
        "bad_model",
    )


def test_a_pydantic_ai_agent_is_a_generator_with_its_usage_counted(served, model):
    agent = Agent(
        OpenAIChatModel("m", provider=OpenAICompatibleProvider("c", base_url=model.url)),
        model_settings={"max_retries": 0},
    )

    async def with_agent(input, ctx):
        await ctx.reserve(input_tokens=100, output_tokens=100)
        run = await agent.run("Say it.")
        await ctx.charge(run.usage)
        return run.output

    model.script(Failure(503), "said it now")
    result = served.run(Job(with_agent), None, policy={"max_errors": 1})
    assert (result.output, result.usage.tokens, result.usage.calls) == ("said it now", 5, 1)
    assert result.usage.cost > 0


def test_a_plain_sdk_call_is_counted_and_its_errors_are_understood(served, model):
    sdk = AsyncOpenAI(base_url=model.url, api_key="none", max_retries=0)

    async def with_sdk(input, ctx):
        reply = await sdk.chat.completions.create(
            model="m", messages=[{"role": "user", "content": "Hi"}]
        )
        await ctx.charge(reply.usage, cost=0.25)
        return reply.choices[0].message.content

    model.script(
        Failure(429, headers={"Retry-After": "90"}),
        DROP,
        "hello",
        Failure(400, "context_length_exceeded"),
    )
    result = served.run(Job(with_sdk), None, policy={"max_errors": 1})
    assert (result.output, result.usage.tokens, result.usage.cost) == ("hello", 2, 0.25)
    assert (result.updated_at - result.created_at).total_seconds() >= 90
    assert state(served.run(Job(with_sdk), None)) == ("failed", "bad_request")


def test_the_users_own_graph_is_a_generator_whose_calls_are_checkpointed(served, model):
    builder = GraphBuilder(deps_type=object, input_type=str, output_type=str)

    @builder.step
    async def outline(step):
        return await step.deps.chat(f"Outline {step.inputs}")

    @builder.step
    async def expand(step):
        return await step.deps.chat(f"Expand {step.inputs}")

    for source, target in (
        (builder.start_node, outline),
        (outline, expand),
        (expand, builder.end_node),
    ):
        builder.add_edge(source, target)

    async def with_graph(topic, ctx):
        return await builder.build().run(deps=ctx, inputs=topic)

    model.script("an outline", Failure(500), "an essay")
    assert served.run(Job(with_graph), "tea", policy={"max_errors": 1}).output == "an essay"
    assert [*map(last_prompt, model.requests)] == [
        "Outline tea",
        "Expand an outline",
        "Expand an outline",
    ]
