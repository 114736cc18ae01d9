import random
import re
from collections import Counter
from itertools import combinations

import pytest
from sqlalchemy import func, select

from redraft import Checks, Policy
from redraft.checks.similarity import are_too_alike, buckets_of, shingles_of
from redraft.client.synchronous import wait_for
from redraft.storage.sql.tables import unique_buckets, unique_texts
from tests.support.deployment import kill
from tests.support.marks import long
from tests.support.model_server import last_prompt

SAME = (
    "The kettle boils a litre of water in under three minutes and then keeps it warm for an hour."
)
ALIKE = SAME.upper().replace("AN HOUR.", "AN EVENING!")


def fresh(seed):
    chance = random.Random(seed)
    return " ".join(f"word{chance.randrange(10**6)}" for _ in range(12))


def same_until_told(prompt):
    number = int(re.search(r"Row (\d+)", prompt)[1])
    return fresh(number) if "too like" in prompt else ALIKE if number % 2 else SAME


class Rows:
    def __init__(self, harness):
        self.harness, self.client, self.reply = harness, harness.client, same_until_told
        harness.model.default = lambda request: self.reply(request.messages[-1].content)

    def run(self, numbers, unique=0.8, name="b", cells=None, **options):
        """Gives the number of calls."""
        checks = {"extra_checks": {"unique": unique}} if unique else {}
        rows = [{"id": n, "prompt": f"Row {n}.", **checks, **(cells or {})} for n in numbers]
        self.harness.model.requests.clear()
        self.batch = self.client.submit_batch("generate", rows, name=name, **options)
        self.harness.drain()
        self.results = list(self.batch.results())
        return len(self.harness.model.requests)

    @property
    def with_the_same(self):
        return [int(r.key) for r in self.results if r.passed and r.output in (SAME, ALIKE)]


@pytest.fixture
def rows(harness):
    return Rows(harness)


@pytest.mark.parametrize("new_database", ["sqlite", "postgres"], indirect=True)
def test_of_many_alike_one_stays_and_the_others_hear_why(rows):
    assert rows.run(range(8)) == 15
    assert all(each.passed for each in rows.results) and len(rows.with_the_same) == 1
    retried = next(each for each in rows.results if len(each.attempts) == 2)
    assert "the kettle boils a litre" in retried.attempts[0].feedback.lower()
    assert rows.run(range(8)) == 0


def test_rows_of_earlier_runs_count_and_those_of_other_batches_do_not(rows):
    rows.run([0])
    assert (rows.run([0, 1]), rows.with_the_same) == (2, [0])
    assert (rows.run([3], name="other"), rows.with_the_same) == (1, [3])


def test_the_check_can_be_added_to_a_finished_batch(rows):
    rows.run(range(4), unique=None)
    assert (rows.run(range(4)), len(rows.with_the_same)) == (3, 1)
    assert (rows.run(range(4), unique=1), len(rows.with_the_same)) == (0, 1)


def test_a_row_that_has_left_frees_its_text_and_is_compared_when_it_returns(rows):
    rows.run([0])
    assert (rows.run([2]), rows.with_the_same) == (1, [2])
    assert (rows.run([0, 2]), rows.with_the_same) == (1, [2])


def test_rows_that_are_taken_over_from_another_batch_count(rows):
    rows.run([0])
    assert (rows.run([0], name="renamed"), rows.with_the_same) == (0, [0])
    assert (rows.run([0, 2], name="renamed"), rows.with_the_same) == (2, [0])


def test_a_rejected_text_is_free_and_a_persons_edit_is_taken(rows):
    rows.run([0])
    first = rows.results[0]
    rows.client.reject(first.session_id, seen=first.revision)
    assert (rows.run([0, 2]), rows.with_the_same) == (1, [2])
    second = rows.results[1]
    rows.client.approve(second.session_id, edit=fresh(7), seen=second.revision)
    rows.reply = lambda prompt: fresh(7)
    rows.run([0, 2, 4])
    assert [each.status for each in rows.results] == ["rejected", "passed", "exhausted"]


def test_a_draft_that_falls_short_blocks_nobody_and_is_compared_before_it_passes_later(
    app, harness
):
    @app.job(policy=Policy(max_attempts=1))
    def write(row, ctx):
        return SAME if ctx.attempt == 1 else fresh(ctx.attempt)

    write.check(Checks(unique=0.8))
    write.scorer(lambda row, draft: row["score"] if draft == SAME else 0.1, name="quality")
    harness.include(write)
    rows = [{"id": 1, "score": 0.5}, {"id": 2, "score": 1}]

    def statuses(**options):
        batch = harness.client.submit_batch(write, rows, name="b", **options)
        harness.drain()
        return [each.status for each in batch.results()]

    assert statuses() == ["exhausted", "passed"]
    batch = harness.client.batch("b")
    batch.reprocess(policy={"threshold": 0.4})
    harness.drain()
    assert [each.status for each in batch.results()] == ["exhausted", "passed"]
    rows.append({"id": 3, "score": 0.5})
    assert statuses(policy={"threshold": 0.4}) == ["exhausted", "passed", "exhausted"]


def test_a_field_can_be_unique_and_a_retry_keeps_the_others(rows):
    rows.reply = lambda prompt: {"q": same_until_told(prompt), "a": "Yes."}
    rows.run(
        [0, 1], unique=None, cells={"extra_checks": {"fields": {"q": {"unique": 0.8}, "a": {}}}}
    )
    assert Counter(len(each.attempts) for each in rows.results if each.passed) == {1: 1, 2: 1}
    assert {each.attempts[0].failed_fields for each in rows.results} == {(), ("q",)}


def test_a_purge_leaves_nothing_in_the_index(rows):
    def sizes(db):
        return [
            db.scalar(select(func.count()).select_from(t)) for t in (unique_texts, unique_buckets)
        ]

    async def read():
        return await rows.harness._connection.store.sql.read(sizes)

    rows.run([0, 1])
    assert wait_for(read()) == [2, 48]
    rows.batch.purge()
    assert wait_for(read()) == [0, 0]


@pytest.mark.parametrize("limit", [0.5, 0.8, 0.9])
def test_texts_just_over_the_limit_meet_in_a_bucket(limit):
    shared, missed = round(100 * limit) + 1, 0
    for n in range(300):
        words = random.Random(n).sample(range(2**32), 100)
        one, other = {*words}, {*words[:shared]}
        missed += {*buckets_of(one, limit, "")}.isdisjoint(buckets_of(other, limit, ""))
    assert missed <= 1


@pytest.mark.parametrize("new_database", ["sqlite", *long("postgres")], indirect=True)
def test_it_holds_across_workers_and_a_kill(fleet_with_model, model):
    def reply(body):
        if len(model.requests) == 40:
            kill(workers[0])
        return fresh(random.randrange(30))

    model.reply = reply
    fleet_with_model.set(lease_seconds=2)
    workers = fleet_with_model.workers(2)
    rows = [{"prompt": f"Row {n}.", "extra_checks": {"unique": 0.8}} for n in range(60)]
    policy = {"backoff": {"initial": 0}}
    batch = fleet_with_model.client.submit_batch("generate", rows, policy=policy)
    batch.wait(90)
    passed = [shingles_of(each.output) for each in batch.results() if each.passed]
    assert len(passed) >= 20
    assert not any(are_too_alike(one, other, 0.8) for one, other in combinations(passed, 2))
    assert "Be specific" in last_prompt(model.requests[0])
