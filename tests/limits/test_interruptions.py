"""An interruption, a hanging server or a wrong key takes little of a budget, and no row."""

import signal
import threading
import time

import httpx2
import pytest

from tests.support.basics import until
from tests.support.deployment import kill
from tests.support.model_server import DROP, Failure, Message, words

ROWS, EACH = 1000, (30 * 0.15 + 64 * 0.6) / 1e6
RUN = ("run", "rows.csv", "--name", "b", "--budget-cost", round(10 * ROWS * EACH, 2))
REPLY = Message(words(64), usage={"prompt_tokens": 30, "completion_tokens": 64, "total_tokens": 94})


class Provider:
    """Answers in 0.3 s unless it hangs, and bills every call that it gets."""

    def __init__(self, fleet, model):
        self.model, self.awake = model, threading.Event()
        self.awake.set()
        model.reply = self.reply
        fleet.set(model="gpt-4o-mini", base_url=model.url, lease_seconds=2)
        lines = "".join(
            f"Describe the product number {n} in a few sentences.\n" for n in range(ROWS)
        )
        (fleet.folder / "rows.csv").write_text(f"prompt\n{lines}")

    def reply(self, body):
        if not self.awake.is_set():
            self.awake.wait()
            return DROP
        time.sleep(0.3)
        return REPLY

    def check(self, fleet):
        status = fleet.client.batch("b").status()
        bill, cap = len(self.model.requests) * EACH, status.budget.cost
        print(f"\n{status.usage.lost_calls} lost, {status.spent_cost / cap:.0%} of the cap counted")
        assert status.counts["passed"] == ROWS and status.usage.lost_calls > 0
        assert bill <= status.spent_cost + 1e-9 < 0.6 * cap


@pytest.mark.long
@pytest.mark.parametrize("how", ["kill", "ctrl-c"])
def test_a_cap_of_ten_times_the_cost_outlasts_three_interruptions(fleet, model, how):
    provider = Provider(fleet, model)
    for calls in (10, 300, 600):
        run = fleet.start("redraft", *RUN)
        until(lambda: len(model.requests) >= calls, 60)  # noqa: B023
        provider.awake.clear()
        until(lambda: model.in_flight > 5)
        if how == "kill":
            kill(run, *run.children(recursive=True))
        else:
            run.send_signal(signal.SIGINT)
            assert run.wait(60) == 130
        provider.awake.set()
    model.most_in_flight = 0
    fleet.cli(*RUN)
    provider.check(fleet)
    assert model.most_in_flight > 30


@pytest.mark.long
def test_and_a_server_that_hangs(fleet, model):
    provider = Provider(fleet, model)
    run = fleet.start("redraft", *RUN, "--policy", '{"timeout": 3}')
    until(lambda: len(model.requests) >= 300, 60)
    provider.awake.clear()
    time.sleep(10)
    provider.awake.set()
    assert run.wait(120) == 0
    provider.check(fleet)


@pytest.mark.long
def test_a_run_with_a_wrong_key_stops_soon_and_the_same_command_goes_on(fleet_with_model, model):
    fleet = fleet_with_model
    (fleet.folder / "rows.csv").write_text("prompt\nOne.\nTwo.\nThree.\nFour.\n")
    model.script(Failure(401, "invalid_api_key", "Incorrect API key."))
    stopped = fleet.cli("run", "rows.csv", "--name", "b", code=1)
    assert "Incorrect API key" in stopped.stdout + stopped.stderr
    assert fleet.client.batch("b").status().counts["failed"] == 0
    model.script("OK")
    assert "4 (100%)" in fleet.cli("run", "rows.csv", "--name", "b").stdout


def test_failed_sessions_are_retried_from_the_terminal_and_over_http(fleet_with_model, model):
    fleet = fleet_with_model
    fleet.worker()
    model.script(Failure(400, "context_length_exceeded"))
    session = fleet.client.submit("generate", {"prompt": "Go."})
    assert session.wait(30).status == "failed"
    assert "1 session will run again" in fleet.command("retry-failed", "--job", "generate").stdout
    assert session.wait(30).status == "failed"
    model.script("OK")
    url = f"{fleet.server('redraft', 'serve')}/v1/sessions/retry-failed"
    assert httpx2.post(url, json={}).json() == {"reopened": 1}
    assert session.wait(30).passed
