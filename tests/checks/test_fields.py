"""Drafts of several fields, from Python and from a job file."""

import csv
import json
from pathlib import Path

import pytest
from pydantic import BaseModel

from redraft import Checks, InvalidInput, Job, read_rows
from redraft.checks.spec import as_row_fields
from redraft.jobs.job_file import read_job_file
from tests.support.basics import ROOT

GOOD = {"title": "Norvik kettle", "bullets": ["Steel", "1.7 litres"], "description": "It boils."}
FIELDS = {
    "title": {"max_chars": 15, "contains": ["Norvik"]},
    "bullets": {"items": 2, "max_words": 3},
    "description": {},
}
CHECKS = {"fields": FIELDS, "excludes": ["guaranteed"], "numbers_from": "steel, 1.70 l"}


class Listing(BaseModel):
    title: str
    bullets: list[str]
    description: str


async def listing(input, ctx) -> Listing:
    return await ctx.chat("Write a listing.", output=Listing)


@pytest.fixture(params=["generate", "typed"])
def run(request, harness):
    def run(*replies, **policy):
        job, input = "generate", {"prompt": "Write a listing.", **CHECKS}
        if request.param == "typed":
            (job := Job(listing)).check(Checks(**CHECKS))
        result = harness.run(
            job, input, replies=replies, policy={"max_attempts": len(replies)} | policy
        )
        return harness.client.get(result.session_id)

    return run


@pytest.mark.parametrize(
    ("change", "feedback"),
    [
        ({"title": "The Norvik steel kettle"}, "title: Write at most 15 characters; that was 23."),
        ({"title": "A kettle"}, 'title: Use the word "Norvik".'),
        ({"bullets": ["Steel"]}, "bullets: Give a list of exactly 2 items; that was 1."),
        ({"bullets": ["Steel", " "]}, "bullets: Give a list of exactly 2 items; that was 1."),
        ({"bullets": ["a", "b c d e"]}, "bullets (each item): Write at most 3 words; that was 4."),
        ({"description": "Guaranteed!"}, 'description: Do not use "guaranteed".'),
        (
            {"description": "It holds 17 l."},
            "description: Leave out 17. Use no numbers other than 1.70.",
        ),
    ],
)
def test_feedback_names_the_field(run, change, feedback):
    result = run(GOOD | change)
    assert (result.status, result.feedback.splitlines()[0]) == ("exhausted", feedback)


def test_a_retry_keeps_the_fields_that_already_hold(run, harness):
    first = GOOD | {"title": "A kettle", "description": "Guaranteed!"}
    second = {"title": "Norvik kettle", "bullets": [], "description": "Guaranteed?"}
    third = {"title": "Spoilt", "bullets": ["x"], "description": "It boils."}
    result = run(first, "Not JSON.", second, third)
    assert (result.status, result.output) == ("passed", GOOD)
    assert [each.failed_fields for each in result.attempts] == [
        ("description", "title"),
        (),
        ("description",),
        (),
    ]
    assert '"title": "Norvik kettle"' in harness.model.requests[3].messages[-1].content


def test_after_a_reviewers_note_every_field_may_change(run, harness):
    paused = run(GOOD | {"title": "A kettle"}, review_below=1)
    harness.model.replies.append(other := GOOD | {"description": "It sings."})
    harness.client.retry(paused.session_id, note="A livelier description, please.")
    harness.drain()
    assert harness.client.get(paused.session_id).output == other


def test_generate_asks_again_only_for_the_fields_that_are_missing_or_failed(harness):
    first = {"Title": "Norvik kettle", "description": "", "extra": 1}
    rest = {name: GOOD[name] for name in ("bullets", "description")}
    result = harness.run("generate", {"prompt": "p", **CHECKS}, replies=[first, rest])
    assert (result.status, list(result.output.items())) == ("passed", list(GOOD.items()))
    assert [request.schema["required"] for request in harness.model.requests] == [[*GOOD], [*rest]]


def test_a_field_can_have_a_judge_of_its_own(harness):
    input = {"prompt": "p", "fields": {"title": {"rubric": "Catchy."}, "description": {}}}
    replies = [GOOD, {"issues": ["Dull."], "score": 0.3}]
    result = harness.run("generate", input, replies=replies, policy={"max_attempts": 1})
    assert (result.score, result.feedback) == (0.3, "title: Dull.")
    assert "It boils." not in harness.model.requests[1].messages[-1].content


def test_a_check_on_a_field_that_the_draft_lacks_fails_before_any_call(harness):
    (job := Job(listing)).check(Checks(fields={"titel": Checks(max_chars=9)}))
    result = harness.run(job, None)
    assert (result.status, result.usage.calls) == ("failed", 0)
    assert "'titel'" in result.error


def submit(harness, text, name="rows.csv", **options):
    Path(name).write_text(text)
    batch = harness.client.submit_batch("generate", read_rows(name, **options))
    harness.drain()
    return batch


def test_each_field_is_a_column_of_the_export_and_a_row_that_failed_has_its_feedback(harness):
    harness.model.default = GOOD
    defaults = as_row_fields("generate", {"fields": FIELDS | {"title": {"contains": ["{brand}"]}}})
    batch = submit(
        harness,
        "brand,description\nNorvik,old\nTarn,old\n",
        prompt="Sell {brand}.",
        defaults=defaults,
    )
    batch.export("out.csv")
    with open("out.csv", encoding="utf-8-sig", newline="") as file:
        header, passed, failed = csv.reader(file)
    present = ["output", "status", "reason", "score", "attempts", "cost", "error", "session_id"]
    assert header[:10] == ["brand", "description", *present]
    assert header[10:] == ["feedback", "title", "bullets", "redraft_description"]
    assert passed[10:] == ["", "Norvik kettle", "Steel\n1.7 litres", "It boils."]
    assert (failed[1], json.loads(failed[2]), failed[10]) == (
        "old",
        GOOD,
        'title: Use the word "Tarn".',
    )


@pytest.mark.parametrize(
    ("name", "text"),
    [
        (
            "rows.csv",
            'prompt,Items,fields,max_chars,numbers from,guards\np,3,"law, art",2,2019,4\n',
        ),
        ("rows.jsonl", '{"prompt": "p", "items": 3, "fields": {"size": 2}, "guards": "2"}'),
        ("rows.jsonl", '{"prompt": "p", "items": ["pen"], "fields": ["law"], "numbers_from": 7}'),
    ],
)
def test_a_column_that_shares_a_new_checks_name_stays_data(harness, name, text):
    harness.model.default = "A fine thing, 5 stars."
    (result,) = submit(harness, text, name).results()
    assert (result.status, result.usage.calls) == ("passed", 1)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("rows.jsonl", '{"prompt": "p", "max_chars": 5}'),
        ("rows.csv", 'prompt,items,extra_checks\np,pens,"{""max_chars"": 5}"\n'),
    ],
)
def test_a_row_can_ask_for_a_new_check(harness, name, text):
    harness.model.default = "A fine thing."
    (result,) = submit(harness, text, name).results()
    assert result.feedback == "Write at most 5 characters; that was 13."


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("prompt,max_word\np,5\n", "'max_word' looks like the check 'max_words'"),
        ("prompt,Exclude\np,cheap\n", "check 'excludes'"),
        ("prompt,contians\np,cat\n", "check 'contains'"),
        ("prompt,name\nDescribe {name}.,Kettle\n", "line 2: the prompt has {name}"),
    ],
)
def test_a_slip_in_a_file_stops_the_submit_before_anything_is_paid(harness, text, cause):
    with pytest.raises(InvalidInput, match=cause):
        submit(harness, text)
    assert harness.client.batches() == []


def test_a_column_that_is_only_like_a_check_is_data(harness):
    harness.model.default = "Fine."
    text = "container,excluded,content,requirement\nbox,no,tea,fast\n"
    assert submit(harness, text, prompt="Pack it {requirement}.").status().counts["passed"] == 1


def test_a_column_in_a_term_is_one_term(harness):
    harness.model.replies += ["Our 1 litre kettle costs 299.", "Our kettle costs 1,299."]
    text = 'name,price,rival\nKettle,"1,299","Best, Our"\n'
    defaults = {"contains": "{price}", "excludes": "{rival}"}
    (result,) = submit(harness, text, prompt="Describe {name}.", defaults=defaults).results()
    assert [attempt.score for attempt in result.attempts] == [0.5, 1]


def test_the_sample_job_file_reads_the_same_as_windows_saves_it():
    sample = ROOT / "workers/listing.toml"
    Path("saved.toml").write_bytes(sample.read_text().replace("\n", "\r\n").encode("utf-8-sig"))
    assert read_job_file("saved.toml") == read_job_file(sample)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('prompt = "p"\nmax_word = 5', "no key 'max_word'. Did you mean 'max_words'"),
        ("[fields.title]\nmax-chars = 5", r"'max-chars' under \[fields.title\]. Did you mean"),
        ("max_attempts = 5", r"belongs under \[policy\]"),
        ('[policy]\nprompt = "p"', "above the first heading"),
        ("[fields.title]\nmin_chars = 9\nmax_chars = 5", "fields.title: min_chars is above"),
        ("prompt = “p”", "line 1.*straight quotes"),
        ("", "empty"),
    ],
)
def test_a_mistake_in_a_job_file_is_named(text, cause):
    Path("job.toml").write_text(text)
    with pytest.raises(InvalidInput, match=f"job.toml.*{cause}"):
        read_job_file("job.toml")


def test_a_schedule_runs_a_job_file_under_its_own_settings(harness):
    Path("rows.csv").write_text("brand\nNorvik\n")
    Path("job.toml").write_text(
        'prompt = "Sell {brand}."\nexcludes = ["cheap"]\n[fields.title]\n[policy]\nmax_attempts = 2'
    )
    harness.model.replies += [{"title": "Cheap"}, {"title": "Dear"}]
    schedules = harness.client.schedules
    schedules.add(
        "nightly",
        "0 2 * * *",
        file="rows.csv",
        job="job.toml",
        checks={"excludes": "dear"},
        out="out.jsonl",
    )
    schedules.run("nightly")
    harness.drain()
    row = json.loads(Path("out.jsonl").read_text())
    assert (row["status"], len(row["attempts"])) == ("exhausted", 2)
