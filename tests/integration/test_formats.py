"""Stored data that is older or newer than this release. tests/system/test_releases.py has the real ones."""

import json
import pickle
from typing import Annotated, Literal

import pytest

from redraft import Conflict, Job, Policy, Reason, Result
from redraft.session.formats import FORMAT, Since, format_of, stored_fields
from redraft.session.frozen import Frozen
from redraft.session.recipe import Recipe
from tests.support import format_1
from tests.support.basics import ROOT
from tests.support.scripted import failing, scoring, state


def add_to_json(db, key, field, **more):
    db.hset(key, field, json.dumps(json.loads(db.hget(key, field)) | more))


def test_data_stored_in_format_1_opens_whole_and_its_open_sessions_finish(new_harness):
    fixture = json.loads((ROOT / "tests/fixtures/format-1.json").read_text())
    harness = new_harness(namespace=format_1.NAMESPACE)
    format_1.restore(harness.db, fixture["keys"])
    for id, expected in fixture["results"].items():
        result = harness.client.get(id).model_dump(mode="json")
        assert {name: result[name] for name in expected} == expected
    format_1.finish(harness, fixture["now"])


def test_a_session_in_a_newer_format_waits_for_a_worker_that_can_run_it(harness, monkeypatch):
    harness.include(job := Job(generate := failing(0), name="job"))
    session = harness.client.submit(job, None)
    harness.db.hset(f"{harness.prefix}session:{session.id}", "format", FORMAT + 1)
    for _ in range(3):
        harness.advance(10**5)
    assert (*state(session.get()), generate.calls) == ("waiting", "newer_format", 0)
    with pytest.raises(Conflict, match="newer format"):
        harness.client.approve(session.id)
    monkeypatch.setattr("redraft.store.runner.FORMAT", FORMAT + 1)
    harness.drain()
    assert session.get().passed


def test_fields_that_this_release_does_not_know_are_ignored(harness):
    harness.include(job := scoring(0.5, 1, backoff={"initial": 60}))
    rows, policy = [{"id": "a"}], {"threshold": 0.9}
    (running,) = harness.client.submit_batch(job, rows, name="rows", policy=policy).page()
    harness.advance(0)
    queued = harness.client.submit(job, None, policy=policy)
    db, key = harness.db, f"{harness.prefix}session:{running.session_id}"
    add_to_json(db, key, "policy", novel=1, backoff={"initial": 1, "novel": 1})
    add_to_json(db, key, "progress", novel=1)
    db.hset(key, "novel", 1)
    add_to_json(db, f"{harness.prefix}session:{queued.id}", "overrides", novel=1)
    harness.drain()
    for id in (running.session_id, queued.id):
        assert [attempt.threshold for attempt in harness.client.get(id).attempts] == [0.9, 0.9]
    recipe = json.loads(db.hget(f"{harness.prefix}recipes", job.name))
    later = {"later_policy": {"feedback": "novel"}, "policy": recipe["policy"] | {"novel": 1}}
    add_to_json(db, f"{harness.prefix}recipes", job.name, novel=1, **later)
    assert harness.client.submit_batch(job, rows, name="rows", policy=policy).submitted.kept == 1


def test_a_reason_or_an_event_that_this_release_does_not_know_breaks_no_reader(
    new_harness, tmp_path
):
    harness = new_harness(pack_rows=False)
    harness.include(job := scoring(1))
    batch = harness.client.submit_batch(job, [{"id": "a"}])
    harness.drain()
    (row,) = batch.page()
    harness.db.hset(key := f"{harness.prefix}session:{row.session_id}", "reason", "novel")
    harness.db.hset(f"{harness.prefix}batch:{batch.id}", "reason", "novel")
    novelties = ['1 {"type":"novel"}', '2 {"type":"decision","status":"passed","reason":"novel"}']
    harness.db.rpush(f"{harness.prefix}events:{row.session_id}", *novelties)
    harness.db.hincrby(key, "events", 2)
    result = harness.client.get(row.session_id)
    assert (result.passed, result.reason, result.output) == (True, "novel", "draft 1")
    assert isinstance(result.reason, Reason) and result.reason not in list(Reason)
    assert json.loads(result.model_dump_json())["reason"] == batch.status().reason == "novel"
    assert (
        pickle.loads(pickle.dumps(result))
        == Result.model_validate_json(result.model_dump_json())
        == result
    )
    events = harness.client.session(row.session_id).events()
    assert [event.reason for event in events] == [None, "threshold", "novel"]
    assert batch.report().by_attempt[0].reached == batch.export(tmp_path / "out.csv") == 1
    assert '"novel"' in (tmp_path / "out.csv").read_text()


def test_a_batch_in_a_newer_format_can_be_read_and_stopped_but_not_run_again(harness):
    batch = harness.client.submit_batch("generate", [{"prompt": "p"}], name="rows")
    harness.db.hset(f"{harness.prefix}batch:{batch.id}", "format", FORMAT + 1)
    with pytest.raises(Conflict, match="newer format"):
        harness.client.submit_batch("generate", [{"prompt": "another"}], name="rows")
    with pytest.raises(Conflict, match="newer format"):
        batch.reprocess()
    assert batch.cancel().counts["cancelled"] == 1
    batch.purge()


def test_a_schedule_in_a_newer_format_is_listed_but_not_run(harness):
    schedules, key = harness.client.schedules, f"{harness.prefix}schedules"
    schedules.add("nightly", "0 2 * * *", reprocess="rows")
    add_to_json(harness.db, key, "nightly", novel=1, policy={"novel": 1, "threshold": 0.5})
    assert schedules.list()[0].policy == {"threshold": 0.5}
    add_to_json(
        harness.db, key, "nightly", format=FORMAT + 1, missed="novel", policy={"feedback": "novel"}
    )
    assert schedules.list()[0].cron == "0 2 * * *"
    with pytest.raises(Conflict, match="newer format"):
        schedules.run("nightly")


def test_a_schedule_that_cannot_be_read_stops_no_other(harness):
    for name in ("good", "bad"):
        harness.client.schedules.add(name, "0 2 * * *", reprocess="rows")
    add_to_json(harness.db, f"{harness.prefix}schedules", "bad", timezone="Nowhere/Else")
    assert harness.client.get(harness.client.schedules.run("good")).status == "queued"


class Inner(Frozen):
    old: int = 0
    new: Annotated[int, Since(3)] | None = 0


class Outer(Frozen):
    style: Annotated[Literal["old", "new"], Since(2, "new")] = "old"
    note: Annotated[str | None, Since(1)] = None
    styles: tuple[Annotated[str, Since(2, "new")], ...] = ()
    inner: Inner = Inner()
    many: tuple[Inner, ...] = ()


@pytest.mark.parametrize(
    ("fields", "needed"),
    [
        ({}, 1),
        ({"note": "older releases may ignore this"}, 1),
        ({"style": "new"}, 2),
        ({"styles": ["old", "new"]}, 2),
        ({"inner": {"old": 1, "new": 0}}, 1),
        ({"inner": {"new": 1}}, 3),
        ({"many": [{}, {"new": 1}]}, 3),
    ],
)
def test_a_model_needs_the_format_of_the_newest_thing_that_it_uses(fields, needed):
    assert format_of(Outer(**fields)) == needed


def test_a_later_field_is_stored_only_when_it_is_not_at_its_default():
    assert stored_fields(Outer()) == {"style": "old", "inner": {"old": 0}, "many": [], "styles": []}
    assert stored_fields(Outer(inner={"new": 1}))["inner"] == {"old": 0, "new": 1}
    assert format_of(Inner(new=0), as_given=True) == 3


def test_a_recipe_reads_back_as_it_was_stored():
    recipe = Recipe(version="2", policy=Policy(relax={"step": 0.1}, models=["a"]), model="m")
    assert Recipe.read(recipe.stored()) == recipe
