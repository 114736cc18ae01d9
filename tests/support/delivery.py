"""What the tests of batch delivery share."""

import json
import re

import pytest

from redraft.client.synchronous import wait_for
from tests.support.batch_provider import MODELS
from tests.support.scripted import use_real_models

BATCH = {"delivery": "batch"}
VERDICT = json.dumps({"issues": [], "grade": "excellent", "score": 1})
every_provider = pytest.mark.parametrize("kind", MODELS)


def number(call):
    return int(re.search(r"row (\d+)", call.text)[1])


def answer(call):
    """Odd rows need a second attempt."""
    if "You judge" in call.text:
        return VERDICT
    return f"{'cat' if number(call) % 2 == 0 or 'Give only' in call.text else 'dog'} for row {number(call)}"


def rows(count, **more):
    return [{"id": n, "prompt": f"row {n}", "contains": "cat"} | more for n in range(count)]


def submit(worker, rows, policy=BATCH, **terms):
    return worker.client.submit_batch("generate", rows, name="rows", policy=policy, **terms)


def sent(worker, provider, rows, **terms):
    """A batch whose first round is at the provider, and stays there."""
    provider.holds = True
    batch = submit(worker, rows, **terms)
    wait_until(worker, lambda: batch.status().at_provider)
    return batch


def wait_until(worker, condition, step=1):
    for _ in range(100):
        worker.advance(step)
        if condition():
            return
    raise AssertionError("It never happened.")


def finish(worker, provider, batch, count):
    provider.holds = False
    worker.drain()
    status = batch.status()
    assert (status.state, status.counts["passed"], status.at_provider) == ("done", count, [])
    assert provider.billed_twice == []
    assert status.spent_cost == pytest.approx(provider.bill)


def change_key(worker, monkeypatch, key):
    for name in ("OPENAI_API_KEY", "ANTHROPIC_API_KEY", "GOOGLE_API_KEY"):
        monkeypatch.setenv(name, key)
    wait_for(worker.model.close())
    use_real_models(worker)
