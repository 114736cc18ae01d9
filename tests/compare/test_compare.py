import csv
import json
import re
from pathlib import Path
from unittest import mock

import pytest

from redraft import Conflict, Context, InvalidInput, Job
from redraft.core.interruptions import NamedFailure
from redraft.core.status import Reason
from redraft.llm.request import Reply

JOBS = ["a.toml", "b.toml"]


def reply_to(prompt, model="scripted"):
    """The terse prompt passes a third of the rows, and on the model y none does."""
    style, number = re.match(r"(\w+) thing(\d+)", prompt).groups()
    is_fine = model != "y" and (style == "Praise" or int(number) % 3 == 0)
    return f"A {'fine' if is_fine else 'poor'} item, says {model} in {len(style)} ways: {number}."


def write_jobs(folder=Path(), more=""):
    for name, verb in zip(JOBS, ("Name", "Praise"), strict=True):
        (folder / name).write_text(f'prompt = "{verb} {{name}}"\ncontains = ["fine"]\n{more}')


def write_rows(count, folder=Path(), keyed=True):
    lines = [f"{f'k{n},' * keyed}thing{n},secret{n}" for n in range(count)]
    (folder / "rows.csv").write_text("\n".join(["id," * keyed + "name,Right Answer", *lines]))


class Lab:
    def __init__(self, harness):
        self.harness, self.client, self.requests = harness, harness.client, harness.model.requests
        harness.model.default = lambda r: reply_to(r.messages[-1].content, r.model)
        write_jobs(more="[policy]\nmax_attempts = 1")
        write_rows(12)

    def compare(self, jobs=JOBS, rows="rows.csv", **options):
        self.requests.clear()
        with mock.patch.object(self.harness._connection, "before_a_wait", self._drain):
            return self.client.compare(jobs, rows, **options)

    async def _drain(self):
        await self.harness._drain(skip_waits=True)

    def run(self, job, file="rows.csv", **options):
        self.requests.clear()
        batch = self.client.submit_batch(job, file, **options)
        self.harness.drain()
        assert options.get("dry_run") or batch.status() == batch.recount()
        return batch


@pytest.fixture
def lab(harness):
    return Lab(harness)


def test_the_table_names_the_leader_and_says_whether_it_is_really_ahead(lab):
    comparison = lab.compare()
    best, other = comparison.candidates
    assert (best.label, best.passed, other.passed, len(lab.requests)) == ("b.toml", 12, 4, 24)
    assert other.pass_rate.low < 1 / 3 == other.first_attempt.estimate < other.pass_rate.high
    assert other.commonest_fault == "contains:fine (8)"
    (test,) = comparison.tests
    assert (test.wins, test.losses, test.p_value, test.is_ahead) == (8, 0, 2 / 256, True)
    assert "b.toml is ahead of a.toml" in str(comparison)
    assert "33% (13% to 61%)" in comparison._repr_html_()
    assert comparison.to_pandas().loc["a.toml", "passed"] == 4

    small = lab.compare(sample=4)
    assert (small.rows, lab.requests, small.tests[0].is_ahead) == (4, [], False)
    assert f"about {small.tests[0].more_rows} more rows" in str(small)


@pytest.mark.parametrize("keyed", [True, False])
def test_no_call_is_made_twice_from_a_sample_to_the_winners_run(lab, keyed):
    write_rows(12, keyed=keyed)
    with open("rows.csv", "a") as file:
        file.write("\n" + "twin," * keyed + "thing1,secret1")
    calls = []
    for sample in (5, 5, 8):
        leader = lab.compare(models=["x", "y"], sample=sample).leader
        calls.append(len(lab.requests))
    assert (calls, leader.label) == ([20, 0, 12], "b.toml with x")
    assert lab.run("b.toml", policy={"models": ["x"]}, dry_run=True).submitted.kept == 8
    batch = lab.run("b.toml", policy={"models": ["x"]})
    assert (len(lab.requests), batch.submitted.kept) == (5, 8)
    assert all(each.passed and "says x" in each.output for each in batch.results())
    lab.compare(models=["x", "y"])
    assert len(lab.requests) == 15
    assert not any(r.model == "x" and "Praise" in r.messages[-1].content for r in lab.requests)


def test_a_batch_that_is_there_is_left_alone_and_later_takes_the_winners_rows(lab):
    batch = lab.run("b.toml", policy={"models": ["y"]})
    before = [*batch.results()]
    lab.compare("b.toml", models=["x", "y"])
    assert {each.model for each in lab.requests} == {"x"}
    assert [*batch.results()] == before
    assert lab.run("b.toml", policy={"models": ["y"]}).submitted.kept == 12
    assert [*batch.results()] == before

    again = lab.run("b.toml", policy={"models": ["x"]})
    assert (again.id, lab.requests, again.status().counts["passed"]) == (batch.id, [], 12)
    lab.run("b.toml", policy={"models": ["y"]})
    assert (lab.requests, batch.status().counts["exhausted"]) == ([], 12)
    assert lab.client.history(before[0].session_id, kind="replaced").items


def test_another_comparison_uses_the_candidates_that_it_shares(lab):
    lab.compare(models=["x", "y"])
    comparison = lab.compare("b.toml", models=["y", "z", "x"])
    assert {each.model for each in lab.requests} == {"z"}
    assert {each.label: each.passed for each in comparison.candidates} == {"x": 12, "y": 0, "z": 12}
    lab.compare("a.toml", models=["x", "y"], tenant="other")
    assert len(lab.requests) == 24


def test_what_people_have_done_counts_for_no_candidate_and_nobody_is_asked(lab):
    write_jobs(more="[policy]\nmax_attempts = 1\nreview_below = 1")
    batch = lab.run("a.toml")
    waiting = [each for each in batch.results() if each.reason == "review"]
    lab.client.approve(waiting[0].session_id, edit="Fine, by a person.")
    lab.client.approve(waiting[1].session_id, overrule=True)
    comparison = lab.compare(models=["scripted", "y"])
    assert len(lab.requests) == 36
    assert {e.label: e.passed for e in comparison.candidates}["a.toml with scripted"] == 4
    rows = lab.client.batch(comparison.batch.id).comparison(drafts=12).drafts
    assert len(rows) == 12
    assert all(d.output.startswith("A ") for row in rows for d in row.drafts.values())
    assert len(lab.client.inbox().items) == len(waiting) - 2

    later = lab.run("b.toml", policy={"models": ["y"]})
    assert (lab.requests, later.status().counts["paused"]) == ([], 12)


def test_a_comparison_publishes_nothing_and_the_winners_run_publishes_each_row_once(lab):
    published, jobs = [], []
    for verb in ("Name", "Praise"):

        async def write(row: dict, ctx: Context, verb=verb) -> str:
            return await ctx.chat(f"{verb} {row['name']}")

        async def publish(row: dict, ctx: Context) -> None:
            published.append(ctx.result.key)

        jobs.append(Job(lambda_of(write), name=verb))
        jobs[-1].step(phase="post")(publish)
    lab.harness.include(*jobs)
    rows = [{"id": n, "name": f"thing{n}"} for n in range(5)]
    assert lab.compare(jobs, rows, sample=3).rows == 3
    assert published == []
    for calls in (2, 0):
        lab.run(jobs[1], rows, name="real")
        assert (len(lab.requests), sorted(published)) == (calls, [*"01234"])


def lambda_of(function):
    async def generate(row: dict, ctx: Context) -> str:
        return await function(row, ctx)

    return generate


def test_the_gold_reaches_no_model_causes_no_retry_and_ranks_the_candidates(lab):
    for name in JOBS:
        Path(name).write_text(f'prompt = "{name[0]} {{text}}"\nchoices = ["bug", "billing"]')
    golds = ["Bug", "bug.", "billing", "billing", "billing", "", "zebra"]
    rows = [{"text": f"t{n}", "contains": gold} for n, gold in enumerate(golds)]

    def label(request):
        style, number = re.match(r"(\w) t(\d)", request.messages[-1].content).groups()
        return "billing" if style == "a" and int(number) > 1 else "bug"

    lab.harness.model.default = label
    comparison = lab.compare(rows=rows, gold="Contains", policy={"examples": 2}, first_wave=1)
    assert len(lab.requests) == 14
    assert "zebra" not in str(lab.requests)
    best, other = comparison.candidates
    assert (best.label, best.accuracy.estimate, other.accuracy.estimate) == ("a.toml", 5 / 6, 2 / 6)
    assert (best.passed, other.passed, comparison.tests[0].measure) == (7, 7, "right")
    assert "b.toml most often gave bug for billing (3), bug for zebra (1)." in comparison.findings


def test_a_job_that_takes_the_whole_row_gets_it_without_the_gold(lab):
    async def echo(row: dict, ctx: Context) -> str:
        return await ctx.chat(f"Praise {row['name']} {row}")

    lab.harness.include(job := Job(echo))
    assert lab.compare(job, models=["x", "y"], gold="right answer").rows == 12
    assert "secret" not in str(lab.requests)


@pytest.mark.parametrize(
    ("more", "options", "message"),
    [
        ('system = "{right_answer}"', {"gold": "Right Answer"}, "a.toml uses the column"),
        ('excludes = ["{Right Answer}"]', {"gold": "right_answer"}, "a.toml uses the column"),
        ("", {"gold": "answer"}, "The columns are: id, name, Right Answer"),
        ("", {"jobs": "a.toml"}, "from 2 to 20 pairings"),
        ("", {"jobs": ["a.toml", "a.toml"]}, "given twice"),
        ("", {"target": 3}, "no target"),
        ('keeps = "{colour}"', {}, "colour"),
    ],
)
def test_a_mistake_is_named_before_any_call(lab, more, options, message):
    write_jobs(more=more)
    with pytest.raises(InvalidInput, match=message):
        lab.compare(**options)
    assert lab.requests == []


def test_models_do_not_judge_their_own_drafts(new_harness):
    lab = Lab(new_harness(model=None))
    write_jobs(more='rubric = "It is kind."')
    with pytest.raises(InvalidInput, match="Name one judge"):
        lab.compare(models=["x", "y"])


def test_one_budget_leaves_whole_rows_and_raising_it_goes_on(new_harness):
    lab = Lab(new_harness(max_output_tokens=20))
    lab.harness.model.default = lambda r: Reply(reply_to(r.messages[-1].content), 90, 10)
    comparison = lab.compare(budget_tokens=1500)
    assert comparison.batch.reason == "budget"
    assert 2 < comparison.rows < 8
    assert "Left out" in str(comparison)
    paid = len(lab.requests)
    assert lab.compare(budget_tokens=100_000).rows == 12
    assert paid + len(lab.requests) == 24


def test_rows_that_an_error_stopped_are_named_and_tried_again(lab):
    usual = lab.harness.model.default

    def rejecting(request):
        if "Praise thing1\n" in request.messages[-1].content:
            raise NamedFailure(Reason.BAD_REQUEST, "Too long.")
        return usual(request)

    lab.harness.model.default = rejecting
    assert "An error stopped 1 row of b.toml" in str(lab.compare())
    lab.harness.model.default = usual
    assert (lab.compare().leader.passed, len(lab.requests)) == (12, 1)


def test_an_export_has_the_drafts_side_by_side_with_those_that_differ_first(lab):
    lab.harness.model.default = lambda r: "=" + reply_to(r.messages[-1].content)
    batch = lab.client.batch(lab.compare().batch.id)
    assert batch.export("out.csv") == batch.export("out.jsonl") == batch.export("out.xlsx") == 12
    with open("out.csv", encoding="utf-8-sig") as file:
        lines = [*csv.DictReader(file)]
    assert [each["id"] for each in lines] == [
        f"k{n}" for n in (1, 2, 4, 5, 7, 8, 10, 11, 0, 3, 6, 9)
    ]
    assert lines[0]["a.toml"].startswith("'=A poor")
    assert (lines[0]["b.toml: passed"], lines[0]["a.toml: why"]) == ("true", 'Use the word "fine".')
    first = json.loads(Path("out.jsonl").read_text().splitlines()[0])
    assert first["drafts"]["b.toml"]["passed"]
    with pytest.raises(Conflict, match="no comparison"):
        lab.run("a.toml").comparison()
    with pytest.raises(Conflict, match="is a comparison"):
        lab.run("a.toml", name=batch.status().name)
