"""`where`, `target`, and an export of some statuses."""

import json
import re

import pytest

from redraft import InvalidInput
from tests.support.model_server import last_prompt


def number_in(prompt):
    return int(re.search(r"Row (\d+)", prompt)[1])


def every_third_fails(prompt):
    return "It is bad." if number_in(prompt) % 3 == 0 else "It is fine."


class Rows:
    def __init__(self, harness):
        self.harness, self.count, self.prompt = harness, 60, "Row {n}."
        harness.model.default = lambda request: every_third_fails(request.messages[-1].content)

    def submit(self, **options):
        rows = [
            {
                "id": n,
                "prompt": self.prompt.format(n=n),
                "contains": "fine",
                "Shop Area": f"A{n % 4}",
            }
            for n in range(self.count)
        ]
        self.batch = self.harness.client.submit_batch("generate", rows, name="b", **options)

    def run(self, **options):
        """Gives the numbers of the rows that were paid for."""
        self.harness.model.requests.clear()
        self.submit(**options)
        self.harness.drain()
        self.status = self.batch.wait(0)
        return sorted({number_in(e.messages[-1].content) for e in self.harness.model.requests})


@pytest.fixture
def rows(harness):
    return Rows(harness)


@pytest.mark.parametrize("options", [{}, {"budget_tokens": 10**6}])
def test_a_target_starts_only_the_rows_that_it_needs_and_can_be_raised(rows, options):
    assert rows.run(target=10, **options) == [*range(15)]
    status = rows.status
    assert (status.counts["passed"], status.standing, status.reason) == (10, "done", "target")
    assert rows.run(target=10) == rows.run(target=4) == []
    assert (rows.run(target=14), rows.status.counts["passed"]) == ([*range(15, 21)], 14)
    assert not any(each.urgent for each in rows.harness.client.troubles())
    assert rows.run() == [*range(21, 60)]


def test_a_changed_prompt_pays_only_for_the_target_again(rows):
    rows.run()
    rows.prompt = "Now Row {n}."
    assert (rows.run(target=4), rows.status.counts["passed"]) == ([*range(6)], 4)


def test_it_says_so_if_the_input_runs_out(rows):
    rows.run(target=50)
    assert "ran out with 40 of the 50" in rows.status.message
    assert "has not met its target" in str(rows.harness.client.troubles())


def test_a_row_in_review_holds_its_place_until_it_is_rejected(rows):
    policy = {"review_below": 0.8}
    assert (rows.run(target=3, policy=policy), rows.status.standing) == ([0, 1, 2], "in_review")
    rows.harness.client.reject(rows.harness.client.inbox()[0].session_id)
    rows.harness.drain()
    rows.harness.client.approve(rows.harness.client.inbox()[0].session_id)
    rows.harness.drain()
    assert (rows.batch.wait(0).counts["passed"], rows.batch.status().standing) == (3, "done")


def test_a_dry_run_prices_the_target(rows):
    rows.submit(dry_run=True)
    whole = rows.batch.submitted.tokens
    rows.submit(dry_run=True, target=6)
    assert rows.batch.submitted.tokens == pytest.approx(whole / 10, abs=1)


def test_where_runs_some_rows_and_retires_none(rows):
    assert rows.run(where={"shop_area": "a1 "}) == [*range(1, 60, 4)]
    assert rows.run(where=["id=2", "id=3.0", "id=5"]) == [2, 3]
    assert (rows.status.rows, rows.status.retired) == (17, 0)
    assert len(rows.run()) == 43
    rows.prompt = "Now Row {n}."
    assert rows.run(where=["Shop Area=A0", "id=8", "id=9"]) == [8]
    assert [each.key for each in rows.batch.results()] == [*map(str, range(60))]


def test_where_leaves_other_open_rows_alone_and_goes_with_a_target(rows):
    rows.run(target=2)
    assert rows.run(where="shop area=A3", target=4) == [3, 7, 11]
    assert rows.run(where="id=50") == [50]
    assert (rows.status.state, rows.status.paused_by_operator) == ("paused", False)


@pytest.mark.parametrize(
    ("where", "said"),
    [("colour=red", "column 'colour'"), ("id=99", "No row has id=99"), ("id", "COLUMN=VALUE")],
)
def test_a_slip_in_where_changes_nothing(rows, where, said):
    with pytest.raises(InvalidInput, match=said):
        rows.submit(where=where)
    assert rows.harness.client.batches() == []


@pytest.mark.long
def test_the_flags(fleet_with_model, model):
    model.reply = lambda body: every_third_fails(last_prompt(body))
    fleet = fleet_with_model
    lines = [f"{n},Row {n}.,{'ab'[n % 2]}" for n in range(200)]
    (fleet.folder / "in.csv").write_text("\n".join(["id,prompt,kind", *lines]))
    flags = ("run", "in.csv", "--contains", "fine", "--backoff", "0", "--temperature", "0.3")
    said = fleet.cli(*flags, "--where", "kind=b", "--target", "50").stdout
    assert "50, met" in said and {each["temperature"] for each in model.requests} == {0.3, 1}
    assert len({number_in(last_prompt(each)) for each in model.requests}) == 75
    fleet.command(
        "batch", "export", str(fleet.folder / "in.csv"), "--status", "passed", "--out", "p.jsonl"
    )
    found = fleet.folder / "p.jsonl"
    assert [json.loads(line)["status"] for line in found.read_text().splitlines()] == [
        "passed"
    ] * 50
    assert "the input ran out" in fleet.cli(*flags, "--target", "150", code=1).stdout


def test_another_temperature_buys_new_drafts_and_going_back_is_free(rows):
    rows.count = 2
    assert [rows.run(policy={"temperature": each}) for each in (0, 0, 0.7, 0)] == [
        [0, 1],
        [],
        [0, 1],
        [],
    ]
