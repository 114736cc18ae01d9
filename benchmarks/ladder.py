"""Replays recorded outcomes of real models through real workers, with a learned ladder.

    python -m benchmarks.ladder OUTCOMES.json [...]

A file has `prices` by model, and `rows`. A row has `[input tokens, output tokens, verdicts]` for
each model, where "0010" means that its third sample passed. Past the last sample, that one repeats.
"""

import argparse
import json
import re
import statistics
import sys
import threading
from collections import Counter
from pathlib import Path

from benchmarks.rig import Rig
from redraft import Client, Settings
from tests.support.model_server import Message, ModelServer

SHARES, RUNGS = (0.1, 0.25, 0.5), 5


def samples(data):
    """For each row and model: what a sample costs, and the verdicts."""
    return [
        [
            ((asked * price["input"] + said * price["output"]) / 1e6, verdicts)
            for (asked, said, verdicts), price in zip(row, data["prices"].values(), strict=True)
        ]
        for row in data["rows"]
    ]


def best_single_cost(rows):
    """What the model that passes most rows at one attempt costs for that."""
    columns = [*zip(*rows, strict=True)]
    return sum(cost for cost, _ in max(columns, key=lambda c: sum(v[0] == "1" for _, v in c)))


def best_loop(rows, budget, attempts):
    """The most rows that retries on any one model pass, round by round until the budget is used."""
    alone = ([[row[model]] for row in rows] for model in range(len(rows[0])))
    return max(best_in_hindsight(each, budget, rungs=attempts) for each in alone)


def best_in_hindsight(rows, budget, used=(), rungs=RUNGS):
    """The most rows that any fixed ladder passes, rung by rung until the budget is used."""
    if len(used) == rungs or not rows:
        return 0
    best = 0
    for model in range(len(rows[0])):
        left, passed, failing = budget, 0, []
        for row in rows:
            cost, verdicts = row[model]
            if cost > left:
                failing = []
                break
            left -= cost
            if verdicts[min(used.count(model), len(verdicts) - 1)] == "1":
                passed += 1
            else:
                failing.append(row)
        best = max(best, passed + best_in_hindsight(failing, left, (*used, model), rungs))
    return best


class Replay:
    """Answers for the recorded models, and keeps the provider's bill."""

    def __init__(self, data):
        self.data, self.asked, self.bill, self.lock = data, Counter(), 0, threading.Lock()

    def __call__(self, body):
        model, row = body["model"], int(re.search(r"Row (\d+)", json.dumps(body["messages"]))[1])
        asked, said, verdicts = self.data["rows"][row][[*self.data["prices"]].index(model)]
        limit, price = (
            body.get("max_tokens") or body["max_completion_tokens"],
            self.data["prices"][model],
        )
        with self.lock:
            sample = min(self.asked[row, model], len(verdicts) - 1)
            self.asked[row, model] += 1
            self.bill += (asked * price["input"] + min(said, limit) * price["output"]) / 1e6
        usage = {"prompt_tokens": asked, "completion_tokens": min(said, limit)}
        return Message(
            f"Sample {sample} of {model} is {'right' if verdicts[sample] == '1' else 'wrong'}.",
            "length" if said > limit else "stop",
            usage=usage | {"total_tokens": sum(usage.values())},
        )


def prompts(data):
    """Each is as long as the recorded one, so that its reserve is too."""
    for number, row in enumerate(data["rows"]):
        text = f"Row {number}." + " and" * max(asked for asked, _, _ in row)
        yield {"id": number, "prompt": text, "contains": "right", "guards": False}


def measure(path, runs, attempts):
    data = json.loads(path.read_text())
    rows = samples(data)
    for name, column in zip(data["prices"], zip(*rows, strict=True), strict=True):
        passed, cost = sum(each[0] == "1" for _, each in column), sum(each for each, _ in column)
        print(
            f"One attempt on {name} passes {passed} of {len(rows)} for ${cost:.2f}.",
            file=sys.stderr,
        )
    with Rig() as rig, ModelServer() as server:
        rig.redis()
        rig.env |= {"REDRAFT_BASE_URL": server.url, "REDRAFT_PRICES": json.dumps(data["prices"])}
        rig.redraft_worker("--processes", 2)
        client = rig.enter_context(Client(settings=Settings(redis_url=rig.env["BENCH_URL"])))
        policy = {"models": [*data["prices"]], "ladder": "learned", "max_attempts": attempts}
        for share in SHARES:
            budget, passed, spent = share * best_single_cost(rows), [], []
            for _ in range(runs):
                server.reply = replay = Replay(data)
                batch = client.submit_batch(
                    "generate",
                    prompts(data),
                    policy=policy | {"backoff": {"initial": 0}},
                    budget_cost=budget,
                    fresh=True,
                )
                passed.append(batch.wait(600).counts["passed"])
                spent.append(replay.bill)
                if replay.bill > budget:
                    raise AssertionError(f"${replay.bill} was billed under a cap of ${budget}.")
            best, mean = best_in_hindsight(rows, budget), statistics.mean(passed)
            print(
                f"| {path.stem} | {share:.0%} (${budget:.2f}) | {best_loop(rows, budget, attempts)} | "
                f"{best} | {mean:.1f} ({min(passed)} to {max(passed)}) | ${statistics.mean(spent):.2f} | "
                f"{sum(passed) / sum(spent):,.0f} |",
                flush=True,
            )
        server.shutdown()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="+", type=Path)
    parser.add_argument("--runs", type=int, default=5)
    parser.add_argument("--attempts", type=int, default=12)
    arguments = parser.parse_args()
    print("| Data | Budget | Best loop | Best fixed ladder | Learned | Spent | For a dollar |")
    print("|---|---|---|---|---|---|---|")
    for each in arguments.files:
        measure(each, arguments.runs, arguments.attempts)
