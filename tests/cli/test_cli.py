import csv
import json
import os
import pty
import re
import signal
import sys
import threading
from contextlib import suppress
from pathlib import Path
from typing import Literal

import psutil
import pytest
from pydantic import BaseModel, Field

from redraft.cli.main import cli
from redraft.cli.model_flags import flags_of
from tests.support.basics import ROOT, until
from tests.support.model_server import Failure, last_prompt

ROWS = "".join(
    json.dumps({"id": n, "prompt": f"row {n}", "contains": ["cat"]}) + "\n" for n in range(6)
)


@pytest.fixture
def alone(new_deployment, model):
    """No Redis is configured and no worker runs: what a new user has."""
    here = new_deployment(None)
    here.set(model="stand-in", base_url=model.url, app="")
    (here.folder / "in.jsonl").write_text(ROWS)
    model.reply = lambda body: (
        "cat"
        if "Give only the answer" in last_prompt(body) or last_prompt(body) < "row 4"
        else "dog"
    )
    yield here
    assert left_behind(here) == []


def left_behind(here):
    def found():
        for process in psutil.process_iter():
            with suppress(psutil.Error):
                if Path(process.cwd()).is_relative_to(here.folder) and process.status() != "zombie":
                    yield process.cmdline()

    with suppress(AssertionError):
        until(lambda: not list(found()), 15)
    return list(found())


def results(here, name="results.jsonl"):
    return [json.loads(line) for line in (here.folder / name).read_text().splitlines()]


def test_run_finishes_a_file_and_a_second_run_makes_no_call(alone, model):
    summary = alone.cli("run", "in.jsonl", "--backoff", "0").stdout
    assert (
        "passed at attempt 1  4 (67%)\npassed in the end    6 (100%)\ncalls                8\n"
        in summary
    )
    first = results(alone)
    assert [(result["key"], result["output"]) for result in first] == [
        (str(n), "cat") for n in range(6)
    ]
    assert "0 in this run" in alone.cli("run", "in.jsonl").stdout
    assert ([result["attempts"] for result in results(alone)], len(model.requests)) == (
        [r["attempts"] for r in first],
        8,
    )
    alone.cli("run", "in.jsonl", "--backoff", "0", "--no-resume")
    assert len(model.requests) == 16


def test_run_takes_a_template_and_checks_from_standard_input_and_reports_bad_rows(alone, model):
    model.reply = lambda body: last_prompt(body).splitlines()[0]
    done = alone.cli(
        "run",
        "-",
        "--prompt",
        "Describe {name}",
        "--contains",
        "{name}",
        "--max-words",
        "5",
        "--out",
        "out.jsonl",
        stdin="Name;Max Words\nmug;\njug;many\npan;1;2\n",
        code=1,
    )
    assert [(r["status"], r["output"]) for r in results(alone, "out.jsonl")] == [
        ("passed", "Describe mug"),
        ("failed", None),
        ("failed", None),
    ]
    assert "line 3: The input does not fit the job 'generate': max_words:" in done.stderr
    assert "line 4: it has 3 cells" in done.stderr


def test_run_writes_what_it_has_at_the_cap_and_goes_on_when_it_is_raised(alone, model):
    alone.set(max_output_tokens=10)
    done = alone.cli("run", "in.jsonl", "--budget-tokens", "180", "--backoff", "0", code=1)
    assert "Raise --budget-tokens" in done.stderr
    assert 0 < sum(result["passed"] for result in results(alone)) < 6
    alone.cli("run", "in.jsonl", "--budget-tokens", "5000", "--backoff", "0")
    assert len(model.requests) == 8


@pytest.mark.long
@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGKILL])
def test_a_run_that_is_stopped_leaves_no_process_and_resumes(alone, model, stop):
    release = threading.Event()
    model.reply = lambda body: (
        (last_prompt(body).startswith("row 5") and release.wait(60) and False) or "cat"
    )
    alone.set(lease_seconds=2)
    run = alone.start("redraft", "run", "in.jsonl", process_group=0)
    until(lambda: "5 passed" in alone.logs() or "5/6" in alone.logs())
    os.killpg(run.pid, stop)
    run.wait(60)
    assert left_behind(alone) == []
    if stop == signal.SIGINT:
        assert [result["passed"] for result in results(alone)] == [True] * 5 + [False]
        assert "Traceback" not in alone.logs()
    release.set()
    alone.cli("run", "in.jsonl")
    assert len(model.requests) == 7


def test_a_terminal_gets_a_live_bar(alone):
    main, terminal = pty.openpty()
    run = alone.start(
        "redraft",
        "run",
        "in.jsonl",
        "--backoff",
        "0",
        stderr=terminal,
        env={"TERM": "xterm", "LANG": "C.UTF-8"},
    )
    os.close(terminal)
    shown = b""
    with suppress(OSError):
        while chunk := os.read(main, 4096):
            shown += chunk
    assert run.wait() == 0
    assert "━".encode() in shown and b"6/6" in shown


@pytest.mark.long
def test_without_a_redis_server_a_run_keeps_its_record_too(alone, model):
    hide = "import shutil; shutil.which = lambda *a, **k: None; from redraft.cli.main import main; main()"
    command = [sys.executable, "-c", hide, "run", "in.jsonl", "--backoff", "0"]
    assert alone.run(*command, "--budget-tokens", "1", code=1).returncode
    assert "stand-in" in alone.run(*command, "--budget-tokens", "100000").stderr
    first, calls = results(alone), len(model.requests)
    assert all(result["passed"] for result in first)
    assert "6 kept" in alone.run(*command).stderr
    assert (results(alone), len(model.requests)) == (first, calls)


@pytest.mark.long
def test_a_bad_key_stops_the_run_and_names_the_cause(alone, model):
    model.script(Failure(401))
    assert "refused the API key" in alone.cli("run", "in.jsonl", code=1).stderr


@pytest.mark.parametrize(
    ("arguments", "env", "cause"),
    [
        ("run missing.jsonl", {}, "Cannot read missing.jsonl: No such file"),
        ("run in.jsonl", {"REDRAFT_MODEL": ""}, "No model is set. Use --model"),
        ("run in.jsonl --threshold 80", {}, "threshold"),
        ("run in.jsonl --job nope", {}, "The jobs are: generate, review"),
        ("run in.jsonl --app nowhere:app", {}, "No module named 'nowhere'"),
        ("run in.jsonl --out in.jsonl", {}, "the batch's input"),
        ("run in.jsonl --budget-cost 1", {}, "REDRAFT_PRICES"),
        ("run in.jsonl --regex (", {}, "not a valid regular expression"),
        (
            "run in.jsonl --app workers.app:app --job describe --contains x",
            {},
            "no field for --contains",
        ),
        ("submit generate {", {}, "not valid JSON"),
        ("ls --redis-url localhost", {}, "Redis URL is not valid"),
        ("ls", {"REDRAFT_LEASE_SECONDS": "soon"}, "REDRAFT_LEASE_SECONDS"),
    ],
)
def test_a_mistake_gets_one_clear_line(alone, arguments, env, cause):
    (line,) = alone.command(*arguments.split(), env=env, code=2).stderr.splitlines()
    assert line.startswith("error: ") and cause in line


def test_a_server_that_others_could_reach_needs_a_token_or_a_user(alone):
    (line,) = alone.cli("serve", "--host", "0.0.0.0", code=2).stderr.splitlines()
    assert line.startswith("error: ") and "set REDRAFT_API_TOKEN or add a user" in line


def test_the_commands_for_sessions_and_people(fleet):
    def data(*arguments):
        return json.loads(fleet.command(*arguments, "--json").stdout)

    fleet.worker()
    weak = data(
        "submit",
        "work",
        '{"scores": [0.1, 0.2], "text": "\\u001b[2J"}',
        "--max-attempts",
        "1",
        "--review-below",
        "0.5",
    )["session_id"]
    asking = fleet.command("submit", "asks", '"How many?"').stdout.strip()
    question = fleet.client.wait(asking, 30).question.id
    assert f"redraft answer {asking} {question} VALUE" in fleet.command("show", asking).stdout
    assert [item["session_id"] for item in data("inbox")["items"]] == [asking, weak]
    assert "\x1b" not in fleet.command("show", weak).stdout + fleet.command("inbox").stdout
    fleet.command("answer", asking, question, "4")
    fleet.command("retry", weak, "--note", "Again.")
    assert (fleet.client.wait(asking, 30).output, len(fleet.client.wait(weak, 30).attempts)) == (
        "4 it is",
        2,
    )
    assert data("approve", weak, "--edit", "Mine.", "--by", "ana")["output"] == "Mine."
    assert "edit by ana" in fleet.command("reject", weak, code=1).stderr

    plan = fleet.client.submit("outline", ["a", "b"], policy={"auto_advance": False})
    plan.wait(30)
    fleet.command("plan", "push", plan.id, "extra", "x")
    assert plan.wait(30).output == ["A", "X"]
    assert data("cancel", plan.id)["status"] == "cancelled"
    assert data("purge", "--status", "passed") == {"purged": 2}
    assert plan.id in fleet.command("ls").stdout
    assert (
        "[OBSERVE] weather"
        in fleet.command("graph", "flowing", "--app", "tests.support.jobs:app").stdout
    )


def test_the_commands_for_batches_and_schedules(fleet):
    (fleet.folder / "in.csv").write_text('id,scores\n1,1\n2,"0.7, 0.6"\n')
    fleet.command(
        "batch", "submit", "in.csv", "--job", "work", "--max-attempts", "1", "--budget-tokens", "9"
    )
    assert "paused (caller)" in fleet.command("batch", "pause", "in.csv").stdout
    fleet.command("batch", "resume", "./in.csv", "--budget-tokens", "99")
    fleet.worker()
    assert "0 of 99" in fleet.command("batch", "wait", "in.csv").stdout
    report = fleet.command(
        "batch", "report", "in.csv", "--what-if", "threshold=0.7", "--html", "report.html"
    ).stdout
    assert report.splitlines()[-1].split()[:4] == ["threshold=0.7", "2", "0", "0"]
    assert "<svg" in (fleet.folder / "report.html").read_text()
    assert (
        "1 rows will run again"
        in fleet.command("batch", "reprocess", "in.csv", "--threshold", "0.7").stdout
    )
    fleet.command(
        "schedule",
        "add",
        "nightly",
        "--cron",
        "0 2 * * *",
        "--timezone",
        "Asia/Tokyo",
        "--reprocess",
        "in.csv",
        "--out",
        "out.csv",
    )
    assert fleet.client.wait(fleet.command("schedule", "run", "nightly").stdout.strip(), 60).output[
        "rows"
    ] == {"passed": 2}
    assert "02:00:00 JST" in fleet.command("schedule", "ls").stdout
    assert (fleet.folder / "out.csv").read_text().count('"passed"') == 2
    fleet.command("batch", "purge", "in.csv")
    assert "no batch" in fleet.command("batch", "status", "in.csv", code=1).stderr


def test_the_status_of_a_batch_with_bad_rows_does_not_offer_to_run_them_again(fleet):
    fleet.client.submit_batch("generate", [{"id": 1, "prompt": " "}], name="bad")
    fleet.worker()
    advice = fleet.command("batch", "wait", "bad", code=1).stderr
    assert "Put the input right" in advice and "Next:" not in advice


def test_doctor_says_what_to_change(new_redis, new_deployment, model):
    server = new_redis("--maxmemory-policy", "allkeys-lru")
    fleet = new_deployment(server.url)
    fleet.set(model="stand-in", base_url=model.url)
    model.script(Failure(401), "OK")
    advice = fleet.command("doctor", code=1).stdout
    assert all(
        each in advice
        for each in (
            "appendonly yes",
            "maxmemory-policy noeviction",
            "redraft worker",
            "refused the API key",
        )
    )
    for name, value in {
        "appendonly": "yes",
        "maxmemory-policy": "noeviction",
        "maxmemory": "1gb",
    }.items():
        server.db.config_set(name, value)
    fleet.worker()
    assert {
        finding["level"] for finding in json.loads(fleet.command("doctor", "--json").stdout)
    } == {"ok"}


def test_a_job_file_runs_here_and_on_the_fleet_and_a_rerun_makes_no_call(fleet_with_model, model):
    fleet, rows, job = (
        fleet_with_model,
        ROOT / "producers/samples/listings.csv",
        ROOT / "workers/listing.toml",
    )

    def untidy(body):
        asked = body["messages"][-1]["content"]
        brand, retried = re.search(r"for the (\w+)", asked)[1], "Leave out 99" in asked
        listing = {
            "title": f"{brand}™ find",
            "bullets": [*"abc"],
            "description": "Fine." if retried else "Lasts 99 years.",
        }
        return f"<think>Hm.</think>Sure! Here it is:\n```json\n{json.dumps(listing)[:-1]},}}\n```"

    model.reply = untidy
    command = ["--job", str(job), "--backoff", "0"]
    fleet.cli("run", rows, *command, "--out", "out.csv")
    with (fleet.folder / "out.csv").open(encoding="utf-8-sig", newline="") as file:
        first, *others = csv.DictReader(file)
    assert [first[name] for name in ("ID", "title", "bullets", "description")] == [
        "0041",
        "Norvik™ find",
        "a\nb\nc",
        "Fine.",
    ]
    assert ({row["status"] for row in others}, len(model.requests)) == ({"passed"}, 12)
    fleet.worker()
    assert "6 kept" in fleet.command("batch", "submit", str(rows), *command).stderr
    fleet.command(
        "schedule", "add", "nightly", "--cron", "0 2 * * *", "--file", str(rows), *command
    )
    tick = fleet.client.wait(fleet.client.schedules.run("nightly"), 60)
    assert (tick.output["rows"], len(model.requests)) == ({"passed": 6}, 12)


def test_a_plain_run_imports_no_sdk_even_when_it_is_turned_away(alone, model):
    model.script(Failure(429, "rate_limit_exceeded"), "cat")
    imports = alone.cli("run", "in.jsonl", env={"PYTHONPROFILEIMPORTTIME": "1"}).stderr
    assert "aiohttp" in imports and not re.search(r"\| +(pydantic_ai|openai)\b", imports)


@pytest.mark.long
def test_run_replaces_a_worker_that_dies_and_leaves_none_when_it_cannot_start(alone, model):
    assert "missing.jsonl" in alone.cli("run", "missing.jsonl", code=2).stderr
    assert left_behind(alone) == []
    model.reply = model.hang
    run = alone.start("redraft", "run", "in.jsonl", env={"REDRAFT_LEASE_SECONDS": "1"})
    until(lambda: len(model.requests) == 6)
    model.script("cat")
    (worker,) = (each for each in run.children() if "redis" not in each.name())
    assert os.getpgid(worker.pid) == worker.pid
    worker.kill()
    assert run.wait(60) == 0 and [each["output"] for each in results(alone)] == ["cat"] * 6


@pytest.mark.parametrize(
    "oddity",
    [lambda: os.close(0), lambda: signal.signal(signal.SIGCHLD, signal.SIG_IGN)],
    ids=["no stdin", "no SIGCHLD"],
)
@pytest.mark.long
def test_run_works_however_a_launcher_leaves_it(alone, model, oddity):
    model.script("cat")
    run = alone.start("redraft", "run", "in.jsonl", preexec_fn=oddity)
    assert run.wait(60) == 0 and len(results(alone)) == 6 and "Traceback" not in alone.logs()


def test_a_file_that_cannot_be_read_to_its_end_costs_no_call(alone, model):
    (alone.folder / "big.csv").write_text("prompt\n" + "Go on.\n" * 8000 + '"unclosed\n')
    assert "line 8002" in alone.cli("run", "big.csv", code=2).stderr
    assert model.requests == []


def test_the_help_is_in_sections_with_the_common_entries_first(fleet):
    commands, options = fleet.command("--help").stdout, fleet.command("run", "--help").stdout
    assert "Run a file:\n  run " in commands and "Other commands" not in commands
    assert options.index("Common options:\n  --job ") < options.index("Checks:")
    flags = [each.opts[0] for each in cli.commands["run"].params[1:]]
    assert [flag for flag in flags if f"\n  {flag} " not in options] == []


def test_show_takes_a_key_and_the_inbox_knows_a_misspelt_batch(fleet):
    session = fleet.client.submit("work", {}, key="A 1")
    assert session.id in fleet.command("show", "A 1").stdout
    assert "no batch 'typo'" in fleet.command("inbox", "--batch", "typo", code=1).stderr


def test_a_run_with_no_pass_exits_1_and_says_why_of_each_row(alone, model):
    model.reply = lambda body: "dog"
    ran = alone.cli("run", "in.jsonl", "--max-attempts", "1", code=1)
    assert 'exhausted: 5: Use the word "cat".' in ran.stderr


@pytest.mark.long
def test_a_run_keeps_a_copy_of_an_export_that_a_person_has_changed(alone):
    run = ("run", "in.jsonl", "--backoff", "0", "--out", "out.csv")
    alone.cli(*run)
    out = alone.folder / "out.csv"
    out.write_text(corrected := out.read_text().replace('"cat"', '"a fine cat"'))
    said = alone.cli(*run).stderr
    (copy,) = alone.folder.glob("out.changed-*.csv")
    assert (copy.read_text(), str(copy) in said) == (corrected, True)
    assert "a fine cat" not in out.read_text()


@pytest.mark.long
def test_a_run_that_is_stopped_as_it_waits_for_another_writes_nothing(alone, model):
    release = threading.Event()
    model.reply = lambda body: release.wait(60) and "cat"
    first = alone.start("redraft", "run", "in.jsonl")
    until(lambda: model.requests)
    second = alone.start("redraft", "run", "in.jsonl", "--out", "second.jsonl")
    until(lambda: "Another run" in second.log.read_text())
    second.send_signal(signal.SIGINT)
    assert second.wait(60) == 130 and not (alone.folder / "second.jsonl").exists()
    release.set()
    assert first.wait(60) == 0


@pytest.mark.long
def test_a_run_leaves_its_batch_on_the_jobs_queue_or_the_one_that_it_is_given(fleet_with_model):
    fleet, rows = fleet_with_model, [{"id": 1, "prompt": "p"}]
    (fleet.folder / "in.json").write_text(json.dumps(rows))
    fleet.cli("run", "in.json", "--name", "b")
    assert fleet.client.batch("b").status().queue == "default"
    fleet.cli("run", "in.json", "--name", "c", "--queue", "gpu")
    fleet.cli("run", "in.json", "--name", "c", "--queue", "other")
    assert fleet.client.batch("c").status().queue == "other"


def test_an_optional_field_of_any_kind_makes_a_flag():
    class Options(BaseModel):
        tone: Literal["warm", "dry"] | None = Field(None, description="The tone.")
        terms: list[str] | None = Field(None, description="Some terms.")

    tone, terms = flags_of(Options, "checks")
    assert (tone.type.choices, terms.multiple) == (("warm", "dry"), True)
