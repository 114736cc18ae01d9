"""A resubmit is right without being told, and takes effect whole or not at all."""

import csv
import importlib
import json
import signal
import sys
import time
from pathlib import Path

import pytest

from redraft import Conflict
from redraft.batches.store import BatchStore
from tests.batches.test_batches import by_script, counts, run
from tests.support.basics import until
from tests.support.shop import Shop, product
from tests.support.storage import empty_redis


class Killed(BaseException):
    pass


@pytest.mark.parametrize("then", ["resume", "export", "worker", "submit", "cancel"])
@pytest.mark.parametrize(
    ("step", "times"), [("accept", 1), ("revise", 1), ("revise", 9), ("add", 2), ("seal", 1)]
)
def test_a_resubmit_that_is_killed_takes_effect_whole_or_not_at_all(
    harness, monkeypatch, step, times, then
):
    monkeypatch.setattr("redraft.batches.queries._STAGED_AT_ONCE", 6)
    shop = Shop(harness, at_hand=True)
    shop.run()
    before, original, calls = shop.shown, getattr(BatchStore, step), []
    shop.rows, shop.checks = [*shop.rows[1:], product(20)], {"excludes": ["shiny"]}

    async def dying(*arguments, **options):
        calls.append(step)
        if len(calls) >= times:
            raise Killed
        return await original(*arguments, **options)

    with monkeypatch.context() as patch, pytest.raises(Killed):
        patch.setattr(BatchStore, step, dying)
        shop.submit()
    assert shop.batch.status().state == ("done" if step == "accept" else "loading")
    harness._clock.offset += 4
    {
        "resume": shop.batch.resume,
        "export": lambda: shop.batch.export("out.csv"),
        "worker": harness.drain,
        "submit": shop.submit,
        "cancel": shop.batch.cancel,
    }[then]()
    assert shop.batch.status().state != "loading"
    harness.drain()
    if step == "accept" and then != "submit":
        assert shop.shown == before
        return
    assert [each.key for each in shop.results] == [str(n) for n in range(1, 21)]
    assert not any(each.passed and "shiny" in each.output for each in shop.results)
    assert then == "cancel" or counts(shop.batch) == {"passed": 20}
    assert (shop.batch.status().retired, shop.batch.status().state) == (1, "done")


@pytest.mark.long
@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGINT])
def test_workers_finish_a_resubmit_whose_process_is_gone(
    fleet_with_model, model, shared_redis, number
):
    fleet = fleet_with_model
    model.reply = lambda body: "Fine work." if "shoddy" in str(body) else "Shoddy work."
    (fleet.folder / "in.csv").write_text(
        "id,prompt\n" + "".join(f"{n},Row {n}.\n" for n in range(1100))
    )
    fleet.worker()
    fleet.command("batch", "submit", "in.csv", "--name", "b")
    batch = fleet.client.batch("b")
    batch.wait(120)
    submit = fleet.start(
        "redraft", "batch", "submit", "in.csv", "--name", "b", "--excludes", "shoddy"
    )
    until(lambda: batch.status().counts["passed"] < 1100)
    submit.send_signal(number)
    submit.wait()
    assert batch.wait(120).counts["passed"] == 1100
    assert {each.output for each in batch.results()} == {"Fine work."}


@pytest.mark.parametrize("chunk", [1, 2, 4])
@pytest.mark.parametrize("saved", ["nothing", "the batch", "the rows"])
def test_a_submit_is_applied_whole_though_redis_is_emptied_in_the_middle(
    harness, monkeypatch, chunk, saved
):
    monkeypatch.setattr("redraft.batches.queries._STAGED_AT_ONCE", 5)
    add, calls, unsaved = BatchStore.add, [], f"{harness.prefix}unsaved"

    async def adding(store, submit, *arguments):
        await store._sql.hand_over()
        await add(store, submit, *arguments)
        calls.append(submit)
        if len(calls) == chunk:
            left_out = {"nothing": "", "the batch": "session:", "the rows": "batch:"}[saved]
            for name in harness.db.zrange(unsaved, 0, -1):
                if name.startswith(left_out):
                    harness.db.zrem(unsaved, name)
            await store._sql.hand_over()
            empty_redis(harness)
            harness._clock.offset += 4

    monkeypatch.setattr(BatchStore, "add", adding)
    harness.model.default = "A draft."
    batch = harness.client.submit_batch("generate", [{"prompt": f"Row {n}."} for n in range(20)])
    harness.drain()
    assert (counts(batch), len(harness.model.requests)) == ({"passed": 20}, 20)
    assert [each.input["prompt"] for each in batch.results()] == [f"Row {n}." for n in range(20)]


@pytest.mark.parametrize("option", [{"append": True}, {"sample": 1}])
def test_a_purged_row_that_is_added_again_is_listed_once(harness, option):
    harness.model.default = "A draft."
    rows = [{"id": n, "prompt": f"Row {n}."} for n in range(3)]
    batch = harness.client.submit_batch("generate", rows, name="b")
    harness.drain()
    harness.client.purge(batch.page()[1].session_id)
    harness.client.submit_batch("generate", rows, name="b", **option)
    assert [each.key for each in batch.results()] == ["0", "2", "1"]


def test_a_cancel_brings_rows_to_their_post_steps_a_window_at_a_time(harness, monkeypatch):
    monkeypatch.setattr("redraft.batches.store._MOST_DELIVERING", 5)
    monkeypatch.setattr("redraft.storage.sessions._AT_ONCE", 6)
    job, told = by_script(), []

    @job.step(phase="post")
    async def tell(input, ctx):
        told.append(input["id"])

    harness.include(job)
    batch = harness.client.submit_batch(job, [{"id": n} for n in range(40)])
    batch.cancel()
    assert harness.client.overview().wrapping == 12
    harness.drain()
    assert (counts(batch), sorted(told)) == ({"cancelled": 40}, [*range(40)])


def test_a_file_that_has_lost_most_of_its_rows_changes_nothing_until_that_is_allowed(harness):
    job, rows = by_script(), [{"id": n} for n in range(20)]
    batch = run(harness, job, rows)
    with pytest.raises(Conflict, match=r"has 2 rows, and the batch has 20.*--allow-shrink"):
        run(harness, job, rows[:2])
    assert "has 2 rows" in run(harness, job, rows[:2], dry_run=True).submitted.notes[0]
    assert (counts(batch), batch.status().state) == ({"passed": 20}, "done")
    assert run(harness, job, rows[:10]).submitted.retired == 10
    assert run(harness, job, rows[:2], allow_shrink=True).status().rows == 2


@pytest.mark.long
def test_a_run_or_a_schedule_on_such_a_file_fails_and_replaces_no_export(fleet_with_model):
    fleet, lines = fleet_with_model, ["id,prompt\n", *(f"{n},Row {n}.\n" for n in range(20))]
    (fleet.folder / "in.csv").write_text("".join(lines))
    fleet.cli("run", "in.csv", "--out", "out.csv")
    export = (fleet.folder / "out.csv").read_bytes()
    (fleet.folder / "in.csv").write_text("".join(lines[:3]))
    assert "--allow-shrink" in fleet.cli("run", "in.csv", "--out", "out.csv", code=1).stderr
    fleet.worker()
    fleet.client.schedules.add("nightly", "0 2 * * *", file="in.csv", out="out.csv")
    tick = fleet.client.wait(fleet.client.schedules.run("nightly"), 60)
    assert (tick.status, "has 2 rows" in tick.error) == ("failed", True)
    assert (fleet.folder / "out.csv").read_bytes() == export


@pytest.mark.long
def test_a_run_that_was_interrupted_does_not_block_the_next_scheduled_one(fleet_with_model, model):
    fleet = fleet_with_model
    (fleet.folder / "in.csv").write_text("prompt\n" + "".join(f"Row {n}.\n" for n in range(40)))
    model.reply = lambda body: time.sleep(0.3) or "OK"
    manual = fleet.start("redraft", "run", "in.csv", "--concurrency", "1")
    until(lambda: model.requests)
    manual.send_signal(signal.SIGINT)
    assert manual.wait() == 130
    (status,) = fleet.client.batches()
    assert (status.state, status.paused_by_operator) == ("paused", False)
    fleet.worker()
    fleet.client.schedules.add("nightly", "0 2 * * *", file="in.csv")
    assert fleet.client.wait(fleet.client.schedules.run("nightly"), 60).output["rows"] == {
        "passed": 40
    }


@pytest.mark.parametrize("key", ["id", None])
def test_append_adds_rows_at_the_end_and_retires_none(harness, key):
    job = by_script()
    run(harness, job, [{"id": n} for n in range(20)], key=key)
    for _ in range(2):
        batch = run(harness, job, [{"id": 21}, {"id": 3}, {"id": 20}], key=key, append=True)
        assert [each.input["id"] for each in batch.results()] == [*range(20), 21, 20]
    assert (counts(batch), batch.status().retired, len(job.calls)) == ({"passed": 22}, 0, 22)


def test_after_a_sample_the_export_tells_the_two_prompts_rows_apart(shop):
    def exported():
        shop.batch.export("out.csv")
        return [*csv.DictReader(Path("out.csv").read_text("utf-8-sig").splitlines())]

    shop.run()
    shop.prompt = "Write a poem on {name}."
    shop.run(sample=4)
    kinds = {("poem" in row["output"], row["sampled"], row["made_with"]) for row in exported()}
    assert sorted(each[:2] for each in kinds) == [(False, ""), (True, "true")]
    assert len({each[2] for each in kinds}) == 2
    shop.batch.export("out.jsonl")
    lines = [*map(json.loads, Path("out.jsonl").read_text().splitlines())]
    assert {each["made_with"] for each in lines} == {each[2] for each in kinds}
    shop.run()
    assert "made_with" not in exported()[0]


MODULE = '''
from redraft import App, Policy
import rules_{n}
from rules_{n} import PATTERN, WORDS as MORE

app = App()
BANNED = ["cheap"]
seen = []

def is_clean(draft):
    is_banned = any(word in draft for word in [*BANNED, *MORE]) or PATTERN.search(draft)
    return not is_banned and rules_{n}.fits(draft)

@app.job(policy=Policy(backoff={{"initial": 0}}))
async def describe(row, ctx):
    return await ctx.chat(f"Describe {{row['id']}}.")

@describe.scorer(gate=True)
def clean(row, draft):
    """No banned word."""
    seen.append(draft)
    return is_clean(draft)

@describe.scorer
async def judged(row, draft, ctx):
    return await ctx.chat("Score it.", output=float)
'''
RULES = """
import re

PATTERN = re.compile("tacky")
WORDS = {"poor"}
WORDS.add("bad")

def fits(draft):
    return True
"""


class Code:
    """A job in a module that is edited and imported again, as by a new process."""

    def __init__(self, harness, monkeypatch):
        self.harness, self.n = harness, harness.settings.namespace
        self.files = {
            "jobs": MODULE.format(n=self.n),
            "rules": RULES,
        }
        monkeypatch.syspath_prepend(Path.cwd())
        monkeypatch.setattr(sys, "dont_write_bytecode", True)
        drafts = iter(["A shoddy mug.", "A mug.", "A new mug."])
        harness.model.default = lambda r: 1.0 if r.schema else next(drafts)

    def run(self, old="", new=""):
        """Gives the number of calls, and how many drafts the free scorer saw."""
        assert any(old in text for text in self.files.values())
        for name, text in self.files.items():
            self.files[name] = text.replace(old, new)
            Path(f"{name}_{self.n}.py").write_text(self.files[name])
            sys.modules.pop(f"{name}_{self.n}", None)
        importlib.invalidate_caches()
        module = importlib.import_module(f"jobs_{self.n}")
        self.harness.model.requests.clear()
        self.harness.include(module.describe)
        self.batch = self.harness.client.submit_batch("describe", [{"id": 1}, {"id": 2}], name="b")
        self.harness.drain()
        return len(self.harness.model.requests), len(module.seen)


@pytest.fixture
def code(harness, monkeypatch):
    code = Code(harness, monkeypatch)
    assert code.run() == (4, 2)
    return code


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("return is_clean(draft)", "return is_clean(draft) and 'shoddy' not in draft"),
        ('["cheap"]', '["cheap", "shoddy"]'),
        ("return True", "return 'shoddy' not in draft"),
        ("tacky", "tacky|shoddy"),
        ("poor", "shoddy"),
        ('add("bad")', 'add("shoddy")'),
    ],
)
def test_a_scorer_that_is_edited_scores_the_stored_drafts_again_and_no_other_does(code, old, new):
    assert code.run(old, new) == (2, 3)
    assert sorted(each.output for each in code.batch.results()) == ["A mug.", "A new mug."]
    assert (code.batch.submitted.to_check, code.batch.submitted.notes) == (2, [])
    assert code.run() == (0, 0)


def test_a_comment_a_docstring_or_a_move_is_no_edit(code):
    assert code.run('"""No banned word."""', '"""Another word."""  # and a comment') == (0, 0)
    assert code.run("app = App()", "\n\nunrelated = 1\napp = App()") == (0, 0)
    assert code.batch.submitted.notes == []


def test_a_generator_that_is_edited_is_reported_until_its_version_is_raised(code):
    for edit in (("Describe {", "Praise {"), ()):
        assert code.run(*edit) == (0, 0)
        [note] = code.batch.submitted.notes
        assert "code has changed since 2 of the rows" in note and "version" in note
    code.harness.model.default = lambda request: 1.0 if request.schema else "A praised mug."
    assert code.run("@app.job(", "@app.job(version=2, ") == (4, 2)
    assert code.batch.submitted.notes == []
