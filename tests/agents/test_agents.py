"""`ctx.run_agent`, with real agents on a model server that is reached over HTTP."""

import asyncio
from collections import Counter

import pytest
from pydantic import BaseModel
from pydantic_ai import Agent, DeferredToolRequests, ModelRetry, RunContext, UsageLimits
from pydantic_ai.capabilities import ModelFallback
from pydantic_ai.exceptions import UsageLimitExceeded
from pydantic_ai.messages import ModelResponse, TextPart
from pydantic_ai.models.fallback import FallbackModel
from pydantic_ai.models.function import FunctionModel
from pydantic_ai.models.openai import OpenAIChatModel
from pydantic_ai.providers.openai import OpenAIProvider
from pydantic_ai.toolsets import FunctionToolset

from redraft import Job, Policy, RetryLater, Score
from redraft.worker.run import Run
from tests.support.model_server import Failure, Message, calling, last_prompt

PRICES = {name: {"input": 1000, "output": 1000} for name in ("m", "own", "spare")}


@pytest.fixture
def harness(new_harness, model):
    return new_harness(base_url=model.url, model="m", prices=PRICES, raise_errors=False)


@pytest.fixture
def ran():
    return Counter()


@pytest.fixture
def agent(ran):
    made = Agent(instructions="Be brief.")

    @made.tool_plain
    def stock(item: str) -> int:
        ran[item] += 1
        return len(item)

    @made.tool_plain(requires_approval=True)
    def refund(order: int) -> str:
        ran[order] += 1
        return "refunded"

    return made


def job_of(agent, policy=None, *, replays=0, **options):
    """With `replays`, the job waits that often after its agent has answered."""
    passes = []

    async def helper(prompt: str, ctx):
        result = await ctx.run_agent(agent, prompt, **options)
        passes.append(result.output)
        if len(passes) <= replays:
            raise RetryLater
        return result.output

    return Job(helper, policy=policy)


def own_model(server, name="own"):
    return OpenAIChatModel(name, provider=OpenAIProvider(base_url=server.url, api_key="own-key"))


def test_a_replay_repeats_no_request_and_no_tool_call(harness, model, agent, ran):
    model.script(
        calling(("stock", {"item": "pen"}), ("stock", {"item": "paper"})),
        calling(("stock", {"item": "ink"})),
        "We have them.",
    )
    result = harness.run(job_of(agent, replays=2), "In stock?")
    assert (result.output, result.attempts[0].model) == ("We have them.", "m")
    assert ran == {"pen": 1, "paper": 1, "ink": 1}
    assert [
        each["content"] for each in model.requests[2]["messages"] if each["role"] == "tool"
    ] == ["3", "5", "3"]
    assert (result.usage.calls, result.usage.tokens) == (3, model.tokens)
    assert result.usage.cost == pytest.approx(model.tokens / 1000)
    assert len(model.requests) == 3
    log = harness.client.session(result.session_id).log().events
    assert [each.name for each in log if each.type == "step"] == ["stock"] * 3


@pytest.mark.parametrize("cap", [{"max_tokens": 4000}, {"max_cost": 4}])
def test_a_loop_stops_at_the_cap(harness, model, agent, cap):
    looping = calling(("stock", {"item": "pen"}))
    looping.usage = {"prompt_tokens": 300, "completion_tokens": 20, "total_tokens": 320}
    model.script(looping)
    result = harness.run(job_of(agent, Policy(**cap)), "In stock?")
    assert (result.status, result.reason) == ("exhausted", "budget")
    assert 1000 < model.tokens == result.usage.tokens <= 4000


def test_a_loop_with_no_cap_spends_an_attempt_at_the_agents_own_limit(harness, model, agent):
    model.script(calling(("stock", {"item": "pen"})))
    job = job_of(agent, Policy(max_attempts=2), usage_limits=UsageLimits(request_limit=3))
    result = harness.run(job, "In stock?")
    assert (result.reason, [each.flaw for each in result.attempts]) == (
        "max_attempts",
        ["cut_off"] * 2,
    )
    assert len(model.requests) == 6


def test_a_job_can_catch_the_agents_own_errors(harness, model, agent):
    model.script(calling(("stock", {"item": "pen"})))

    async def careful(prompt: str, ctx) -> str:
        try:
            await ctx.run_agent(agent, prompt, usage_limits=UsageLimits(request_limit=1))
        except UsageLimitExceeded:
            return "Ask a person."

    assert harness.run(Job(careful), "In stock?").output == "Ask a person."


@pytest.mark.parametrize("allowed", [True, False])
@pytest.mark.parametrize("output_type", [str, [str, DeferredToolRequests]])
def test_a_tool_that_needs_approval_waits_for_a_person(
    harness, model, agent, ran, allowed, output_type
):
    model.script(calling(("stock", {"item": "pen"}), ("refund", {"order": 7})), "Done.")
    paused = harness.run(job_of(agent, output_type=output_type), "Refund it.")
    assert paused.question.text == 'May the agent call refund with {"order":7}?'
    assert ran == {"pen": 1}
    said = harness.client.session(paused.session_id).messages()
    assert [each.content for each in said[:2]] == ["Be brief.", "Refund it."]
    assert 'refund({"order":7})' in said[2].content
    harness.client.answer(paused.session_id, paused.question.id, allowed)
    harness.drain()
    assert harness.client.get(paused.session_id).output == "Done."
    assert (ran["pen"], ran[7], len(model.requests)) == (1, int(allowed), 2)
    assert ("denied" in last_prompt(model.requests[1])) is not allowed


def test_an_approval_covers_only_the_call_that_was_shown(harness, model, agent, ran):
    model.script(calling(("refund", {"order": 7})), calling(("refund", {"order": 8})), "Done.")
    result = harness.run(job_of(agent), "Refund them.", answers=[True])
    assert ('{"order":8}' in result.question.text, ran) == (True, {7: 1})


def test_a_later_attempt_gets_the_feedback_and_the_next_rung(harness, model, agent):
    model.script("long", "short")
    job = job_of(agent, Policy(models=["m", "spare"]))
    job.scorer(lambda input, draft: Score(draft == "short", "Shorter."), name="short")
    result = harness.run(job, "Describe it.")
    assert (
        [each.model for each in result.attempts]
        == [each["model"] for each in model.requests]
        == ["m", "spare"]
    )
    assert last_prompt(model.requests[1]).startswith("Describe it.\n\nShorter.")


@pytest.mark.parametrize(
    ("reply", "flaw"),
    [
        (Message("Half of", "length"), "cut_off"),
        (Message("Some", "content_filter"), "filtered"),
        (Message(""), "malformed"),
    ],
)
def test_an_unusable_answer_never_passes(harness, model, agent, reply, flaw):
    model.script(reply)
    result = harness.run(job_of(agent, Policy(max_attempts=1)), "Describe it.")
    assert (result.status, result.attempts[0].flaw) == ("exhausted", flaw)
    assert result.usage.calls == len(model.requests)


def test_a_typed_answer_survives_an_untidy_model(harness, model, ran):
    class Order(BaseModel):
        count: int

    agent = Agent(output_type=Order, retries=3)

    @agent.tool_plain
    def stock(item: str) -> int:
        ran[item] += 1
        raise ModelRetry("No such item.")

    model.script(
        calling(("stok", {})),
        calling(("stock", {"item": "pne"})),
        calling(("final_result", {"count": "many"})),
        calling(("final_result", {"count": 3})),
    )
    assert harness.run(job_of(agent, replays=1), "How many?").output == {"count": 3}
    assert (len(model.requests), ran) == (4, {"pne": 1})


@pytest.mark.parametrize("own", [False, True])
def test_a_provider_that_fails_midway_is_waited_for(harness, model, agent, ran, own):
    agent.model = own_model(model) if own else None
    model.script(calling(("stock", {"item": "pen"})), Failure(503), Failure(429), "Yes.")
    result = harness.run(job_of(agent, Policy(max_errors=1)), "In stock?")
    assert (result.output, ran, result.usage.calls, len(model.requests)) == (
        "Yes.",
        {"pen": 1},
        2,
        4,
    )
    assert result.usage.cost == pytest.approx(model.tokens / 1000)
    assert (model.requests[0]["key"] == "Bearer own-key") is own


def test_a_refused_key_is_waited_out(harness, model, agent):
    model.script(Failure(401), "Hello.")
    assert harness.run(job_of(agent), "Hi").output == "Hello."


@pytest.mark.parametrize("kind", ["policy", "model", "capability"])
def test_a_fallback_is_counted_and_its_answer_is_replayed(harness, model, kind):
    first, spare = own_model(model), own_model(model, "spare")
    agent = {
        "policy": Agent(first),
        "model": Agent(FallbackModel(first, spare)),
        "capability": Agent(first, capabilities=[ModelFallback(spare)]),
    }[kind]
    model.script(Failure(503), "From the spare.", "Paid twice.")
    policy = Policy(fallback=["spare"] * (kind == "policy"), max_cost=5)
    result = harness.run(job_of(agent, policy, replays=1), "Hi")
    assert (result.output, result.attempts[0].model) == ("From the spare.", "spare")
    assert [each["model"] for each in model.requests] == ["own", "spare"]
    assert result.usage.cost == pytest.approx(model.tokens / 1000)


def test_requests_are_paced(new_harness, model, agent):
    limits = {"m": {"in_flight": 1}}
    harness = new_harness(base_url=model.url, model="m", rate_limits=limits)
    model.reply = lambda body: (
        "Yes." if len(body["messages"]) > 2 else calling(("stock", {"item": "pen"}))
    )
    harness.include(job := job_of(agent))
    sessions = [harness.client.submit(job, f"{n}?") for n in range(8)]
    harness.drain()
    assert [each.get().output for each in sessions] == ["Yes."] * 8
    assert (model.most_in_flight, len(model.requests)) == (1, 16)


@pytest.mark.parametrize("given", ["to the agent", "to the run"])
def test_a_toolset_with_no_id_is_checkpointed_too(harness, model, ran, given):
    def stock(item: str) -> int:
        ran[item] += 1
        return 1

    tools = {"toolsets": [FunctionToolset([stock])]}
    agent, options = (Agent(**tools), {}) if given == "to the agent" else (Agent(), tools)
    model.script(calling(("stock", {"item": "pen"})), "Yes.")
    assert harness.run(job_of(agent, replays=1, **options), "In stock?").output == "Yes."
    assert ran == {"pen": 1}


def test_a_tool_can_ask_chat_and_run_another_agent(harness, model):
    lead, helper = Agent(), Agent()

    @lead.tool
    async def delegate(run: RunContext, task: str) -> str:
        ctx = run.deps
        first = (await ctx.run_agent(helper, task)).output
        return f"{first} {await ctx.chat('And?', history=False)} {await ctx.ask('Sure?')}"

    async def team(prompt: str, ctx) -> str:
        return (await ctx.run_agent(lead, prompt, deps=ctx)).output

    model.script(calling(("delegate", {"task": "Count."})), "One.", "Two.", "All done.")
    result = harness.run(Job(team), "Go.", answers=["Three."])
    assert (result.output, result.usage.calls, len(model.requests)) == ("All done.", 4, 4)
    assert last_prompt(model.requests[3]) == "One. Two. Three."


def test_a_tool_that_fails_runs_again_and_those_before_it_do_not(harness, model, agent, ran):
    @agent.tool_plain
    def flaky() -> str:
        ran["flaky"] += 1
        if ran["flaky"] < 3:
            raise ConnectionError("The database is down.")
        return "up"

    model.script(calling(("stock", {"item": "pen"})), calling(("flaky", {})), "Yes.")
    assert harness.run(job_of(agent), "In stock?").output == "Yes."
    assert (ran, len(model.requests)) == ({"pen": 1, "flaky": 3}, 3)


def test_a_tool_that_fails_lets_those_beside_it_finish(harness, model, ran):
    agent, failed = Agent(), asyncio.Event()

    @agent.tool_plain
    async def slow() -> str:
        ran["slow"] += 1
        await failed.wait()
        await asyncio.sleep(0.05)
        return "done"

    @agent.tool_plain
    async def flaky() -> str:
        if not failed.is_set():
            failed.set()
            raise ConnectionError("The database is down.")
        return "up"

    model.script(calling(("slow", {}), ("flaky", {})), "Yes.")
    assert (harness.run(job_of(agent), "Go.").output, ran) == ("Yes.", {"slow": 1})


def test_agents_side_by_side_and_in_a_plain_function_keep_their_own_answers(harness, model, agent):
    model.reply = lambda body: last_prompt(body).upper()
    passes = []

    async def both(prompt: str, ctx) -> str:
        results = await asyncio.gather(*(ctx.run_agent(agent, word) for word in prompt.split()))
        passes.append(1)
        if len(passes) == 1:
            raise RetryLater
        return " ".join(each.output for each in results)

    def plain(prompt: str, ctx) -> str:
        return ctx.run_agent(agent, prompt).output

    assert harness.run(Job(both), "a b a").output == "A B A"
    assert harness.run(Job(plain), "c").output == "C"
    assert len(model.requests) == 4


def test_a_handler_of_events_gets_the_text(harness, model, agent):
    seen = []

    async def listen(ctx, events):
        seen.extend([event async for event in events])

    model.script("Hello.")
    result = harness.run(job_of(agent, event_stream_handler=listen), "Hi")
    assert (result.output, result.usage.calls, seen[0].part.content) == ("Hello.", 1, "Hello.")


def test_what_cannot_work_fails_at_once_and_says_why(harness, model):
    agent = Agent()
    agent.tool_plain(lambda: object(), name="thing")
    model.script(calling(("thing", {})))
    result = harness.run(job_of(agent), "Hi")
    assert (result.reason, len(model.requests)) == ("job_failed", 1)
    assert "A tool's result cannot be stored as JSON" in result.error


def test_the_harness_scripts_an_agent_unless_it_has_a_model(new_harness):
    harness, agent = new_harness(), Agent()
    assert harness.run(job_of(agent), "Hi", replies=["Scripted."]).output == "Scripted."
    with agent.override(model=FunctionModel(lambda *_: ModelResponse([TextPart("Its own.")]))):
        assert harness.run(job_of(agent), "Hi").output == "Its own."


def test_the_timeout_is_for_each_step_and_not_the_whole_run(harness, model, monkeypatch):
    passes, start_clock, timeouts = [], Run.start_clock, []
    monkeypatch.setattr(Run, "start_clock", lambda run: (passes.append(run), start_clock(run)))
    agent = Agent()

    @agent.tool_plain
    async def look() -> str:
        timeouts.append(passes[0]._timeout.when())
        await asyncio.sleep(0.05)
        return "seen"

    model.script(*[calling(("look", {}))] * 3, "Done.")
    assert harness.run(job_of(agent), "Go.").passed
    assert timeouts[0] + 0.04 < timeouts[1] < timeouts[2] - 0.04
