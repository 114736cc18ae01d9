"""An audit measures what people make of a random sample, and of nothing else."""

import math
import random
from pathlib import Path

import pytest

from redraft import Conflict, Job, Policy
from redraft.batches.sample import exact_share
from redraft.review.audit import Judged, measure

ROWS = [{"id": n, "score": (0.2, 0.6, 0.9)[n % 3]} for n in range(90)]


@pytest.fixture
def batch(shop, run):
    job = Job(
        lambda input: f"story {input['id']}",
        name="story",
        policy=Policy(max_attempts=1, threshold=0.5),
    )
    job.scorer(lambda input: input["score"], name="judge")
    shop.include(job)
    shop.job = job
    run("story", ROWS, policy={"review_below": 0.3})
    return shop.client.batch("b")


def judge(client):
    """People accept what scored 0.9, and nothing else."""
    for each in [each for each in client.inbox(limit=200) if each.audit]:
        (client.approve if each.input["score"] > 0.8 else client.reject)(each.session_id)


def test_the_sample_is_blind_comes_first_and_changes_no_row_until_it_is_judged(shop, batch):
    before = batch.status().counts
    assert batch.audit(20) == 20
    first = shop.client.inbox(limit=20)
    assert {(r.audit, r.status, r.score, len(r.attempts), r.feedback) for r in first} == {
        (True, "paused", None, 0, None)
    }
    assert [int(r.key) for r in first] != sorted(int(r.key) for r in first)
    shop.client.export_inbox("review.csv")
    assert not any(
        "judge" in line or "under" in line
        for line in Path("review.csv").read_text().splitlines()[:21]
    )
    assert (batch.status().counts, batch.report().audit.waiting) == (before, 20)
    assert (batch.audit(100), batch.audit(1)) == (70, 0)


def test_the_report_gives_the_accepted_share_and_the_lowest_threshold_that_reaches_a_wanted_one(
    shop, batch
):
    batch.audit(90)
    judge(shop.client)
    audit = batch.report(wanted=0.8).audit
    assert (audit.passed.accepted, audit.passed.judged, audit.threshold) == (30, 60, 0.9)
    assert audit.passed.share.low < 0.5 < audit.passed.share.high
    wanting_more = batch.report(wanted=0.95).audit
    assert (wanting_more.threshold, wanting_more.too_small) == (None, True)
    assert (
        120 < wanting_more.more_rows < 200
    )  # 72 of 72 show 95%, and a third of the rows score 0.9
    status = batch.status()
    assert (status.counts["passed"], status.passed_first, status.counts["rejected"]) == (30, 30, 60)


def test_the_worst_first_inbox_and_corrections_count_for_nothing(shop, batch):
    for each in shop.client.inbox(limit=10):
        shop.client.approve(each.session_id)
    passed = batch.page(status="passed", below=0.7)[-1]
    shop.client.reject(passed.session_id, seen=passed.revision)
    assert batch.report().audit is None


def test_an_edit_counts_against_and_an_undo_puts_the_row_back_into_the_sample(shop, batch):
    batch.audit(90)
    id = next(r.session_id for r in shop.client.inbox(limit=90) if r.input["score"] > 0.8)
    shop.client.approve(id, edit="Better.")
    assert (batch.report().audit.passed.judged, batch.report().audit.passed.accepted) == (1, 0)
    assert shop.client.undo(id).audit
    assert (batch.report().audit.judged, batch.report().audit.waiting) == (0, 90)


def test_verdicts_outlast_a_new_threshold_but_not_a_new_scorer_or_version(shop, batch, run):
    batch.audit(45)
    judge(shop.client)
    run("story", ROWS, policy={"threshold": 0.9})
    audit = batch.report().audit
    assert (audit.judged, audit.passed.share.estimate) == (45, 1)
    shop.job.version = "2"
    shop.include(shop.job)
    run("story", ROWS)
    assert (batch.report().audit.judged, batch.report().audit.outdated) == (0, 45)
    shop.job.version = "1"
    shop.job.scorer(lambda: 1, name="another")
    shop.include(shop.job)
    run("story", ROWS)
    assert batch.report().audit.judged == 0


@pytest.mark.parametrize("has_post_steps", [False, True])
def test_rows_whose_verdict_a_rerun_changes_stay_in_the_sample_and_removed_ones_leave(
    shop, batch, run, has_post_steps
):
    if has_post_steps:
        shop.job.step(lambda: None, phase="post", name="publish")
        shop.include(shop.job)
    batch.audit(90)
    run("story", ROWS[:60], policy={"threshold": 0.1})
    assert batch.report().audit.waiting == 60
    assert shop.client.inbox_counts().total == 70  # a removed row still waits for its review
    judge(shop.client)
    assert batch.report().audit.passed.share.estimate == pytest.approx(1 / 3)


def test_rows_that_get_new_drafts_after_the_draw_are_not_spoken_for(shop, batch):
    batch.audit(90)
    shop._clock.offset += 1
    batch.reprocess(status="passed", below=0.7)
    shop.drain()
    judge(shop.client)
    audit = batch.report().audit
    assert (audit.newer_rows, audit.passed.rows, audit.passed.judged) == (30, 30, 30)


def test_a_batch_that_is_still_running_is_no_population(shop, batch):
    batch.reprocess(status="passed")
    with pytest.raises(Conflict, match="still running"):
        batch.audit()


@pytest.mark.parametrize("count", [1, 7, 20, 50])
def test_the_interval_covers_every_true_share_at_least_95_times_in_100(count):
    found = [exact_share(hits, count) for hits in range(count + 1)]
    for truth in (n / 200 for n in range(1, 200)):
        assert (
            sum(
                math.comb(count, hits) * truth**hits * (1 - truth) ** (count - hits)
                for hits, each in enumerate(found)
                if each.low <= truth <= each.high
            )
            >= 0.95
        )


def test_a_judge_whose_scores_mean_nothing_is_seldom_given_a_threshold():
    draw = random.Random(1).random
    samples = ([Judged(draw(), True, draw() < 0.69) for _ in range(50)] for _ in range(300))
    assert sum(measure(each, {}, 0.7).threshold is not None for each in samples) <= 15
