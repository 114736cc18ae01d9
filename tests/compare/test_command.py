import json
import shlex
import signal
from collections import Counter

import httpx
import pytest

from redraft import App
from tests.compare.test_compare import JOBS, reply_to, write_jobs, write_rows
from tests.support.basics import until
from tests.support.model_server import Failure, last_prompt


@pytest.fixture
def fleet(fleet_with_model, model):
    model.reply = lambda body: reply_to(last_prompt(body), body["model"])
    write_jobs(fleet_with_model.folder)
    write_rows(30, fleet_with_model.folder)
    return fleet_with_model


def leaders_command(said):
    return shlex.split(said.partition("to run the leader")[2])


def repeats(model):
    return max(Counter(json.dumps(each, sort_keys=True) for each in model.requests).values()) - 1


def test_two_commands_lead_from_two_prompts_to_a_full_run_and_no_call_is_made_twice(fleet, model):
    flags = ["--contains", "fine", "--max-attempts=1", "--sample", "12", "--budget-tokens", "90000"]
    prompts = ["--prompt", "Name {name}", "--prompt", "Praise {name}"]
    said = fleet.cli("compare", "rows.csv", *prompts, *flags, "--out", "both.xlsx").stdout
    assert "prompt 2 is ahead of prompt 1" in said
    command = leaders_command(said)
    assert command[2:] == ["rows.csv", *flags[:3], "--prompt", "Praise {name}"]
    assert "30 (100%)" in fleet.run(*command).stdout
    assert (len(model.requests), repeats(model)) == (12 + 30, 0)
    assert (fleet.folder / "both.xlsx").exists()


@pytest.mark.long
def test_a_comparison_goes_on_after_an_interruption_and_a_failing_provider(fleet, model):
    usual, answered = model.reply, []

    def flaky(body):
        if len(model.requests) % 7 == 0:
            return Failure(503)
        if len(answered) >= 40 and not is_second:
            return Failure(503)
        answered.append(json.dumps(body))
        return usual(body)

    model.reply, is_second = flaky, False
    command = ["compare", "rows.csv", "--job", JOBS[0], "--job", JOBS[1], "--models", "x,y"]
    command += ["--max-attempts", "1"]
    process = fleet.start("redraft", *command)
    until(lambda: len(answered) >= 40, what="some calls")
    process.send_signal(signal.SIGINT)
    assert process.wait(60) == 130
    is_second = True
    result = json.loads(fleet.cli(*command, "--json").stdout)
    assert (result["rows"], result["candidates"][0]["label"]) == (30, "b.toml with x")
    fleet.run(*leaders_command(fleet.cli(*command).stdout))
    assert len(answered) == len({*answered}) == 120


@pytest.mark.long
def test_the_app_the_api_and_the_console_show_it_too(fleet, model, page):
    usual = model.reply
    model.reply = lambda body: f"<b>{usual(body)}</b>"
    settings = dict(fleet.settings, base_url=model.url, model="x")
    jobs = [str(fleet.folder / each) for each in JOBS]
    options = {"gold": "right answer", "progress": False, "policy": {"max_attempts": 1}}
    comparison = App(**settings).compare(jobs, fleet.folder / "rows.csv", **options)
    url, id = fleet.server("redraft", "serve"), comparison.batch.id
    over_http = httpx.get(f"{url}/v1/batches/{id}/comparison?drafts=2").json()
    assert (over_http["findings"], len(over_http["drafts"])) == (comparison.findings, 2)
    page.goto(f"{url}/batches/{id}")
    page.click("#comparison")
    assert "b.toml is ahead" in page.inner_text("main")
    assert "<b>A poor item" in page.inner_text("#drafts tr:nth-child(2)")
    assert "most often" not in page.inner_text("main")
    page.click("#next-page")
    assert page.locator("#drafts tr").count() == 6
