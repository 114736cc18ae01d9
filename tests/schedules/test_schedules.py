import asyncio
import json
import time
from datetime import datetime
from zoneinfo import ZoneInfo

import pytest

from redraft import InvalidInput, Job
from redraft.client.synchronous import wait_for
from redraft.schedules import api
from redraft.schedules.api import read_schedules
from redraft.schedules.models import TICK_JOB, cron_warning, parse_schedule
from tests.support.basics import ROOT
from tests.support.model_server import words

HOURLY = {"name": "hourly", "cron": "0 * * * *", "file": "in.jsonl"}


def on_store(harness, action):
    async def act():
        return await action(harness._connection.store)

    return wait_for(act())


def fire(harness, hours=0, workers=1):
    harness._clock.offset += hours * 3600

    async def all_at_once(store):
        await asyncio.gather(*(api.fire(store, "hourly") for _ in range(workers)))

    on_store(harness, all_at_once)
    return len(harness.client.list(job=TICK_JOB))


def add(harness, **fields):
    harness._clock.offset += 3600 - time.time() % 3600 + 1800  # half past the hour
    harness.client.schedules.add(**HOURLY | fields)


@pytest.mark.parametrize(
    ("cron", "start", "expected"),
    [
        ("30 2 * * *", "2030-03-30T12:00", ["03-31 03:00 CEST", "04-01 02:30 CEST"]),
        ("30 2 * * *", "2030-10-26T12:00", ["10-27 02:30 CEST", "10-28 02:30 CET"]),
        (
            "0 * * * *",
            "2030-10-27T01:30",
            ["10-27 02:00 CEST", "10-27 02:00 CET", "10-27 03:00 CET"],
        ),
    ],
)
def test_a_tick_fires_once_through_daylight_saving_changes(cron, start, expected):
    zone, schedule = (
        ZoneInfo("Europe/Paris"),
        parse_schedule(HOURLY | {"cron": cron, "timezone": "Europe/Paris"}),
    )
    moment = datetime.fromisoformat(start).replace(tzinfo=zone).timestamp()
    for each in expected:
        moment = schedule.tick_after(moment)
        assert f"{datetime.fromtimestamp(moment, zone):%m-%d %H:%M %Z}" == each


def test_a_worker_that_starts_inside_the_repeated_hour_does_not_tick_again():
    zone, schedule = (
        ZoneInfo("Europe/Paris"),
        parse_schedule(HOURLY | {"cron": "30 2 * * *", "timezone": "Europe/Paris"}),
    )
    second_passing = datetime(2030, 10, 27, 2, 10, tzinfo=zone, fold=1).timestamp()
    assert datetime.fromtimestamp(schedule.tick_after(second_passing), zone).day == 28


def test_a_tick_starts_once_however_many_workers_see_it(harness):
    add(harness)
    assert fire(harness) == 0
    assert fire(harness, hours=0.5, workers=5) == 1


@pytest.mark.parametrize(("missed", "runs"), [("once", 1), ("skip", 0)])
def test_missed_ticks_run_once_or_not_at_all(harness, missed, runs):
    add(harness, missed=missed)
    assert fire(harness, hours=10) == fire(harness) == runs


def test_a_tick_is_skipped_while_the_last_run_is_going(harness):
    add(harness)
    assert [fire(harness, hours=1), fire(harness, hours=1)] == [1, 1]
    harness.drain()
    assert "Cannot read in.jsonl" in harness.client.list()[0].error
    assert fire(harness, hours=1) == 2


def test_each_tick_runs_what_changed_under_a_fresh_budget_and_exports(harness, tmp_path):
    harness.model.default = words(100)
    add(harness, budget_tokens=450, out="out/{time}.jsonl")
    for night in (1, 2, 3):
        (tmp_path / "in.jsonl").write_text(
            "".join(json.dumps({"id": n, "prompt": "p"}) + "\n" for n in range(2 * night))
        )
        fire(harness, hours=1)
        harness.drain()
        result = harness.client.list(job=TICK_JOB)[0]
        assert (result.status, result.output["rows"]) == ("passed", {"passed": 2 * night})
        assert (
            len((tmp_path / result.output["out"]).read_text().splitlines())
            == len(harness.model.requests)
            == 2 * night
        )


def test_loading_the_file_again_keeps_a_due_tick_and_drops_what_was_removed(harness, tmp_path):
    file = tmp_path / "schedules.toml"
    add(harness, name="by-command")
    file.write_text(
        '[hourly]\ncron = "0 * * * *"\nreprocess = "b"\n[old]\ncron = "0 0 * * *"\nfile = "f"\n'
    )
    harness.client.schedules.load(file)
    harness._clock.offset += 3600
    file.write_text('[hourly]\ncron = "0 * * * *"\nreprocess = "b"\n')
    harness.client.schedules.load(file)
    assert [each.name for each in harness.client.schedules.list()] == [
        "by-command",
        "hourly",
    ]
    assert fire(harness) == 1


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"cron": "nightly"}, "not a cron expression"),
        ({"cron": "0 0 30 2 *"}, "not a cron expression"),
        ({"cron": "0 0 */20 2 1#2"}, "it never ticks"),
        ({"timezone": "Mars/Olympus"}, "not a time zone"),
        ({"reprocess": "b"}, "one of: a file"),
        ({"policy": {"treshold": 1}}, "treshold"),
        ({"budget": 1}, "budget"),
        ({"checks": {"max_word": 2}}, "max_word"),
    ],
)
def test_a_bad_schedule_names_the_cause(fields, cause):
    with pytest.raises(InvalidInput, match=cause):
        parse_schedule(HOURLY | fields)


def test_the_shipped_examples_are_valid_once_switched_on(tmp_path):
    examples = (ROOT / "config/schedules.toml").read_text().partition("\n\n")[2]
    (tmp_path / "on.toml").write_text(examples.replace("# ", ""))
    assert [schedule.name for schedule in read_schedules(tmp_path / "on.toml")] == [
        "nightly",
        "sunday-second-round",
    ]


@pytest.mark.parametrize(
    ("typed", "stored"),
    [("@daily", "0 0 * * *"), (" @Hourly", "0 * * * *"), ("@weekly", "0 0 * * 0")]
    + [(each, each) for each in ("0 0 2 * * *", "*/5 * * * * *", "0 */5 * * * *", "0 45 * * * *")],
)
def test_a_named_cron_is_spelled_out_and_six_fields_start_with_seconds(typed, stored):
    assert parse_schedule(HOURLY | {"cron": typed}).cron == stored and not cron_warning(stored)


@pytest.mark.parametrize("cron", ["0 2 * * * *", "30  2,14 * * * *"])
def test_a_daily_cron_with_a_field_too_many_is_refused_but_in_a_file_stops_no_worker(
    harness, cron, caplog, tmp_path
):
    (tmp_path / "s.toml").write_text(f'[a]\ncron = "{cron}"\nreprocess = "b"')
    harness.client.schedules.load(tmp_path / "s.toml")
    assert "ticks every hour" in caplog.text and len(harness.client.schedules.list()) == 1
    with pytest.raises(
        InvalidInput, match=r"'2(,14)? \* \* \* \*' for that, or '3?0 2(,14)? \* \* \*'"
    ):
        harness.client.schedules.add("b", cron, reprocess="b")


def test_a_tick_whose_file_is_gone_does_not_renew_the_budget(forgiving, tmp_path):
    (file := tmp_path / "in.jsonl").write_text('{"prompt": "Hi"}')
    forgiving.client.schedules.add("hourly", "@hourly", file=file, batch="b", budget_tokens=10**6)
    batch = forgiving.client.submit_batch(
        "generate", [{"prompt": "Old"}], name="b", budget_tokens=1
    )
    forgiving.drain()
    file.unlink()
    run = forgiving.client.schedules.run("hourly")
    forgiving.drain()
    assert "in.jsonl" in forgiving.client.get(run).error
    assert (batch.status().reason, forgiving.model.requests) == ("budget", [])


TABLE = []


def from_a_list():
    return TABLE


def from_a_generator():
    yield from TABLE


async def from_a_coroutine():
    return TABLE


async def from_an_async_generator():
    for row in TABLE:
        yield row


def run_once(harness, **fields):
    harness.client.schedules.add("nightly", "0 2 * * *", **fields)
    harness._clock.offset += 1
    id = harness.client.schedules.run("nightly")
    harness.drain()
    return harness.client.get(id)


@pytest.mark.parametrize("source", ["list", "generator", "coroutine", "async_generator"])
def test_a_schedule_takes_a_functions_rows_and_pays_only_for_those_that_changed(harness, source):
    harness.model.default = "A text."
    function = f"{__name__}:from_{'an' if source[0] == 'a' else 'a'}_{source}"
    TABLE[:] = [{"id": n, "name": f"mug {n}"} for n in range(5)]
    fields = {"rows": function, "prompt": "Describe {name}.", "tenant": "acme"}
    assert run_once(harness, **fields).output["rows"] == {"passed": 5}
    TABLE[2:] = [{"id": 2, "name": "cup"}, *TABLE[3:], {"id": 5, "name": "jug"}]
    assert run_once(harness, **fields).output["rows"] == {"passed": 6}
    assert (len(harness.model.requests), harness.client.batch("nightly").status().tenant) == (
        7,
        "acme",
    )


def test_a_schedule_submits_one_input_to_any_job_at_each_tick(harness):
    harness.include(Job(lambda input: f"News of {input['topic']}.", name="digest"))
    for _ in range(2):
        run = run_once(harness, job="digest", input={"topic": "mugs"})
        assert harness.client.get(run.output["session_id"]).output == "News of mugs."
    assert [each.standing for each in harness.client.schedules.list()[0].runs] == ["done"] * 2
    assert len(harness.client.list(job="digest")) == 2


def test_a_schedule_says_that_its_function_is_missing(harness):
    assert "cannot be found" in run_once(harness, rows=f"{__name__}:nothing").error
    with pytest.raises(InvalidInput, match="must name a function"):
        run_once(harness, rows="products")
    with pytest.raises(InvalidInput, match="out is for a batch"):
        run_once(harness, input={}, out="out.csv")
