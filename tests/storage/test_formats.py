"""Data that an earlier release stored. test_upgrades.py has it from real processes."""

import json

import pytest

from redraft import Policy
from redraft.core.errors import RedraftError
from redraft.core.job_spec import JobSpec
from tests.support import format_1
from tests.support.basics import ROOT


def add_to_json(db, key, field, **more):
    db.hset(key, field, json.dumps(json.loads(db.hget(key, field)) | more))


def test_data_stored_in_format_1_opens_whole_and_its_open_sessions_finish(
    new_redis, new_harness, new_database
):
    fixture = json.loads((ROOT / "tests/fixtures/format-1.json").read_text())
    server = new_redis()
    harness = new_harness(
        redis_url=server.url, namespace=format_1.NAMESPACE, database_url=new_database()
    )
    harness.db = server.db
    format_1.restore(harness.db, fixture["keys"])
    with pytest.raises(RedraftError, match="redraft migrate"):
        harness.client.list()
    assert harness.client.migrate() == len(fixture["results"])
    for id, expected in fixture["results"].items():
        result = harness.client.get(id).model_dump(mode="json")
        assert {name: result[name] for name in expected} == expected
    format_1.finish(harness, fixture["now"])


@pytest.mark.parametrize(
    ("policy", "stamp"),
    [
        ({}, "5d4eef530e15c981"),
        (
            {"threshold": 1, "review_below": 0, "max_cost": 2, "max_tokens": 1000000000000000},
            "77545338f8bfc248",
        ),
        (
            {"relax": {}, "plateau": {"min_gain": 1e-07}, "max_cost": 1e-06, "candidates": 3},
            "2015f4db3358725a",
        ),
        (
            {"models": ["a", "ü"], "feedback": "chat", "timeout": 5, "relax": {"floor": 0}},
            "33747ba6f8b1e4c2",
        ),
        ({"ladder": "learned", "max_cost_per_pass": 1, "keep_calls": True}, "96737ca41de832ef"),
    ],
)
def test_a_rows_stamp_is_the_one_that_earlier_releases_gave_it(policy, stamp):
    assert JobSpec(version="1", policy=Policy(), model="m").stamp(policy) == stamp


def test_a_schedule_that_cannot_be_read_stops_no_other(harness):
    for name in ("good", "bad"):
        harness.client.schedules.add(name, "0 2 * * *", reprocess="rows")
    add_to_json(harness.db, f"{harness.prefix}schedules", "bad", timezone="Nowhere/Else")
    assert harness.client.get(harness.client.schedules.run("good")).status == "queued"
