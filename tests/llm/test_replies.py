"""Passed means usable: untidy replies, through either client and real HTTP."""

import csv
import json

import pytest
from pydantic import BaseModel, Field

from redraft import Checks, Job
from tests.support.model_server import Failure, Message, Raw, last_prompt, words
from tests.support.providers import choice
from tests.support.scripted import state, use_real_models

PROMPT, GOOD = "Describe a steel kettle.", "A steel kettle that boils fast."
TITLED = {"type": "object", "properties": {"title": {"type": "string"}}, "required": ["title"]}


@pytest.fixture
def model(model, either_client):
    return model


@pytest.fixture
def served(new_harness, model):
    return new_harness(model="stand-in", base_url=model.url)


async def streaming(input, ctx) -> str:
    return await ctx.chat(input["prompt"], stream=True)


@pytest.mark.parametrize("job", ["generate", Job(streaming)], ids=["whole", "streamed"])
@pytest.mark.parametrize(
    ("reply", "flaw", "kept", "said"),
    [
        ("", "empty", "", "empty"),
        (" \n", "empty", None, "empty"),
        ("<think>They want steel, so", "empty", "", "empty"),
        (Message("", more={"reasoning_content": "Steel."}), "empty", "", "empty"),
        (
            Message("A steel kettle that boi", "error"),
            "broken_off",
            "A steel kettle that boi",
            "broke off",
        ),
        (Message("A steel", "abort"), "broken_off", "A steel", "broke off"),
        (Message("A steel", "model_length"), "cut_off", "A steel", "cut off"),
        (Message("", "content_filter"), "filtered", "", "filter"),
        (Message("", more={"refusal": "Not this."}), "refused", "Not this.", "refused"),
    ],
)
def test_a_flawed_reply_is_named_keeps_its_text_and_is_asked_for_again(
    served, model, job, reply, flaw, kept, said
):
    model.script(reply, GOOD)
    result = served.run(job, {"prompt": PROMPT}, policy={"threshold": 0})
    first = result.attempts[0]
    assert (result.status, result.output, len(model.requests)) == ("passed", GOOD, 2)
    assert (first.flaw, first.draft.strip()) == (flaw, kept or "")
    assert said in first.feedback


def test_a_stream_that_ends_without_its_last_event_does_not_pass(served, model):
    model.script(Message("A steel kettle that", None), GOOD)
    result = served.run(Job(streaming), {"prompt": PROMPT})
    assert [result.attempts[0].flaw, result.output] == ["broken_off", GOOD]


@pytest.mark.parametrize("ending", ["eos", "end_turn", None])
def test_each_ending_of_a_whole_reply_passes(served, model, ending):
    model.script(Message(GOOD, ending))
    assert all(served.run("generate", {"prompt": PROMPT}).passed for _ in range(3))


@pytest.mark.parametrize("ending", ["OTHER", "max_messages", "unload", None])
def test_any_other_ending_is_broken_off_and_so_is_none_from_a_server_that_names_them(
    served, model, ending
):
    model.script(GOOD, Message("A steel kettle that", ending), GOOD)
    served.run("generate", {"prompt": PROMPT})
    result = served.run("generate", {"prompt": PROMPT})
    assert [result.attempts[0].flaw, result.output] == ["broken_off", GOOD]


@pytest.mark.parametrize(
    ("name", "variable", "body"),
    [
        (
            "google:gemini-2.5-flash",
            "GOOGLE_GEMINI_BASE_URL",
            {
                "candidates": [
                    {
                        "content": {"role": "model", "parts": [{"text": "A steel"}]},
                        "finishReason": "OTHER",
                    }
                ]
            },
        ),
        (
            "openai:gpt-4o-mini",
            "OPENAI_BASE_URL",
            {
                "id": "r",
                "created_at": 1,
                "model": "gpt-4o-mini",
                "object": "response",
                "status": "incomplete",
                "incomplete_details": {"reason": "max_messages"},
                "output": [
                    {
                        "type": "message",
                        "id": "m",
                        "role": "assistant",
                        "status": "incomplete",
                        "content": [{"type": "output_text", "text": "A steel", "annotations": []}],
                    }
                ],
            },
        ),
    ],
    ids=["gemini", "openai"],
)
def test_so_it_is_in_a_providers_own_protocol(
    new_harness, model, monkeypatch, name, variable, body
):
    monkeypatch.setenv(variable, model.url)
    harness = new_harness(model=name, api_key="sk-own")
    use_real_models(harness)
    model.script(Raw(200, body))
    result = harness.run("generate", {"prompt": PROMPT}, policy={"max_attempts": 1})
    assert (result.passed, result.attempts[0].flaw) == (False, "broken_off")


def test_a_filtered_choice_with_no_message_is_filtered(served, model):
    model.script(choice(finish_reason="content_filter"), GOOD)
    result = served.run("generate", {"prompt": PROMPT})
    assert (result.attempts[0].flaw, result.output, len(model.requests)) == ("filtered", GOOD, 2)


def read(tokens, **more):
    usage = {"prompt_tokens": tokens, "completion_tokens": 7, "total_tokens": tokens + 7}
    return Message(GOOD, usage=usage | more)


@pytest.mark.parametrize(
    "prompt", [words(15_000), "鋼のやかんを説明する。" * 3000], ids=["English", "Japanese"]
)
def test_a_reply_to_a_prompt_that_the_server_cut_fails_and_names_the_setting(served, model, prompt):
    model.script(read(2050))
    result = served.run("generate", {"prompt": prompt})
    assert (*state(result), len(model.requests), result.usage.calls) == (
        "failed",
        "bad_request",
        1,
        1,
    )
    assert "2,050 tokens" in result.error and "num_ctx" in result.error


@pytest.mark.parametrize(
    ("prompt", "reply"),
    [
        (words(15_000), read(900, prompt_tokens_details={"cached_tokens": 14_500})),
        (words(15_000), read(12)),
        ("Достопримечательности государственного заповедника. " * 1000, read(3500)),
        ("อธิบายกาต้มน้ำเหล็ก" * 1000, read(5000)),
        (("A kettle." + " " * 200 + "-" * 200 + "\n") * 300, read(2000)),
    ],
    ids=["cached", "only the uncached", "long words", "Thai", "padding"],
)
def test_a_low_count_for_another_reason_passes(served, model, prompt, reply):
    model.script(reply)
    assert served.run("generate", {"prompt": prompt, "guards": False}).passed


@pytest.mark.parametrize("job", ["generate", Job(streaming)], ids=["whole", "streamed"])
@pytest.mark.parametrize(
    "reply",
    [
        f"<think>Keep it short.</think>\n\n{GOOD}",
        f"They want steel named, so I will.\n</think>\n\n{GOOD}\n",
        f"<thinking>One.</thinking>\n<thinking>Two.</thinking> {GOOD}",
        f"Short.</think>{GOOD}<|im_end|>",
        f"[THINK]Short.[/THINK]{GOOD}",
        Message(f"\n\n{GOOD}", more={"reasoning_content": "Keep it short."}),
    ],
)
def test_reasoning_and_the_space_around_it_are_removed(served, model, job, reply):
    model.script(reply)
    assert served.run(job, {"prompt": PROMPT}).output == GOOD


def test_reasoning_is_not_checked(served, model):
    model.script("They want steel named, so I will.\n</think>\n\nA fine kettle.", GOOD)
    result = served.run("generate", {"prompt": PROMPT, "contains": ["steel"]})
    assert [attempt.score for attempt in result.attempts] == [0, 1]


@pytest.mark.parametrize(
    "reply",
    [
        's.split("</think>")[-1]',
        "Use a <reasoning> element, then an answer.",
        "<doc><reasoning>Because.</reasoning></doc>",
        "It puts its reasoning in a <think> tag, then answers.",
    ],
)
def test_a_tag_that_is_only_spoken_of_stays(served, model, reply):
    model.script(reply)
    assert served.run("generate", {"prompt": "p"}).output == reply


def test_an_empty_reply_may_answer_a_jobs_side_question_but_makes_no_draft(harness, app):
    @app.job
    async def proofread(input, ctx) -> str:
        return f"Title: {await ctx.chat('Write.')}{await ctx.chat('List any typos.')}"

    result = harness.run(proofread, None, replies=["", "", "Tea", ""])
    assert (result.attempts[0].flaw, result.output) == ("empty", "Title: Tea")


def test_a_tag_that_the_job_asked_for_is_left_for_it_to_read(harness):
    reply = "<reasoning>Two and two.</reasoning> 4"
    prompt = "Show your work in <reasoning> tags."
    assert harness.run("generate", {"prompt": prompt}, replies=[reply]).output == reply


@pytest.mark.parametrize(
    ("reply", "title"),
    [
        ('Sure, here it is:\n```json\n{"title": "Kettle"}\n```\nAnything else?', "Kettle"),
        ('````json\n{"title": "Type ``` to start"}\n````', "Type ``` to start"),
        ('As in [1], {"title": "Kettle"} will do, and {} will not.', "Kettle"),
        ("{title: 'Kettle',}", "Kettle"),
        ('{"title": "Kettle"}\nThe format is {"title": "..."}', "Kettle"),
        ('{"title": "Strip the </think> tag"}', "Strip the </think> tag"),
        ('{"title": "Pot"}\nNo, rather:\n{"title": "Kettle"}', "Kettle"),
    ],
)
def test_with_a_schema_the_output_is_the_json_alone(served, model, reply, title):
    model.script(reply)
    result = served.run("generate", {"prompt": PROMPT, "json_schema": TITLED})
    assert (result.status, json.loads(result.output)) == ("passed", {"title": title})
    assert model.requests[0]["response_format"]["json_schema"]["schema"]["required"] == ["title"]


@pytest.mark.parametrize(
    "reply",
    [
        '{"title": "A steel ket',
        '{"title": "Kettle"',
        '{"title": "Kettle", "more": [{"title": "x"}',
        '{"title": "Pot"} or better {"title": "Ket',
        '{"title": "Kettle", "tags": ["a", ...]}',
        '{"title": }',
        '{"title": "x"}, "more": "cut of',
        Message('{"title": "Kettle"}', "length"),
    ],
)
def test_a_value_that_is_cut_off_is_never_mended_into_a_pass(served, model, reply):
    model.script(reply)
    result = served.run("generate", {"prompt": PROMPT, "json_schema": TITLED})
    assert (result.status, result.output) == ("exhausted", getattr(reply, "content", reply))


def test_a_list_is_asked_for_inside_an_object_and_comes_back_bare(served, model):
    model.script({"value": ["a", "b"]})
    schema = {"type": "array", "items": {"type": "string"}}
    result = served.run("generate", {"prompt": PROMPT, "json_schema": schema, "items": 2})
    assert (result.status, json.loads(result.output)) == ("passed", ["a", "b"])


def test_a_schema_that_the_server_rejects_is_sent_in_words_and_no_other_is_affected(served, model):
    def picky(body):
        refuses = "odd" in json.dumps(body.get("response_format"))
        return Failure(400, message="JSON schema conversion failed") if refuses else {"title": "x"}

    model.reply = picky
    for schema in (TITLED | {"description": "odd"}, TITLED):
        assert served.run("generate", {"prompt": PROMPT, "json_schema": schema}).passed
    assert ["response_format" in body for body in model.requests] == [True, False, True]


class Short(BaseModel):
    title: str = Field(max_length=10)


async def typed(input, ctx) -> Short:
    assert all(attempt.draft is None for attempt in ctx.history)
    return await ctx.chat("Go.", output=Short)


def exported(batch, tmp_path):
    batch.export(tmp_path / "out.csv")
    batch.export(tmp_path / "out.jsonl")
    with (tmp_path / "out.csv").open(encoding="utf-8-sig", newline="") as file:
        (row,) = csv.DictReader(file)
    return row, json.loads((tmp_path / "out.jsonl").read_text())


def test_a_near_miss_on_a_typed_draft_is_kept_and_exported_as_unusable(harness, tmp_path):
    harness.include(job := Job(typed))
    harness.model.replies += (misses := [f'{{"title": "A steel kettle {n}"}}' for n in range(3)])
    batch = harness.client.submit_batch(job, [{"id": 1}])
    harness.drain()
    (result,) = batch.results()
    assert (result.status, result.output, result.unusable_draft) == ("exhausted", None, misses[2])
    assert [(each.flaw, each.draft) for each in result.attempts] == [
        ("malformed", m) for m in misses
    ]
    row, line = exported(batch, tmp_path)
    assert (row["output"], row["unusable_draft"], line["unusable_draft"]) == ("", *[misses[2]] * 2)
    assert "title: String should have at most 10" in row["feedback"]


@pytest.mark.parametrize(("judge", "status"), [("No idea.", "failed"), (Failure(503), "waiting")])
def test_a_draft_whose_judge_failed_is_kept_and_exported_as_unscored(
    new_harness, model, tmp_path, judge, status
):
    served = new_harness(
        raise_errors=False, model="writer", judge_model="judge", base_url=model.url
    )
    model.reply = lambda body: judge if body["model"] == "judge" else GOOD
    batch = served.client.submit_batch("generate", [{"prompt": PROMPT, "rubric": "Plain."}])
    served.advance(0)
    row, line = exported(batch, tmp_path)
    assert (row["status"], row["output"]) == (status, "")
    assert row["unscored_draft"] == line["unscored_draft"] == GOOD
    assert [body["model"] for body in model.requests].count("writer") == 1


def test_generate_states_its_checks_first_unless_they_are_an_answer_key(served, model):
    row = {
        "prompt": "Name Italy's capital.",
        "contains": "Rome",
        "excludes": "Milan",
        "max_words": 9,
    }
    model.script("Rome")
    served.run("generate", row)
    served.run("generate", row, policy={"tell_checks": False})
    assert [*map(last_prompt, model.requests)] == [
        'Name Italy\'s capital.\n\nUse the word "Rome".\nDo not use "Milan".\nWrite at most 9 words.',
        "Name Italy's capital.",
    ]


def test_a_users_job_gets_the_rules_and_its_prompt_is_left_alone(harness, app):
    @app.job
    async def own(input, ctx) -> str:
        return f"{await ctx.chat('Write.')} | {ctx.rules}"

    own.check(Checks(max_chars=99))
    own.check(lambda input: Checks(contains=[input]))
    result = harness.run(own, "cat", replies=["Sure! Here is your text:\nA cat."])
    assert (
        result.output
        == 'Sure! Here is your text:\nA cat. | Write at most 99 characters.\nUse the word "cat".'
    )
    assert harness.model.requests[0].messages[0].content == "Write."


@pytest.mark.parametrize("style", ["hint", "chat"])
def test_feedback_remembers_every_fault_within_a_fixed_size(harness, style):
    terms = [f"w{'abcdefghij'[n % 10]}{'klmnopqrstuvwxyz'[n // 10]}" for n in range(150)]
    policy = {"feedback": style, "max_attempts": 151}

    async def writes(input, ctx) -> str:
        return await ctx.chat("p")

    (job := Job(writes)).check(Checks(excludes=terms))
    result = harness.run(job, None, replies=[*terms, "ok"], policy=policy)
    assert state(result) == ("passed", "threshold")
    sent = [
        "\n".join(m.content for m in request.messages if m.role == "user")
        for request in harness.model.requests
    ]
    assert [sent[9].count(f'Do not use "{term}".') for term in terms[:9]] == [1] * 9
    assert len(sent[-1]) == len(sent[-20]) < 2200
