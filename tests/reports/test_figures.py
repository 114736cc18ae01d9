"""After any series of reruns, cancels, ticks and decisions, every face gives the rows' own figures."""

import json
import re
import tempfile
from collections import Counter
from contextlib import suppress
from pathlib import Path

import pytest
from fastapi.testclient import TestClient
from hypothesis import HealthCheck, example, given, settings, strategies as st

from redraft import Conflict, NotFound, read_rows
from redraft.cli.main import execute
from redraft.llm.request import Reply
from redraft.reports.formatting import money, share
from redraft.web.server import create_server

STEPS = [
    *(
        "submit",
        "new prompt",
        "new check",
        "fewer rows",
        "tick",
        "reprocess",
        "cancel",
        "pause",
        "resume",
    ),
    *("one round", "drain", "approve", "retry", "reject", "undo", "audit"),
]
PRICES = {"scripted": {"input": 1000, "output": 3000}}
POLICY = {"max_attempts": 2, "review_below": 0.3, "backoff": {"initial": 60}}


class Night:
    """One batch, with a model that keeps its own bill."""

    def __init__(self, harness, folder):
        self.harness, self.client, self.batch = harness, harness.client, harness.client.batch("b")
        self.file, self.bill = Path(folder) / "rows.jsonl", 0
        self.prompt, self.terms, self.size = "p", ["cat", "hat"], 6
        harness.model.default = self.reply
        self.client.schedules.add(
            "n", "0 0 1 1 *", file=str(self.file), batch="b", policy=POLICY, budget_cost=9
        )
        self.do("submit")

    def reply(self, request):
        self.bill += 0.01 + 0.006
        text = ("cat hat", "cat", "dog", "cat hat bat")[len(self.harness.model.requests) % 4]
        return Reply(text, input_tokens=10, output_tokens=2)

    def do(self, step):
        self.prompt += "!" * (step == "new prompt")
        self.terms = [*self.terms, "bat"][:3] if step == "new check" else self.terms
        self.size = max(1, self.size - (step == "fewer rows"))
        rows = [{"id": n, "prompt": self.prompt, "contains": self.terms} for n in range(self.size)]
        self.file.write_text("".join(json.dumps(row) + "\n" for row in rows))
        with suppress(Conflict, NotFound):
            if step in STEPS[:4]:
                self.client.submit_batch("generate", read_rows(self.file), name="b", policy=POLICY)
            elif step == "tick":
                self.client.schedules.run("n")
                self.harness.drain()
            elif step in ("one round", "drain"):
                self.harness.drain() if step == "drain" else self.harness.advance(0)
            elif step in ("approve", "retry", "reject", "undo"):
                for row in self.batch.page(limit=3):
                    with suppress(Conflict):
                        getattr(self.client, step)(row.session_id, seen=row.revision)
            else:
                getattr(self.batch, step)()


def tile(html, label):
    return re.search(f"<span>{label}</span><strong>(.*?)</strong><small>(.*?)<", html).groups()


def check(night, web, capsys):
    rows, status, report = [*night.batch.results()], night.batch.status(), night.batch.report()
    counts, cost = Counter(row.status for row in rows), pytest.approx(night.bill)
    passed, overview = counts["passed"], night.client.overview()
    assert {name: n for name, n in status.counts.items() if n} == counts == +Counter(overview.rows)
    assert (status.usage.cost, overview.total("cost") / 1e9, status.reserved_cost) == (
        cost,
        cost,
        0,
    )
    assert sum(row.usage.cost for row in rows) + report.replaced.cost == cost
    attempts = sum(each.usage.cost for each in report.by_attempt)
    assert attempts + report.unscored.cost + report.replaced.cost == cost
    by_score = [row for row in rows if row.reason == "threshold"]
    assert sum(each.passed for each in report.by_attempt) == len(by_score)
    assert status.passed_first == sum(len(row.attempts) == 1 for row in by_score)
    assert status.standing != "done" or (
        passed and {*counts} <= {"passed", "exhausted", "rejected"}
    )
    assert night.client.inbox_counts().total == len(night.client.inbox())

    served = web.get("/v1/batches/b").json()
    assert (served["pass_rate"], served["usage"]["cost"]) == (passed / len(rows), cost)
    for path in ("/", f"/batches/{status.id}", f"/batches/{status.id}/report"):
        html = web.get(path).text
        assert tile(html, "Passed")[1].startswith(f"{passed} of {len(rows)} rows"), path
        assert (tile(html, "Passed")[0], tile(html, "Cost")[0]) == (
            share(passed, len(rows)),
            money(status.usage.cost),
        )
    metrics = web.get("/metrics").text
    assert f'redraft_batch_rows{{status="passed"}} {passed}.0' in metrics
    assert sum(map(float, re.findall(r"(?m)^redraft_cost_dollars_total\S* (\S+)", metrics))) == cost
    where = [
        "--redis-url",
        night.harness.settings.redis_url,
        "--namespace",
        night.harness.settings.namespace,
    ]
    assert execute(["batch", "status", "b", *where]) == 0
    said = " ".join(capsys.readouterr().out.split())
    assert (
        f"in the end {passed} ({share(passed, len(rows))})" in said
        and f"cost {money(status.usage.cost)}" in said
    )


@pytest.mark.parametrize(
    "examples", [6, pytest.param(300, marks=[pytest.mark.long, pytest.mark.timeout(900)])]
)
def test_every_figure_agrees_with_the_rows_and_the_bill(new_harness, capsys, examples):
    @settings(
        max_examples=examples,
        deadline=None,
        derandomize=True,
        suppress_health_check=list(HealthCheck),
    )
    @given(st.lists(st.sampled_from(STEPS), min_size=3, max_size=12))
    @example(
        ["one round", "cancel", "tick", "new prompt", "drain", "reprocess", "fewer rows", "tick"]
    )
    def holds(steps):
        harness = new_harness(prices=PRICES)
        server = create_server(harness.settings)
        with (
            tempfile.TemporaryDirectory() as folder,
            TestClient(server, base_url="http://localhost") as web,
        ):
            night = Night(harness, folder)
            for number, step in enumerate(steps, 1):
                night.do(step)
                if examples > 6 or number % 4 == 0 or number == len(steps):
                    check(night, web, capsys)
            night.batch.purge(force=True)

    holds()
