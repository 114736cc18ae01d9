import json
import random
import re
from contextlib import suppress

import pytest

from redraft import Conflict
from tests.support.marks import long
from tests.support.pipelines import CHAIN, QUESTIONS, Pipe, reply_to


@pytest.fixture
def pipe(harness):
    return Pipe(harness, QUESTIONS + "[policy]\nmax_attempts = 1\n", count=3)


def test_an_export_has_a_line_for_each_item(pipe):
    pipe.rows[1]["name"] = "hard"
    assert pipe.run() == {"ask": 3, "answer": 9}
    assert pipe.statuses == ["passed"] * 4 + ["exhausted"] + ["passed"] * 4
    line = pipe.results[4]
    assert (line.input["item"], line.stage, line.key[:2]) == ("Q2 of hard?", "answer", "1/")
    assert pipe.results[0].output["answer"] == "ANSWER(Q1 of thing0?)"
    assert pipe.client.get(line.session_id).output == "Das ist schlecht."
    assert sum(each.usage.tokens for each in pipe.results) == pipe.status.usage.tokens
    assert [each.key for each in pipe.batch.page(status="exhausted")] == [line.key]
    assert pipe.batch.to_pandas()["item"][8] == "Q3 of thing2?"
    assert pipe.batch.export("out.csv", status="passed") == 8
    assert pipe.run() == {}


def test_reordering_a_list_is_free_and_only_a_new_item_is_paid_for(pipe):
    pipe.run()
    keys = [each.key for each in pipe.results[:3]]
    pipe.edit(0, "questions", "- Q3 of thing0?\n- Q1 of thing0?\n- Q2 of thing0?")
    assert pipe.drain() == {} and [e.key for e in pipe.results[:3]] == [keys[2], *keys[:2]]
    pipe.edit(0, "questions", "- New?\n- Q1 of thing0?\n- New?")
    assert pipe.drain() == {"answer": 1}
    assert (pipe.status.rows, pipe.status.stages[1].counts["passed"]) == (8, 8)


def test_each_goes_over_a_column_and_over_a_list_within_a_list(pipe):
    pipe.text = pipe.text.replace(
        'prompt = "ask {name}"', 'each = "{parts}"\nprompt = "ask {item.n}"'
    )
    for row, parts in zip(
        pipe.rows, [[{"n": "a"}, {"n": "b"}], "a, b", '[{"n": "c"}]'], strict=True
    ):
        row["parts"] = parts
    assert pipe.run() == {"ask": 3, "answer": 9}
    assert pipe.statuses == ["passed"] * 6 + ["failed"] + ["passed"] * 3
    assert pipe.results[5].output["answer"] == "ANSWER(Q3 of b?)"
    assert "{parts} is no list" in pipe.results[6].error


def test_a_line_passes_only_if_the_stages_beside_it_do(pipe):
    pipe.text += '[stages.de]\nprompt = "de {name}"\nexcludes = ["schlecht"]'
    pipe.rows = [{"name": "hard"}]
    pipe.run()
    assert [(each.status, each.stage) for each in pipe.results] == [
        ("exhausted", "de"),
        ("exhausted", "de"),
        ("exhausted", "de"),
    ]


@pytest.mark.parametrize(("count", "said"), [(0, "has no items"), (201, "It has 201 items")])
def test_a_list_that_is_empty_or_too_long_stops_its_row(pipe, count, said):
    pipe.change("items = [2, 4]", 'json_schema = { type = "array" }')
    pipe.reply = lambda prompt: json.dumps([*range(count)])
    assert pipe.run() == {"ask": 3}
    assert all(each.status == "failed" and said in each.error for each in pipe.results)


def test_a_target_counts_lines_exactly_and_can_be_raised(harness):
    pipe = Pipe(harness, QUESTIONS + "[policy]\nmax_attempts = 1\n", count=40)
    for row in pipe.rows[::3]:
        row["name"] += "hard"
    paid = {"ask": 0, "answer": 0}
    for target in (1, 10, 10, 11, 50):
        for stage, calls in pipe.run(target=target).items():
            paid[stage] += calls
        assert (pipe.statuses.count("passed"), pipe.status.standing) == (target, "done")
        assert paid["answer"] == target + pipe.statuses.count("exhausted")
        assert paid["ask"] <= paid["answer"] / 3 + 2
    pipe.change("answer {item}", "answer anew {item}")
    assert pipe.run(target=7) == {"answer": 8} and pipe.statuses.count("passed") == 7
    pipe.run(target=500)
    assert "ran out with 106 of the 500" in pipe.status.message


def test_unique_holds_across_the_items_of_all_rows(pipe):
    def reply(prompt):
        number = re.search(r"answer Q(\d)", prompt)
        return f"Answer number {number[1]}." if number else reply_to(prompt)

    pipe.change('excludes = ["schlecht"]', "unique = 0.8")
    pipe.reply = reply
    pipe.run()
    assert sorted(each.output["answer"] for each in pipe.results if each.passed) == [
        f"Answer number {n}." for n in (1, 2, 3)
    ]


def test_until_a_worker_comes_an_edit_takes_only_its_own_line_out_of_an_export(pipe):
    pipe.run()
    pipe.edit(1, "answer", "By hand.")
    assert [each.passed for each in pipe.batch.results()] == [True, False, *[True] * 7]
    assert pipe.batch.status().counts["passed"] == 8


def test_a_lowered_target_ends_a_run_that_was_cut_off(pipe):
    pipe.change("max_attempts = 1", "max_attempts = 2")
    pipe.reply = lambda prompt: "schlecht" if prompt.startswith("answer") else reply_to(prompt)
    pipe.submit(target=8)
    pipe.harness.advance(0)
    pipe.reply = reply_to
    assert (pipe.run(target=2), pipe.statuses.count("passed")) == ({"answer": 2}, 2)


@pytest.mark.parametrize("seed", [0, 1, *long(*range(2, 30))])
def test_the_counts_the_lines_and_the_target_agree_after_any_series_of_steps(harness, seed):
    """`drain` compares the counts with the lines, and fails if the batch has not settled."""
    chance = random.Random(seed)
    text = QUESTIONS + '[stages.fr]\nprompt = "fr {answer}"\n' if seed % 3 else CHAIN
    pipe = Pipe(harness, text + "[policy]\nmax_attempts = 2\nreview_below = 0.8\n", count=6)
    pipe.rows[0]["name"] = pipe.rows[3]["name"] = "hard"
    pipe.run(target=3)

    def decide():
        stages = [stage for line in pipe.batch.results() for stage in line.stages.values()]
        seen = pipe.client.get(chance.choice(stages).session_id) if stages else None
        with suppress(Conflict):
            action = chance.choice(["approve", "reject", "retry", "undo"])
            if seen:
                getattr(pipe.client, action)(seen.session_id, seen=seen.revision)

    for turn in range(12):
        for _ in range(chance.randrange(3)):
            chance.choice([decide, decide, pipe.batch.reprocess, lambda: harness.advance(0)])()
        if chance.random() < 0.3:
            pipe.text = re.sub(r'"(fr|ask|de)( v\d+)? ', rf'"\1 v{turn % 3} ', pipe.text, count=1)
        if chance.random() < 0.2:
            pipe.batch.cancel()
        target = chance.randrange(1, 12)
        pipe.submit(target=target)
        if chance.random() < 0.7:
            pipe.drain()
            may_pass = pipe.statuses.count("passed") + pipe.statuses.count("paused")
            assert may_pass >= target or "queued" not in pipe.statuses
            assert not {"running", "waiting"} & {*pipe.statuses}
            for line in pipe.results:
                for name, stage in line.stages.items() if line.passed else ():
                    now = pipe.client.get(stage.session_id)
                    assert (now.status, now.output) == ("passed", line.output[name])
