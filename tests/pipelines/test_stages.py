import csv
import json
from contextlib import suppress
from pathlib import Path

import pytest
from pydantic import BaseModel

from redraft import Conflict, InvalidInput, NotFound
from redraft.batches.store import BatchStore
from redraft.llm.request import Reply
from tests.support.pipelines import CHAIN, QUESTIONS, Pipe, reply_to, unguarded

EVERY_STAGE = {"en": 4, "de": 4, "fr": 4, "tag": 4}
IN_REVIEW = "\n[policy]\nmax_attempts = 1\nreview_below = 0.8\n"


@pytest.fixture
def pipe(harness):
    return Pipe(harness)


def test_every_stage_runs_once_and_a_second_run_is_free(pipe):
    assert pipe.run() == EVERY_STAGE
    first = pipe.results[0]
    assert (first.status, first.key, first.usage.calls, first.error) == ("passed", "0", 4, None)
    assert first.output == {
        "en": "EN(thing0)",
        "de": "DE(EN(thing0))",
        "fr": "FR(EN(thing0))",
        "tag": "TAG(DE(EN(thing0)) none)",
    }
    assert [(e.name, e.counts["passed"]) for e in pipe.status.stages] == [*EVERY_STAGE.items()]
    assert (pipe.status.rows, pipe.status.usage.calls, pipe.client.spend()[0].calls) == (4, 16, 16)
    again = pipe.submit()
    assert (again.kept, again.tokens, pipe.batch.status().state) == (4, 0, "done")
    assert pipe.drain() == {} and pipe.results[0] == first


def test_a_row_that_stops_says_where_and_why_and_nothing_flows_on(pipe):
    pipe.rows[1]["name"], pipe.rows[2]["name"] = "poor", "hard"
    pipe.text += "[policy]\nmax_attempts = 1"
    assert pipe.run() == {"en": 4, "de": 3, "fr": 3, "tag": 2}
    assert pipe.statuses == ["passed", "exhausted", "exhausted", "passed"]
    assert pipe.results[1].error == "The stage 'en' ended exhausted. Do not use \"poor\"."
    assert ([*pipe.results[1].stages], pipe.results[2].stage) == (["en"], "de")
    assert [*pipe.results[2].output] == ["en", "de", "fr"]
    assert pipe.run() == {}
    assert [each.key for each in pipe.batch.page(status="exhausted")] == ["1", "2"]
    pipe.reply = lambda prompt: "Gut."
    assert pipe.batch.reprocess() == 2
    assert sum(pipe.drain().values()) == 4 + 2 and pipe.statuses == ["passed"] * 4


@pytest.mark.parametrize(
    ("old", "new", "calls"),
    [
        ("tag {de}", "tag anew {de}", {"tag": 4}),
        ("de {en}", "de anew {en}", {"de": 4, "tag": 4}),
        ("en {name}", "en anew {name}", EVERY_STAGE),
        ('"poor"', '"poor", "cheap"', {}),
        ('"fr {en}"', '"fr {en}"\nmodel = "other"', {"fr": 4}),
        ('"de {en}"', '"de {en}"\npolicy.temperature = 0.2', {"de": 4}),
        ('"fr {en}"', '"fr {en}"\n[stages.it]\nprompt = "it {fr}"', {"it": 4}),
        ('[stages.fr]\nprompt = "fr {en}"', "", {}),
    ],
)
def test_a_change_redoes_what_it_touches_and_taking_it_back_is_free(pipe, old, new, calls):
    pipe.run()
    before = [each.output for each in pipe.results]
    pipe.change(old, new)
    foreseen = pipe.submit(dry_run=True).stages
    assert all(foreseen[stage].started == count for stage, count in calls.items())
    assert pipe.run() == calls and pipe.statuses == ["passed"] * 4
    assert ("fr" in pipe.results[0].output) == bool(new)
    pipe.text = CHAIN
    assert pipe.run() == {} and [each.output for each in pipe.results] == before


def test_a_redone_stage_that_gives_the_same_text_costs_nothing_downstream(pipe):
    pipe.run()
    pipe.change("en {name}", "en {name}\\nBe brief.")
    pipe.reply = lambda prompt: reply_to(prompt.replace("en thing2", "en other"))
    assert pipe.run() == {"en": 4, "de": 1, "fr": 1, "tag": 1}


@pytest.mark.parametrize("keyed", [True, False])
def test_a_changed_cell_redoes_only_the_stages_that_read_it(pipe, keyed):
    for row in pipe.rows if not keyed else ():
        del row["id"]
    pipe.run()
    pipe.rows[0]["notes"], pipe.rows[1]["name"], pipe.rows[2]["unused"] = "new", "other", "x"
    assert pipe.run() == {"en": 1, "de": 1, "fr": 1, "tag": 2}
    gone = pipe.rows.pop()
    assert (pipe.run(), pipe.status.stages[0].counts["passed"]) == ({}, 3)
    pipe.rows.insert(0, gone)
    assert (pipe.run(), pipe.results[0].output["en"]) == ({}, "EN(thing3)")


def test_an_edit_flows_on_by_itself_and_its_undo_is_free(pipe):
    pipe.run()
    edited = pipe.edit(1, "de", "Von Hand.")
    assert pipe.batch.status().state == "running" and not [*pipe.batch.results()][1].passed
    assert pipe.drain() == {"tag": 1} and pipe.results[1].output["tag"] == "TAG(Von Hand. none)"
    assert pipe.run() == {}
    pipe.client.undo(edited.session_id)
    assert pipe.drain() == {} and pipe.results[1].output["tag"] == "TAG(DE(EN(thing1)) none)"


def test_a_late_approval_flows_on_and_a_rejection_takes_it_back(pipe):
    pipe.text += IN_REVIEW
    pipe.rows[1]["name"] = "poor"
    assert pipe.run() == EVERY_STAGE | {"de": 3, "fr": 3, "tag": 3}
    (waiting,) = pipe.client.inbox(batch=pipe.batch.name)
    assert (waiting.stage, waiting.key, pipe.status.standing) == ("en", "1", "in_review")
    assert (pipe.results[1].status, pipe.results[1].stage, pipe.run()) == ("paused", "en", {})
    approved = pipe.client.approve(pipe.results[1].session_id)
    assert pipe.drain() == {"de": 1, "fr": 1, "tag": 1} and pipe.results[1].reason == "approved"
    pipe.client.reject(approved.session_id, seen=approved.revision, note="Not true.")
    assert pipe.drain() == {} and pipe.results[1].output == {"en": "EN(poor)"}
    assert pipe.results[1].error == "The stage 'en' ended rejected. Not true."
    with pytest.raises(Conflict, match=r"one of its stages: .* \(en\)"):
        pipe.client.approve(pipe.results[0].session_id)


def test_an_edited_translation_goes_back_to_the_inbox_if_its_source_changes(pipe):
    pipe.run()
    pipe.edit(0, "de", "Von Hand.")
    pipe.drain()
    pipe.edit(0, "en", "By hand.")
    assert pipe.drain() == {"fr": 1}
    assert [(each.stage, each.output) for each in pipe.client.inbox()] == [("de", "Von Hand.")]


def test_a_budget_that_is_met_leaves_whole_rows(harness):
    pipe = Pipe(harness, count=60)
    pipe.reply = lambda prompt: Reply(reply_to(prompt), input_tokens=40, output_tokens=460)
    calls = pipe.run(budget_tokens=41_000)
    assert (pipe.status.reason, pipe.status.spent_tokens <= 41_000) == ("budget", True)
    assert pipe.status.counts["passed"] >= 19 and calls["en"] <= pipe.status.counts["passed"] + 1
    more = pipe.run(budget_tokens=10**6)
    assert calls["en"] + more["en"] == 60 and pipe.statuses == ["passed"] * 60
    pipe.change("en {name}", "en anew {name}")
    calls = pipe.run(budget_tokens=21_000, renew_budget=True)
    assert pipe.status.counts["passed"] >= 9 and calls["en"] <= pipe.status.counts["passed"] + 1


def test_stages_that_were_left_open_never_run_on_an_old_prompt(pipe):
    pipe.run()
    pipe.change("en {name}", "en anew {name}")
    pipe.reply = lambda prompt: "poor" if prompt.startswith("en") else reply_to(prompt)
    pipe.submit()
    pipe.harness.advance(0)
    assert pipe.batch.status().stages[0].counts["waiting"] == 4
    pipe.harness._clock.offset += 60
    pipe.change("en anew", "en last")
    pipe.reply = reply_to
    assert pipe.run() == EVERY_STAGE and pipe.results[0].output["en"] == "EN(last thing0)"


def test_a_sample_runs_whole_rows_and_counts_towards_the_rest(harness):
    pipe = Pipe(harness, count=10)
    assert pipe.submit(dry_run=True).stages["tag"].started == 10
    assert pipe.run(sample=4) == EVERY_STAGE
    projection = pipe.batch.projection()
    assert (projection.to_run, projection.pass_rate.estimate) == (10, 1)
    assert projection.tokens.estimate == pytest.approx(2.5 * pipe.status.usage.tokens)
    assert pipe.run() == dict.fromkeys(EVERY_STAGE, 6)


def test_where_and_a_target_count_whole_rows(harness):
    pipe = Pipe(harness, count=10)
    pipe.rows[1]["name"] = "hard"
    assert pipe.run(target=3)["en"] == 4 and pipe.statuses.count("passed") == 3
    assert pipe.run(where="id=8") == dict.fromkeys(EVERY_STAGE, 1)


def test_a_cancelled_pipeline_stays_so_until_it_is_taken_up(pipe):
    pipe.reply = lambda prompt: "schlecht" if prompt.startswith("de") else reply_to(prompt)
    pipe.submit()
    pipe.harness.advance(0)
    pipe.client.cancel(pipe.batch.page()[0].session_id)
    assert pipe.batch.status().stages[1].counts["cancelled"] == 1
    pipe.batch.cancel()
    assert pipe.drain() == {} and pipe.statuses == ["cancelled"] * 4
    pipe.reply = lambda prompt: "Gut."
    pipe.batch.reprocess(status="cancelled")
    assert sum(pipe.drain().values()) == 8 and pipe.statuses == ["passed"] * 4


def test_a_renamed_file_and_a_job_file_that_ran_alone_are_not_paid_for_again(pipe):
    Path("en.toml").write_text(unguarded('prompt = "en {name}"\nexcludes = ["poor"]'))
    pipe.submit(dry_run=True)
    pipe.batch = pipe.client.submit_batch("en.toml", "in.jsonl")
    assert pipe.drain() == {"en": 4}
    first = pipe.results[0]
    pipe.client.approve(first.session_id, edit="By hand.", seen=first.revision)
    pipe.change('prompt = "en {name}"\nexcludes = ["poor"]', 'job = "en.toml"')
    assert pipe.run() == {"de": 4, "fr": 4, "tag": 4}
    assert pipe.results[0].output["de"] == "DE(By hand.)"
    pipe.file = "renamed.jsonl"
    assert (pipe.run(), pipe.batch.submitted.tokens, pipe.statuses) == ({}, 0, ["passed"] * 4)


def test_a_rows_own_checks_hold_for_its_first_stage_only(pipe):
    pipe.rows[0]["max_words"] = 1
    assert pipe.run() == EVERY_STAGE and "max_words" in pipe.stage(0, "en").attempts[0].scores


def test_purging_a_row_or_one_of_its_stages_leaves_none_of_its_text(pipe):
    pipe.run()
    ids = [pipe.results[0].session_id, *(e.session_id for e in pipe.results[0].stages.values())]
    assert pipe.client.purge(ids[2])
    for id in ids:
        with pytest.raises(NotFound):
            pipe.client.get(id)
    assert "thing0" not in str([*pipe.client.history(limit=500)])
    assert pipe.run() == dict.fromkeys(EVERY_STAGE, 1)
    pipe.batch.purge()
    assert not pipe.client.list().items


def test_an_export_has_a_column_for_each_stage_and_field(pipe):
    pipe.text = '[stages.en]\nprompt = "en {name}"\n[stages.en.fields.title]\n'
    pipe.text += '[stages.de]\nprompt = "de {en.title}"\nexcludes = ["schlecht"]'
    pipe.rows[1]["name"] = "hard"
    pipe.reply = lambda text: {"title": text.split()[1]} if text[:2] == "en" else reply_to(text)
    pipe.run(policy={"max_attempts": 1})
    pipe.batch.export("out.csv")
    first, second, *_ = csv.DictReader(Path("out.csv").read_text("utf-8-sig").splitlines())
    assert (first["en.title"], first["de"], first["attempts"]) == ("thing0", "DE(thing0)", "2")
    assert (second["status"], second["stage"]) == ("exhausted", "de")
    assert pipe.batch.export("out.jsonl", status="passed") == 3
    report = pipe.batch.report()
    assert report.stages["de"].failed_checks[-1] == ("excludes:schlecht", 1)
    assert (
        sum(each.batch.usage.tokens for each in report.stages.values()) == report.batch.usage.tokens
    )


def test_a_job_of_the_app_can_be_a_stage(app, pipe):
    class Draft(BaseModel):
        words: list[str]

    class Counting(BaseModel):
        name: str
        split: Draft
        text: str

    @app.job
    def splitter(row: dict) -> Draft:
        return Draft(words=[row["name"], "x"])

    @app.job
    def counter(row: Counting) -> str:
        return f"{row.name} {len(row.split.words)} {row.text}"

    pipe.harness.include(splitter, counter)
    pipe.text = '[stages.count]\njob = "counter"\ninput = { text = "{en}" }\n'
    pipe.text += '[stages.split]\njob = "splitter"\n[stages.en]\nprompt = "en {split.words[0]}"'
    assert pipe.run() == {"en": 4} and pipe.results[1].output["count"] == "thing1 2 EN(thing1)"
    pipe.change("split.words[0]", "split.word")
    with pytest.raises(InvalidInput, match=r"'en': .* field 'word' .* The fields are: words"):
        pipe.submit()


def test_one_input_can_go_through_a_pipeline(pipe):
    Path("pipe.toml").write_text(unguarded(CHAIN))
    input = {"name": "mug", "notes": "blue"}
    result = pipe.harness.run("pipe.toml", input, key="a")
    assert result.output["tag"] == "TAG(DE(EN(mug)) blue)"
    assert pipe.client.session_for("pipe.toml", "a").get() == result
    assert not pipe.client.submit("pipe.toml", input, key="a").created
    with pytest.raises(Conflict, match="another input"):
        pipe.client.submit("pipe.toml", input | {"notes": "red"}, key="a")
    assert pipe.harness.run(
        "pipe.toml", input | {"notes": "red"}, key="a", on_change="restart"
    ).passed
    assert len(pipe.harness.model.requests) == 5
    with pytest.raises(InvalidInput, match=r"'tag': {notes} names no stage and no column"):
        pipe.client.submit("pipe.toml", {"name": "mug"})


def test_a_schedule_runs_a_pipeline(pipe):
    pipe.submit(dry_run=True)
    fields = {"cron": "@daily", "job": "pipe.toml", "file": "in.jsonl", "out": "out.jsonl"}
    pipe.client.schedules.add(name="nightly", target=3, **fields)
    for _ in range(2):
        pipe.client.schedules.run("nightly")
        pipe.harness.drain()
    lines = [json.loads(line) for line in Path("out.jsonl").read_text().splitlines()]
    assert [each["status"] for each in lines] == ["passed"] * 3 + ["queued"]
    assert len(pipe.harness.model.requests) == 12


@pytest.mark.parametrize(
    ("text", "said"),
    [
        (CHAIN.replace("en {name}", "en {tag}"), "circle: '.*' needs '.*' needs '.*' needs"),
        ('[stages.name]\nprompt = "Improve {name}"', "'name' needs itself.*another name"),
        (CHAIN.replace("fr {en}", "fr {eng}"), "'fr': {eng} names no stage .* mean 'en'"),
        (CHAIN.replace("fr {en}", "fr {en.title}"), "'fr': {en.title} .* It has no fields"),
        (CHAIN.replace("fr {en}", "fr {{ en }}"), "'fr': .* would not be filled"),
        (CHAIN.replace("fr {en}", "fr {item}"), "'fr': It has {item}, so it needs a list"),
        (CHAIN.replace("stages.fr", "stages.ID"), "'ID' is named like the column 'id'"),
        (CHAIN.replace("stages.fr", "stages.item"), "'item': Its name is taken"),
        (CHAIN + 'each = "{en}"', "'tag': each needs a list, and {en} is none"),
        (CHAIN + 'each = "{name}"', "'tag': {name} is no list"),
        (CHAIN + 'each = "questions"', "'tag': each must be one placeholder"),
        (CHAIN + 'image = "{en}"', "'tag': An image must come from a column"),
        (CHAIN + "max_attempts = 2", r"'tag': .* belongs under \[stages.NAME.policy\]"),
        (CHAIN + 'language = "Klingonisch"', "'tag': A check is not valid"),
        (CHAIN + 'job = "missing.toml"', "'tag': .*missing.toml"),
        (CHAIN + 'job = "pipe.toml"', "'tag': pipe.toml is a pipeline itself"),
        ('prompt = "Hi"\n' + CHAIN, "Move '(prompt|guards)' into a stage"),
        ('[stages.en]\ncontains = ["a"]', "'en': It needs a prompt"),
        (QUESTIONS.replace("[2, 4]", "500"), "'answer': A row can have at most 200 items"),
        (QUESTIONS + '[stages.b]\neach = "{tags}"\nprompt = "{item}"', "'b': .* different lists"),
        ("".join(f'[stages.s{n}]\nprompt = "{{name}}"\n' for n in range(21)), "at most 20 stages"),
    ],
    ids=lambda each: each[-25:],
)
def test_a_mistake_is_refused_before_any_call_with_the_stages_name(pipe, text, said):
    pipe.text = text
    with pytest.raises(InvalidInput, match=said):
        pipe.submit()
    assert pipe.client.batches() == []


def test_a_row_that_a_later_stage_could_not_use_is_a_bad_row(pipe):
    del pipe.rows[1]["notes"]
    assert pipe.run() == dict.fromkeys(EVERY_STAGE, 3)
    assert "the stage 'tag': notes: the template needs" in pipe.results[1].error


def test_the_breaker_stops_a_pipeline_whose_last_stage_always_fails(forgiving):
    pipe = Pipe(forgiving, count=400)
    pipe.reply = lambda prompt: ValueError("No.") if prompt.startswith("tag") else reply_to(prompt)
    assert pipe.run(policy={"max_errors": 1}, first_wave=10)["en"] < 300
    assert pipe.status.reason == "breaker"


@pytest.mark.parametrize("script", ["add", "revise", "place"])
@pytest.mark.parametrize("after", [False, True])
def test_a_rows_run_that_dies_at_any_write_loses_no_stage_and_repeats_no_call(
    pipe, monkeypatch, script, after
):
    class Crash(BaseException):
        pass

    original, crashes = getattr(BatchStore, script), []

    async def crashing(store, submit, *arguments, **options):
        if submit.stage and len(crashes) < 2:
            crashes.append(script)
            if after:
                await original(store, submit, *arguments, **options)
            raise Crash
        return await original(store, submit, *arguments, **options)

    pipe.run()
    pipe.change("de {en}", "de anew {en}")
    pipe.text += '[stages.it]\nprompt = "it {de}"'
    pipe.submit()
    pipe.harness.model.requests.clear()
    monkeypatch.setattr(BatchStore, script, crashing)
    for _ in range(30):
        with suppress(Crash):
            pipe.harness.advance(1.9)
    assert (len(crashes), len(pipe.harness.model.requests), pipe.drain()) == (2, 12, {})
    assert [each.counts["passed"] for each in pipe.status.stages] == [4] * 5
