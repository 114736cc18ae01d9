"""`keep_calls`, and the training data that is exported from it."""

import json
from pathlib import Path

import pytest
from pydantic_ai import Agent

from redraft import Checks, InvalidInput, Job, Policy, RetryLater, Score
from tests.support.model_server import Failure, Message, calling, last_prompt, own_words
from tests.support.pictures import picture

KEEP = {"keep_calls": True}


@pytest.fixture
def harness(new_harness, model):
    prices = {name: {"input": 1, "output": 2} for name in ("m", "j")}
    return new_harness(base_url=model.url, model="m", judge_model="j", prices=prices)


def verdict(score, *issues):
    return json.dumps(
        {"issues": issues, "grade": "excellent" if score == 1 else "poor", "score": score}
    )


def run(harness, job, rows, policy=KEEP):
    if isinstance(job, Job):
        harness.include(job)
    batch = harness.client.submit_batch(job, rows, name="rows", policy=policy)
    harness.drain()
    return batch


def exported(batch, form):
    count = batch.export("out.jsonl", form=form)
    lines = [*map(json.loads, Path("out.jsonl").read_text().splitlines())]
    assert count == len(lines)
    return lines


def said(role, content):
    return {"role": role, "content": content}


def test_every_request_and_reply_is_kept_with_its_model_usage_and_time(harness, model):
    replies = [
        "<think>Hm.</think>First.",
        "unreadable",
        verdict(0.2, "Dull."),
        "Second.",
        verdict(1),
    ]
    model.script(replies[0], Failure(503), *replies[1:])
    result = harness.run("generate", {"prompt": "Write.", "rubric": "Lively."}, policy=KEEP)
    assert [(each.attempt, each.caller, each.model) for each in result.calls] == [
        *[(1, "generator", "m"), (1, "scorer", "j"), (1, "scorer", "j")],
        *[(2, "generator", "m"), (2, "scorer", "j")],
    ]
    assert [each.reply for each in result.calls] == replies
    del model.requests[1]
    assert [[turn.model_dump() for turn in each.messages] for each in result.calls] == [
        each["messages"] for each in model.requests
    ]
    assert sum(each.usage.tokens for each in result.calls) == model.tokens
    assert sum(each.usage.cost for each in result.calls) == pytest.approx(result.usage.cost)
    assert all(each.seconds >= 0 and each.at >= result.created_at for each in result.calls)
    assert [each.draft for each in result.attempts] == ["First.", "Second."]


def test_nothing_is_kept_unless_asked(harness):
    assert harness.run("generate", {"prompt": "Write."}).calls == []


def test_a_replay_keeps_no_call_twice_and_a_failure_loses_none(harness, model):
    waits = [RetryLater()]

    async def twice(input, ctx) -> str:
        await ctx.chat("One.")
        if waits:
            raise waits.pop()
        return await ctx.chat("Two.")

    model.script("1", Failure(400, "context_length_exceeded"))
    result = harness.run(Job(twice, policy=Policy(**KEEP)), None)
    assert (result.reason, [each.reply for each in result.calls]) == ("bad_request", ["1"])


def test_passed_rows_become_examples_and_their_failed_drafts_pairs(harness, model):
    drafts = {
        "pen": ["no", Message("cut", "length"), "no", "a pen"],
        "ink": ["an ink"],
        "cup": list("abcd"),
    }
    model.reply = lambda body: drafts[last_prompt(body)[:3]].pop(0)
    rows = [{"prompt": name, "system": "Be brief.", "contains": name} for name in drafts]
    batch = run(harness, "generate", rows, KEEP | {"max_attempts": 4, "tell_checks": False})
    pen = [said("system", "Be brief."), said("user", "pen")]
    assert exported(batch, "chat") == [
        {"messages": [*pen, said("assistant", "a pen")]},
        {"messages": [pen[0], said("user", "ink"), said("assistant", "an ink")]},
    ]
    assert exported(batch, "pairs") == [
        {
            "prompt": pen,
            "chosen": [said("assistant", "a pen")],
            "rejected": [said("assistant", "no")],
        }
    ]


def test_a_persons_edit_is_the_chosen_answer(harness, model):
    model.script("no")
    policy = KEEP | {"review_below": 1, "max_attempts": 1}
    batch = run(harness, "generate", [{"prompt": "Write.", "contains": "pen"}], policy)
    assert exported(batch, "chat") == []
    harness.client.approve(next(batch.results()).session_id, edit="a pen")
    (pair,) = exported(batch, "pairs")
    assert (pair["chosen"][0]["content"], pair["rejected"][0]["content"]) == ("a pen", "no")


def test_the_calls_follow_a_row_through_a_change_and_back(harness, model):
    model.reply = lambda body: last_prompt(body).upper() + " indeed"
    for prompt in ("one", "two", "one"):
        (result,) = run(harness, "generate", [{"id": 1, "prompt": prompt}]).results()
        assert [own_words(each.messages[-1].content) for each in result.calls] == [prompt]
    assert len(model.requests) == 2


def test_keeping_calls_later_pays_for_nothing(harness, model):
    run(harness, "generate", [{"Prompt": "Write."}], {})
    batch = run(harness, "generate", [{"Prompt": "Write."}])
    assert exported(batch, "chat") == [
        {"messages": [said("user", "Write."), said("assistant", "OK")]}
    ]
    assert len(model.requests) == 1


def test_an_export_that_cannot_be_made_says_why(harness):
    async def own(input, ctx) -> str:
        return await ctx.chat("Write.")

    batch = run(harness, Job(own), [{"id": "a"}], {})
    with pytest.raises(InvalidInput, match="1 of the passed rows ran without keep_calls"):
        batch.export("out.jsonl", form="chat")
    assert not Path("out.jsonl").exists()
    with pytest.raises(InvalidInput, match="only as JSON Lines"):
        batch.export("out.csv", form="chat")


def test_an_agents_example_has_its_tool_calls(harness, model):
    agent = Agent()
    agent.tool_plain(lambda: 3, name="stock")

    async def helper(prompt: str, ctx) -> str:
        return (await ctx.run_agent(agent, prompt)).output

    model.script(calling(("stock", {})), "Three.")
    batch = run(harness, Job(helper), ["How many?"])
    call = {"id": "call_0", "type": "function", "function": {"name": "stock", "arguments": "{}"}}
    assert [each.tool_calls for each in next(batch.results()).calls] == [(call,), ()]
    assert exported(batch, "chat")[0]["messages"] == [
        said("user", "How many?"),
        said("assistant", "") | {"tool_calls": [call]},
        said("tool", "3") | {"tool_call_id": "call_0"},
        said("assistant", "Three."),
    ]


def test_a_plan_gives_an_example_for_each_step(harness, model):
    async def book(input, ctx) -> str:
        return await ctx.chat(ctx.plan.current_step_text)

    job = Job(book, policy=Policy(tell_checks=False))
    job.planner(lambda input: ["one", "two"])
    job.check(Checks(contains="ok"))
    model.script("ok 1", "bad", "ok 2")
    batch = run(harness, job, ["x"])
    assert [[turn["content"] for turn in each["messages"]] for each in exported(batch, "chat")] == [
        ["one", "ok 1"],
        ["two", "ok 2"],
    ]
    assert [each["prompt"] for each in exported(batch, "pairs")] == [[said("user", "two")]]


def test_a_picture_is_named_in_the_calls_and_whole_in_an_example(harness):
    batch = run(
        harness, "generate", [{"prompt": "Describe it.", "prompt_images": [picture("red")]}]
    )
    assert next(batch.results()).calls[0].messages[0].images[0].startswith("picture:")
    shown, text = exported(batch, "chat")[0]["messages"][0]["content"]
    assert shown["image_url"]["url"].startswith("data:image/png;base64,iVBOR")
    assert text == {"type": "text", "text": "Describe it."}


def test_an_export_has_the_conversation_that_wrote_the_draft_without_its_feedback(harness, model):
    async def careful(topic: str, ctx) -> str:
        await ctx.chat(f"Think of {topic}.")
        draft = await ctx.chat("Now write it.")
        await ctx.chat(f"Is this rude? {draft}", history=False)
        return draft.upper()[0] + draft[1:]

    harness.include(job := Job(careful))
    job.scorer(lambda topic, draft: Score(draft == "Short tagline", "Be shorter."), name="short")
    model.script("Hm.", "a long first tagline", "No.", "Aha.", "short tagline", "No.")
    batch = harness.client.submit_batch(job, ["tea"], policy={"keep_calls": True})
    harness.drain()
    lines = {}
    for form in ("chat", "pairs"):
        batch.export(f"{form}.jsonl", form=form)
        lines[form] = json.loads(Path(f"{form}.jsonl").read_text())
    said = [each["content"] for each in lines["chat"]["messages"]]
    assert said == ["Think of tea.", "Aha.", "Now write it.", "Short tagline"]
    assert lines["pairs"]["prompt"] == [{"role": "user", "content": "Think of tea."}]


def test_a_long_turn_is_stored_once_however_often_it_is_sent(harness, model):
    async def talk(text: str, ctx) -> str:
        return [await ctx.chat(each) for each in [text, *"abcdefghi"]][-1]

    result = harness.run(Job(talk), "word " * 4000, policy={"keep_calls": True})
    assert [call.messages[0].content for call in result.calls] == [result.input] * 10
    stored = harness.db.hgetall(f"{harness.prefix}session:{result.session_id}")
    assert sum(map(len, stored.values())) < 3 * len(result.input)
    assert harness.client.list()[0].calls == []


@pytest.mark.parametrize("keep", ["keep_drafts", "keep_calls"])
def test_a_first_draft_that_passes_is_kept_too(harness, model, keep):
    assert (
        harness.run("generate", {"prompt": "Say."}, policy={keep: True}).attempts[0].draft == "OK"
    )
