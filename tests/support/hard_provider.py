"""A round of `redraft run` against a provider that limits, fails, goes down and bills."""

import random
import re
import signal
import threading
import time
from collections import Counter

from tests.support.basics import until
from tests.support.deployment import kill
from tests.support.limits import Bucket
from tests.support.model_server import Failure, Message

INPUT_PRICE, OUTPUT_PRICE = 1e-6, 4e-6
PRICES = '{"stand-in": {"input": 1, "output": 4}}'


class HardProvider:
    """Its rows are poison, or pass at their first or second attempt. It bills thinking that it does not show."""

    def __init__(self, seed, rows, per_second):
        self.luck = luck = random.Random(seed)
        self.poison = set(luck.sample(range(rows), rows // 20))
        self.needs = {n: luck.choice((1, 1, 1, 2)) for n in range(rows)}
        self.limit, self.lock = Bucket(per_second), threading.Lock()
        self.outage_at, self.outage_ends = luck.randrange(rows // 3, rows // 2), None
        self.replies, self.failures, self.bill, self.refusals = Counter(), Counter(), 0.0, 0
        self.cut = 0

    def __call__(self, body):
        number, now = re.search(r"\d+", body["messages"][0]["content"]), time.monotonic()
        with self.lock:
            if self.replies.total() >= self.outage_at:
                self.outage_ends = self.outage_ends or now + 4
                if now < self.outage_ends:
                    return Failure(503)
            if self.limit.take(now) or self.luck.random() < 0.15:
                self.refusals += 1
                return Failure(429, headers={"Retry-After": "1"})
            if not number:  # a canary
                self.bill += 20 * INPUT_PRICE + OUTPUT_PRICE
                return _billed("OK", "stop", 0)
            if (row := int(number[0])) in self.poison:
                self.failures[row] += 1
                return Failure(500)
            wanted = self.luck.randrange(400 if self.luck.random() < 0.01 else 50)
            thought = min(wanted, body["max_tokens"] - 1)
            self.bill += 20 * INPUT_PRICE + (1 + thought) * OUTPUT_PRICE
            if thought < wanted:
                self.cut += 1
                return _billed("", "length", thought)
            self.replies[row] += 1
            text = "cat" if self.replies[row] >= self.needs[row] else "dog"
        time.sleep(0.02)
        return _billed(text, "stop", thought)


def _billed(text, ending, thought):
    usage = {"prompt_tokens": 20, "completion_tokens": 1, "total_tokens": 21 + thought}
    return Message(text, ending, usage=usage)


def hard_round(fleet, model, seed, rows, per_second):
    """Two Ctrl-Cs and a kill under a tight budget, a run to that budget, and one to the end."""
    model.reply = provider = HardProvider(seed, rows, per_second)
    fleet.set(model="stand-in", base_url=model.url, prices=PRICES, lease_seconds=2)
    (fleet.folder / "rows.csv").write_text(
        "id,prompt\n" + "".join(f"{n},Row {n}.\n" for n in range(rows))
    )
    healthy = set(range(rows)) - provider.poison
    each = 20 * INPUT_PRICE + 25.5 * OUTPUT_PRICE
    cap = round(0.9 * each * sum(provider.needs[n] for n in healthy), 6)

    def command(budget):
        return (
            "run",
            "rows.csv",
            "--name",
            "hard",
            "--contains",
            "cat",
            "--backoff",
            "0.1",
            "--budget-cost",
            str(budget),
        )

    for share in (0.2, 0.5, 0.7):
        run = fleet.start("redraft", *command(cap))
        until(lambda: provider.replies.total() >= share * rows or run.poll() is not None, 120)  # noqa: B023
        if share == 0.5:
            kill(run, *run.children(recursive=True))
        else:
            run.send_signal(signal.SIGINT)
            assert run.wait(30) == 130
    fleet.cli(*command(cap), code=1)
    batch = fleet.client.batch("hard")
    status = batch.status()
    assert status.reason == "budget"
    usage, lost, used = status.usage, status.usage.lost_calls, provider.bill / cap
    assert used <= 1, "the budget holds by the bill"
    assert usage.cost + usage.lost_cost > 0.97 * cap, "it is used up"
    assert usage.lost_cost < 0.2 * cap, "the calls that the kill met had reserved at most a fifth"
    assert usage.cost - 1e-6 < provider.bill < usage.cost + usage.lost_cost + 1e-6

    fleet.cli(*command(2 * cap), code=1)
    expected = {n: "passed" if n in healthy else "failed" for n in range(rows)}
    wrong = [
        (each.key, each.status, each.error)
        for each in batch.results()
        if each.status != expected[int(each.key)]
    ]
    assert wrong == [], wrong
    twice = sum(provider.replies[n] - provider.needs[n] for n in healthy)
    assert twice <= lost, "only a call that was cut off is paid for twice"
    assert max(provider.failures.values()) <= 30
    provider.used, provider.lost = used, lost
    return provider
