"""A round of `redraft run` against a provider that limits, fails, goes down and bills."""

import random
import re
import signal
import threading
import time
from collections import Counter

from tests.support.basics import until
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

    def __call__(self, body):
        row, now = int(re.search(r"\d+", body["messages"][0]["content"])[0]), time.monotonic()
        with self.lock:
            if self.replies.total() >= self.outage_at:
                self.outage_ends = self.outage_ends or now + 4
                if now < self.outage_ends:
                    return Failure(503)
            if self.limit.take(now) or self.luck.random() < 0.01:
                self.refusals += 1
                return Failure(429, headers={"Retry-After": "1"})
            if row in self.poison:
                self.failures[row] += 1
                return Failure(500)
            self.replies[row] += 1
            thought = self.luck.randrange(body["max_tokens"] // 2)
            self.bill += 20 * INPUT_PRICE + (1 + thought) * OUTPUT_PRICE
            text = "cat" if self.replies[row] >= self.needs[row] else "dog"
        time.sleep(0.02)
        return Message(
            text, usage={"prompt_tokens": 20, "completion_tokens": 1, "total_tokens": 21 + thought}
        )


def hard_round(fleet, model, seed, rows, per_second):
    """Two Ctrl-Cs, a run to a tight budget, and one to the end. Gives the provider."""
    model.reply = provider = HardProvider(seed, rows, per_second)
    fleet.set(model="stand-in", base_url=model.url, prices=PRICES, max_output_tokens=100)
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

    for share in (0.2, 0.7):
        run = fleet.start("redraft", *command(cap))
        until(lambda: provider.replies.total() >= share * rows or run.poll() is not None, 120)  # noqa: B023
        run.send_signal(signal.SIGINT)
        assert run.wait(30) == 130
    fleet.cli(*command(cap), code=1)
    batch = fleet.client.batch("hard")
    status = batch.status()
    assert status.reason == "budget"
    assert 0.97 * cap < provider.bill <= cap, (
        "the budget is used, and holds by the provider's own bill"
    )
    assert abs(status.usage.cost - provider.bill) < 1e-6
    passed = {int(result.key) for result in batch.results() if result.passed}
    assert passed == {n for n in healthy if provider.replies[n] >= provider.needs[n]}
    assert len(provider.replies) > 0.98 * len(healthy), "first attempts go before retries"

    fleet.cli(*command(2 * cap), code=1)
    expected = {n: "passed" if n in healthy else "failed" for n in range(rows)}
    wrong = [
        (each.key, each.status, each.error)
        for each in batch.results()
        if each.status != expected[int(each.key)]
    ]
    assert wrong == [], wrong
    assert all(provider.replies[n] == provider.needs[n] for n in healthy), (
        "nothing is paid for twice"
    )
    assert max(provider.failures.values()) <= 30
    return provider
