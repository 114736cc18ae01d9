"""Real workers against providers whose limits they are not told.

How much of a limit they use depends on the machine's speed, so that is measured by `make chaos`.
"""

import random
import threading
import time

import pytest

from tests.support.basics import until
from tests.support.limits import Bucket, Fixed, Sliding
from tests.support.model_server import Failure, last_prompt


class Limited:
    """Replies after 0.3 s, unless the limiter refuses. It counts calls, or their prompts' words."""

    def __init__(self, limiter, unit, retry_after):
        self.limiter, self.unit, self.retry_after = limiter, unit, retry_after
        self.lock, self.accepted, self.refusals = threading.Lock(), [], 0

    def __call__(self, body):
        size, now = len(last_prompt(body).split()) if self.unit == "tokens" else 1, time.monotonic()
        with self.lock:
            if wait := self.limiter.take(now, size):
                self.refusals += 1
                said = {
                    "whole": {"Retry-After": int(wait) + 1},
                    "exact": {"retry-after-ms": round(wait * 1000)},
                }
                return Failure(429, "rate_limit_exceeded", headers=said.get(self.retry_after, {}))
            self.accepted.append((now, size))
        time.sleep(0.3)
        return "OK"


@pytest.mark.long
@pytest.mark.parametrize("retry_after", ["whole", "exact", "none"])
@pytest.mark.parametrize(
    ("kind", "rate", "window", "unit"),
    [
        (Bucket, 5, 1, "calls"),
        (Sliding, 5, 1, "calls"),
        (Fixed, 40, 1, "calls"),
        (Bucket, 2000, 1, "tokens"),
        (Fixed, 2000, 5, "tokens"),
    ],
)
def test_a_fleet_uses_most_of_a_hidden_limit(
    fleet_with_model, model, kind, rate, window, unit, retry_after
):
    model.reply = provider = Limited(kind(rate, window), unit, retry_after)
    fleet_with_model.workers(2)
    calls = (30 if window == 1 else 90) * (rate // 100 if unit == "tokens" else rate)
    rows = [{"id": n, "prompt": "word " * (40, 160, 100)[n * n % 7 % 3]} for n in range(calls)]
    status = fleet_with_model.client.submit_batch("generate", rows).wait(150)
    seconds = (
        provider.accepted[-1][0] - provider.accepted[0][0] + window
    )  # the first window's allowance is there at once
    used, refusals = (
        sum(size for _, size in provider.accepted) / (rate * seconds),
        provider.refusals / calls,
    )
    print(
        f"\n{kind.__name__} {rate} {unit}/s, {retry_after} wait: {used:.0%} used, {refusals:.2f} refused"
    )
    assert status.counts["passed"] == calls
    assert used >= 0.85 and refusals < 0.2


def timed_run(fleet, model, name, refuses, rows=1000):
    """The seconds from the first call of `redraft run` to the last, on a model that takes 0.3 s."""

    def reply(body):
        if refusal := refuses(time.monotonic() - model.requests[0]["at"]):
            return refusal
        time.sleep(0.3)
        return "OK"

    model.requests.clear()
    model.reply = reply
    (fleet.folder / "rows.csv").write_text("prompt\n" + "".join(f"Row {n}.\n" for n in range(rows)))
    fleet.cli("run", "rows.csv", "--name", name, "--model", name)
    assert fleet.client.batch(name).status().counts["passed"] == rows
    return model.requests[-1]["at"] - model.requests[0]["at"]


@pytest.mark.long
@pytest.mark.parametrize("headers", [{}, {"Retry-After": 1}], ids=str)
def test_refusals_that_are_no_rate_limit_cost_little_time(fleet_with_model, model, headers):
    refusal, luck = Failure(429, headers=headers), random.Random(1)
    clean, at_random, at_first, midway = (
        timed_run(fleet_with_model, model, name, refuses, rows=2000)
        for name, refuses in {
            "clean": lambda time: None,
            "random": lambda time: luck.random() < 0.15 and refusal,
            "first": lambda time: time < 10 and refusal,
            "midway": lambda time: 2 < time < 12 and refusal,
        }.items()
    )
    print(f"\n{headers}: {clean=:.1f} s, {at_random=:.1f} s, {at_first=:.1f} s, {midway=:.1f} s")
    assert at_random < 2 * clean and max(at_first, midway) < 10 + 15 + clean


@pytest.mark.long
def test_single_sessions_sent_all_at_once_wait_in_line_and_grow_no_backoff(fleet_with_model, model):
    model.reply = provider = Limited(Bucket(40), "calls", "whole")
    client = fleet_with_model.client
    sessions = [
        client.submit("generate", {"prompt": f"{n}"}, policy={"max_errors": 1}) for n in range(200)
    ]
    fleet_with_model.worker()
    assert all(session.wait(60).passed for session in sessions)
    assert len(provider.accepted) == 200 and provider.refusals < 150
    assert not any(event.delay for session in sessions for event in session.events())


@pytest.mark.long
def test_after_an_outage_one_call_probes_and_then_all_go_on(fleet_with_model, model, shared_redis):
    model.script(Failure(503))
    fleet, rows = fleet_with_model, [{"prompt": f"{n}"} for n in range(100)]
    fleet.workers(2)
    batch, rate = fleet.client.submit_batch("generate", rows), f"{fleet.namespace}:rate:stand-in"
    until(lambda: '"probes":2' in (shared_redis.db.hget(rate, "pace") or ""))
    # Calls that were granted before the outage was noticed may still be on their way.
    until(lambda: not shared_redis.db.exists(f"{fleet.namespace}:in-flight"))
    model.most_in_flight, probed = 0, len(model.requests)
    model.reply = lambda body: time.sleep(0.3) or Failure(503)
    until(lambda: len(model.requests) > probed and not model.in_flight)
    assert model.most_in_flight == 1 and "unavailable" in batch.status().waiting_for
    model.script("fine")
    assert batch.wait(60).counts["passed"] == 100


def run_against(fleet, model, slots, seconds, rows, *flags):
    """`redraft run` against a server that works on `slots` calls at a time, and queues the others."""
    free = threading.Semaphore(slots)

    def reply(body):
        with free:
            time.sleep(seconds)
        return "OK"

    model.reply = reply
    (fleet.folder / "rows.csv").write_text("prompt\n" + "".join(f"Row {n}.\n" for n in range(rows)))
    fleet.cli("run", "rows.csv", "--name", "b", *flags)
    return fleet.client.batch("b").status()


@pytest.mark.long
def test_run_widens_by_itself_for_a_server_that_takes_many_calls(fleet_with_model, model):
    status = run_against(fleet_with_model, model, 1000, 1, 300)
    assert status.counts["passed"] == 300 and model.most_in_flight > 48


@pytest.mark.long
def test_and_stays_narrow_for_one_with_four_slots(fleet_with_model, model):
    status = run_against(fleet_with_model, model, 4, 0.2, 200, "--policy", '{"timeout": 6}')
    assert (status.counts["passed"], status.usage.lost_calls) == (
        200,
        0,
    ) and model.most_in_flight < 80


def test_the_users_own_celery_variables_do_not_reach_the_worker(fleet_with_model, model):
    (fleet_with_model.folder / "rows.csv").write_text("prompt\nOne.\n")
    (fleet_with_model.folder / "theirs.py").write_text(
        "raise SystemExit('It read their configuration.')"
    )
    theirs = dict.fromkeys(
        (
            "CELERY_BROKER_URL",
            "CELERY_BROKER_READ_URL",
            "CELERY_BROKER_WRITE_URL",
            "CELERY_RESULT_BACKEND",
        ),
        "nowhere://",
    )
    theirs |= {"CELERY_CONFIG_MODULE": "theirs", "CELERY_LOADER": "theirs:Loader"}
    assert "1 (100%)" in fleet_with_model.cli("run", "rows.csv", env=theirs).stdout
