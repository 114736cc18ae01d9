"""A submit, a dry run and a sample say what a run will do before it is paid for."""

import pytest

from redraft import Conflict, read_rows
from tests.support.shop import Shop, product


def test_the_submit_says_what_it_will_do_and_a_dry_run_does_none_of_it(new_harness):
    shop = Shop(new_harness(prices={"scripted": {"input": 100, "output": 100}}), at_hand=True)
    first = shop.submit(dry_run=True)
    assert (first.started, shop.client.batches()) == (20, [])
    assert first.cost > 0
    shop.edit("Mine.")
    shop.rows[1]["name"], shop.checks["excludes"] = "other1", ["cheap"]
    shop.rows += [product(21), product(21)]
    before, spent = shop.shown, shop.batch.status().usage.cost
    said = shop.submit(dry_run=True)
    assert (said.started, said.changed, said.kept, said.edits, said.bad) == (4, 3, 17, 1, 1)
    assert shop.shown == before
    assert shop.submit() == said
    shop.harness.drain()
    assert said.cost == pytest.approx(shop.batch.status().usage.cost - spent, rel=0.2)


def test_a_sample_runs_only_its_rows_and_they_count_towards_the_full_run(new_harness):
    shop = Shop(
        new_harness(prices={"scripted": {"input": 100, "output": 100}}), at_hand=True, count=200
    )
    shop.checks, shop.policy = {"excludes": ["shiny"]}, {"max_attempts": 1}
    shop.submit()
    shop.batch.pause()  # as after Ctrl-C: the other rows are open, and must wait
    with pytest.raises(Conflict, match="no sample"):
        shop.batch.projection()
    assert shop.run(sample=50) == (50, 0)
    projection = shop.batch.projection()
    assert (len(projection.results), projection.to_run, shop.batch.wait(0).rows) == (50, 200, 200)
    assert [each.key for each in projection.results] != [str(n) for n in range(50)]
    assert shop.run() == (150, 0)
    rate, cost = projection.pass_rate, projection.cost
    assert (
        rate.low < rate.estimate == sum(each.passed for each in projection.results) / 50 < rate.high
    )
    assert cost.low < shop.batch.status().usage.cost < cost.high
    before, shop.prompt = shop.shown, "Write a poem on {name}."
    assert shop.run(sample=5) == (5, 0)
    assert sum(old != new for old, new in zip(before, shop.shown, strict=True)) == 5
    assert (shop.batch.status().state, shop.batch.status().message[:13]) == (
        "paused",
        "Only a sample",
    )


def test_a_batch_remembers_its_key_and_a_likely_one_is_pointed_out(harness, tmp_path):
    harness.model.default, file = "A thing.", tmp_path / "rows.csv"
    file.write_text("SKU,prompt\nA-1,A mug?\nA-2,A pan?\n")
    (note,) = harness.client.submit_batch("generate", read_rows(file), dry_run=True).submitted.notes
    assert "--key sku" in note
    harness.client.submit_batch("generate", read_rows(file), key="SKU")
    said = harness.client.submit_batch("generate", read_rows(file)).submitted
    assert (said.kept, said.unfinished, said.retired, said.notes) == (2, 2, 0, [])


def test_a_sample_of_nothing_leaves_a_finished_batch_done(harness):
    harness.model.default = "A thing."
    for sample in (None, 5):
        batch = harness.client.submit_batch("generate", [{"prompt": "p"}], name="b", sample=sample)
        harness.drain()
    assert batch.status().state == "done"


def test_a_row_that_waits_for_review_says_that_it_has_left_the_input(harness):
    harness.model.default, policy = "A thing.", {"review_below": 1, "max_attempts": 1}
    for ids, errors in (("a", [False]), ("b", [True, False]), ("ab", [False, False])):
        rows = [{"id": id, "prompt": "p", "contains": "cat"} for id in ids]
        harness.client.submit_batch("generate", rows, name="b", policy=policy)
        harness.drain()
        assert ["no longer" in (each.error or "") for each in harness.client.inbox()] == errors
