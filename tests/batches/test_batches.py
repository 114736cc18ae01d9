import asyncio
import csv
import json
import zipfile

import pytest
from python_calamine import CalamineWorkbook

from redraft import Conflict, Fail, InvalidInput, Job, NotFound, Policy, Unavailable, read_rows
from redraft.reports.page import report_page
from redraft.reports.report import parse_what_if
from tests.support.scripted import state
from tests.support.storage import kinds_of_keys, query


def by_script(version=1, **policy):
    """Each row lists its attempts' scores. `calls` has the (id, attempt) of every draft."""

    async def write(row, ctx):
        job.calls.append((row.get("id"), ctx.attempt))
        if row.get("fail"):
            raise Fail("This row fails.")
        return f"{row.get('text', 'draft')} {len(job.calls)}"

    async def grade(row, draft, ctx):
        return row.get("scores", [1])[
            min(len(ctx.result.attempts), len(row.get("scores", [1])) - 1)
        ]

    job = Job(write, name="scripted", version=version, policy=Policy(**policy))
    job.scorer(grade)
    job.calls = []
    return job


def run(harness, job, rows, **options):
    harness.include(job)
    batch = harness.client.submit_batch("scripted", rows, **{"name": "b"} | options)
    harness.drain()
    return batch


def counts(batch):
    return {status: rows for status, rows in batch.status().counts.items() if rows}


def test_results_come_in_input_order_and_the_status_counts_them(harness):
    batch = run(
        harness, by_script(), ({"id": n, "scores": [[1], [0, 1], [0]][n % 3]} for n in range(600))
    )
    assert [result.key for result in batch.results()] == [str(n) for n in range(600)]
    status = batch.wait(0)
    assert (status.state, status.passed_first, counts(batch)) == (
        "done",
        200,
        {"passed": 400, "exhausted": 200},
    )


def test_a_repeated_key_is_reported_and_rows_without_a_key_go_by_content(harness):
    job = by_script()
    batch = run(
        harness,
        job,
        [{"id": "a"}, {"ID": "a", "text": "other"}, {"text": "x"}, {"text": "x"}, {"id": [1]}],
    )
    assert batch.submitted.problems == [
        "row 2: the key 'a' was already used at row 1.",
        "row 5: id: a key must be text or a number.",
    ]
    assert [result.status for result in batch.results()] == [
        "passed",
        "failed",
        "passed",
        "passed",
        "failed",
    ]
    again = run(harness, job, [{"text": "x"}, {"text": "x"}, {"text": "x"}, {"id": "a"}])
    assert (again.submitted.started, again.submitted.kept, counts(again)) == (1, 3, {"passed": 4})


def test_rows_that_leave_the_input_leave_the_export_but_are_not_paid_for_again(harness):
    job, rows = by_script(), [{"id": n} for n in range(3)]
    run(harness, job, rows)
    assert [result.key for result in run(harness, job, rows[:0:-1]).results()] == ["2", "1"]
    assert (counts(run(harness, job, rows)), len(job.calls)) == ({"passed": 3}, 3)


def test_an_empty_column_a_typo_or_a_trimmed_file_costs_no_finished_work(harness, tmp_path):
    job = by_script(max_attempts=1, review_below=0.5)
    for text in (
        "id,text\n1,a\n",
        "id,text,notes\n1,a,\n",
        "id,text\n1,a,stray\n",
        "id,text\n1,a\n",
    ):
        (tmp_path / "in.csv").write_text(text)
        batch = run(harness, job, read_rows("in.csv"))
    assert (counts(batch), len(job.calls)) == ({"passed": 1}, 1)
    for rows in ([{"id": 2, "scores": [0]}], [], [{"id": 2, "scores": [0]}]):
        batch = run(harness, job, rows)
    assert (counts(batch), len(job.calls)) == ({"paused": 1}, 2)


def test_a_file_that_breaks_halfway_changes_nothing(harness, tmp_path):
    (tmp_path / "in.csv").write_text("text\n" + "a\n" * 600 + '"never closed\nb\n')
    with pytest.raises(InvalidInput, match="line 602"):
        run(harness, by_script(), read_rows("in.csv"))
    assert harness.client.batches() == query(harness.client, "SELECT * FROM staged_rows") == []


def test_a_submit_that_was_cut_off_can_be_run_again(harness):
    def rows(cut_at=None):
        for n in range(700):
            if n == cut_at:
                raise KeyboardInterrupt
            yield {"id": n}

    job = by_script()
    with pytest.raises(KeyboardInterrupt):
        run(harness, job, rows(cut_at=600))
    harness.advance(1)
    assert (harness.client.batches(), len(job.calls)) == ([], 0)
    batch = run(harness, job, rows())
    assert (counts(batch), len(job.calls)) == ({"passed": 700}, 700)


def test_a_single_session_overtakes_a_batch(harness):
    harness.include(job := by_script())
    harness.client.submit_batch("scripted", [{"id": n} for n in range(200)], breaker=False)
    harness.client.submit("scripted", {"id": "single"})
    harness.drain()
    assert job.calls[0] == ("single", 1)


def test_pause_holds_every_row_and_resume_goes_on(harness):
    harness.include(job := by_script())
    batch = harness.client.submit_batch("scripted", [{"id": n} for n in range(80)])
    assert batch.pause().state == "paused"
    harness.drain()
    assert (job.calls, batch.wait(0).active) == ([], 80)
    batch.resume()
    harness.drain()
    assert counts(batch) == {"passed": 80}


def test_cancel_ends_every_open_row_with_its_best_draft_and_purge_removes_all(harness):
    harness.include(by_script(backoff={"initial": 600}))
    batch = harness.client.submit_batch(
        "scripted", [{"id": n, "scores": [n % 2]} for n in range(1100)], breaker=False
    )
    for _ in range(4):
        harness.advance(1)
    with pytest.raises(Conflict, match="open rows"):
        batch.purge()
    assert (batch.cancel().state, counts(batch)) == ("done", {"passed": 550, "cancelled": 550})
    assert all(result.output for result in batch.results())
    batch.purge()
    assert kinds_of_keys(harness) <= {
        "stats",
        "recipes",
        "posts",
        "lanes",
        "database",
        "departures",
    }
    with pytest.raises(NotFound):
        batch.status()


def test_at_the_deadline_each_row_returns_its_best_draft(harness):
    batch = run(
        harness,
        by_script(backoff={"initial": 600}),
        [{"id": 1, "scores": [0.4]}, {"id": 2}],
        deadline=60,
    )
    assert [(*state(r), r.output) for r in batch.results()] == [
        ("exhausted", "deadline", "draft 1"),
        ("passed", "threshold", "draft 2"),
    ]
    late = run(harness, by_script(), [{"id": 1}], name="late", deadline=0)
    assert state(late.page()[0]) == ("expired", "deadline")


def test_the_breaker_pauses_a_batch_whose_early_rows_mostly_fail(harness):
    job = by_script()
    batch = run(harness, job, [{"id": n, "fail": n % 10} for n in range(2000)])
    status = batch.status()
    assert (status.state, status.reason) == ("paused", "breaker")
    assert "This row fails." in status.message
    assert len(job.calls) <= 100
    assert counts(
        run(harness, job, [{"id": n, "fail": n % 10 == 0} for n in range(300)], name="few")
    ) == {"passed": 270, "failed": 30}


def test_reprocess_picks_rows_and_never_loses_a_better_draft(harness):
    job = by_script(max_attempts=1)
    scores = {"better": [0.5, 0.9], "worse": [0.6, 0.1], "fine": [0.85, 1], "best": [1]}
    batch = run(
        harness, job, [{"id": id, "text": id, "scores": each} for id, each in scores.items()]
    )
    before = [result.output for result in batch.results()]
    assert batch.reprocess() == 2
    harness.drain()
    after = list(batch.results())
    assert [(r.status, r.score) for r in after] == [
        ("passed", 0.9),
        ("exhausted", 0.6),
        ("passed", 0.85),
        ("passed", 1),
    ]
    assert (after[1].output, len(after[1].attempts)) == (before[1], 2)
    assert batch.reprocess(status="passed", below=0.88, policy={"threshold": 0.95}) == 1
    harness.drain()
    assert (batch.page()[2].score, batch.page()[2].attempts[-1].threshold) == (1, 0.95)
    assert (
        run(
            harness, job, [{"id": id, "text": id, "scores": each} for id, each in scores.items()]
        ).submitted.kept
        == 4
    )


def test_the_report_adds_up_and_a_what_if_says_where_it_cannot_tell(harness):
    rows = [
        {"id": n, "scores": s}
        for n, s in enumerate([[0.9], [0.7, 0.85], [0.5, 0.5, 0.9], [0.1, 0.2, 0.3]])
    ]
    batch = run(harness, by_script(), [*rows, {"id": 0}], name="<b>")
    cases = [
        "threshold=0.7",
        "max_attempts=2",
        "threshold=0.88",
        "max_attempts=4",
        "plateau.patience=1",
    ]
    report = batch.report(what_if=cases)
    assert [(r.reached, r.passed, r.pass_rate) for r in report.by_attempt] == [
        (4, 1, 0.2),
        (3, 1, 0.4),
        (2, 1, 0.6),
    ]
    assert (report.scores, report.failed_checks) == ([0, 0, 0, 1, 0, 0, 0, 0, 1, 2], [("grade", 6)])
    assert [(w.passed, w.not_passed, w.unknown, w.attempts) for w in report.what_if] == [
        (3, 1, 0, 8),
        (2, 2, 0, 7),
        (2, 1, 1, 9),
        (3, 0, 1, 9),
        (2, 2, 0, 8),
    ]
    page = report_page(report)
    assert ("<b>" in page, "http" in page.replace("http-equiv", ""), page.count("<svg")) == (
        False,
        False,
        4,
    )
    with pytest.raises(InvalidInput, match="can change threshold"):
        parse_what_if("candidates=2")


RISKY = ["=1+1", "+SUM(A1)", "-2+3", "@cmd", " =x", "<r>a</r>"]


@pytest.fixture
def exported(harness, tmp_path):
    with (tmp_path / "in.csv").open("w", newline="") as file:
        csv.writer(file).writerows(
            [["ID", "Text", "Status"], *([f"00{n}", text, "-5"] for n, text in enumerate(RISKY))]
        )
    harness.include(Job(lambda row: row["text"], name="echo"))
    batch = harness.client.submit_batch("echo", read_rows("in.csv"))
    harness.drain()
    return batch


def test_a_csv_export_has_the_input_columns_and_no_live_formula(exported, tmp_path):
    assert exported.export("out.csv") == 6
    header, *rows = csv.reader((tmp_path / "out.csv").read_text("utf-8-sig").splitlines())
    assert header[:9] == [
        "ID",
        "Text",
        "Status",
        "output",
        "redraft_status",
        "reason",
        "score",
        "attempts",
        "cost",
    ]
    assert rows[0][:8] == ["000", "'=1+1", "-5", "'=1+1", "passed", "threshold", "1.0", "1"]
    assert [row[3] for row in rows] == [f"'{text}" for text in RISKY[:-1]] + RISKY[-1:]


def test_xlsx_and_jsonl_exports_hold_the_text_unchanged(exported, tmp_path):
    exported.export("out.xlsx")
    rows = CalamineWorkbook.from_path(tmp_path / "out.xlsx").get_sheet_by_index(0).to_python()[1:]
    assert [(row[0], row[3]) for row in rows] == [(f"00{n}", text) for n, text in enumerate(RISKY)]
    assert b"<f>" not in zipfile.ZipFile(tmp_path / "out.xlsx").read("xl/worksheets/sheet1.xml")
    exported.export("out.jsonl")
    assert [
        json.loads(line)["output"] for line in (tmp_path / "out.jsonl").read_text().splitlines()
    ] == RISKY


def test_an_export_never_replaces_the_input_and_is_whole_or_nothing(
    exported, tmp_path, monkeypatch
):
    (tmp_path / "link.csv").symlink_to("in.csv")
    for name in ("in.csv", "link.csv"):
        with pytest.raises(InvalidInput, match="the batch's input"):
            exported.export(name)

    async def cut_off(*args):
        await asyncio.sleep(0)
        raise Unavailable("Redis went away.")

    (tmp_path / "out.csv").write_text("yesterday's")
    monkeypatch.setattr("redraft.batches.store.BatchStore.rows", cut_off)
    with pytest.raises(Unavailable):
        exported.export("out.csv")
    assert (tmp_path / "out.csv").read_text() == "yesterday's"
    assert sorted(path.name for path in tmp_path.iterdir()) == ["in.csv", "link.csv", "out.csv"]


@pytest.mark.parametrize(
    "options", [{"budget_cost": ""}, {"budget_tokens": 0}, {"deadline": -5}, {"queue": "a b"}]
)
def test_a_bad_option_is_refused_before_any_row_is_stored(harness, options):
    with pytest.raises(InvalidInput, match=next(iter(options))):
        harness.client.submit_batch("generate", [{"prompt": "p"}], **options)
    assert harness.client.batches() == []
