"""Tenants on real workers, through the client, the commands and the API."""

import asyncio
import itertools
import json
import time

import httpx2
import pytest

from redraft import AsyncClient
from tests.support.basics import until
from tests.support.deployment import kill
from tests.support.model_server import last_prompt, words


def submit_backlog(fleet, job, input, count):
    async def run():
        async with AsyncClient(settings=fleet.settings) as client:
            for _ in range(count // 250):
                await asyncio.gather(
                    *(client.submit(job, input, tenant="acme") for _ in range(250))
                )

    asyncio.run(run())


@pytest.mark.parametrize("backlog", [500, pytest.param(5000, marks=pytest.mark.long)])
def test_a_single_session_overtakes_a_backlog(fleet, backlog):
    fleet.set(concurrency=4)
    fleet.worker()
    submit_backlog(fleet, "work", {"sleep": 0.1}, backlog)
    single = fleet.client.submit("work", {}, tenant="globex")
    submitted = time.time()
    assert single.wait(60).passed
    starts = {line[0]: float(line[3]) for line in fleet.ledger.lines("start")}
    ahead = sum(submitted < at < starts[single.id] for at in starts.values())
    print("sessions ahead of it:", ahead)
    assert ahead <= 8
    assert fleet.client.tenant("acme").purge(force=True) == backlog


@pytest.mark.parametrize(
    ("limit", "backlog"),
    [
        ({"requests_per_minute": 300}, 250),
        pytest.param({"requests_per_minute": 300}, 5000, marks=pytest.mark.long),
        pytest.param({"in_flight": 1}, 5000, marks=pytest.mark.long),
    ],
)
def test_a_single_session_overtakes_a_backlog_at_a_limit(fleet_with_model, model, limit, backlog):
    fleet, asked = fleet_with_model, []
    model.reply = lambda body: (asked.append(last_prompt(body)), time.sleep(0.2), "Fine.")[-1]
    fleet.set(rate_limits=json.dumps({"*": limit}), concurrency=50)
    fleet.worker()
    submit_backlog(fleet, "generate", {"prompt": "crowd"}, backlog)
    until(lambda: fleet.client.tenant("acme").status().open["queued"] < 5, 120)
    single = fleet.client.submit("generate", {"prompt": "single"}, tenant="globex")
    until(lambda: single.get().status not in ("queued", "running"))
    before = len(asked)
    assert single.wait(60).passed
    print("calls ahead of it:", asked.index("single") - before)
    assert asked.index("single") - before <= 4


@pytest.mark.long
def test_a_budget_is_kept_through_a_kill_and_managed_by_commands_and_http(fleet_with_model, model):
    fleet = fleet_with_model
    fleet.set(max_output_tokens=50, lease_seconds=1)
    number = itertools.count(1)
    model.reply = lambda body: model.hang(body) if next(number) == 1 else words(41)
    doomed = fleet.worker()
    api = httpx2.Client(base_url=fleet.server("redraft", "serve") + "/v1")
    assert api.put("/tenants/acme/budget", json={"tokens": 600, "period": 9000}).is_success
    assert api.put("/tenants/acme/budget", json={"tokens": -1}).status_code == 422
    body = {"job": "generate", "input": {"prompt": "Hello."}, "tenant": "acme"}
    assert {api.post("/sessions", json=body).json()["tenant"] for _ in range(20)} == {"acme"}
    until(lambda: model.requests)
    kill(doomed)
    fleet.worker(env={"REDRAFT_LEASE_SECONDS": "5"})

    def waiting():
        listed = api.get("/sessions", params={"tenant": "acme"}).json()["items"]
        rest = [each for each in listed if not each["passed"]]
        return all("renews at" in (each["error"] or "") for each in rest) and rest

    until(waiting)
    status = api.get("/tenants/acme").json()
    assert model.tokens <= status["spent_tokens"] <= 600 and status["usage"]["lost_calls"] >= 1
    assert " of 600" in fleet.command("tenant", "status", "acme").stdout
    assert api.delete("/tenants/acme").status_code == 409

    fleet.command("tenant", "budget", "acme", code=2)
    assert "of 9,000" in fleet.command("tenant", "budget", "acme", "--tokens", "9000").stdout
    until(lambda: not any(api.get("/tenants/acme").json()["open"].values()))
    assert fleet.command("ls", "--tenant", "acme").stdout.count("passed") == 20
    fleet.command("tenant", "budget", "acme", "--cost", "5", "--period", "2h")
    assert fleet.client.tenant("acme").status().budget.period == 7200
    assert "20 sessions" in fleet.command("tenant", "purge", "acme").stdout


def test_rewriting_the_append_only_file_clears_purged_text(new_redis, new_deployment, tmp_path):
    redis = new_redis("--appendonly", "yes", "--appendfsync", "always", "--rdbcompression", "no")
    client = new_deployment(redis.url).client

    def on_disk():
        files = [each for each in (tmp_path / "redis-0").rglob("*") if each.is_file()]
        return any(b"private matter" in each.read_bytes() for each in files)

    client.submit("generate", {"prompt": "A private matter."}, tenant="acme")
    client.tenant("acme").purge(force=True)
    assert on_disk()
    redis.db.bgrewriteaof()
    until(
        lambda: redis.db.info()["aof_rewrites"] and not redis.db.info()["aof_rewrite_in_progress"]
    )
    until(lambda: len([*(tmp_path / "redis-0").rglob("*.incr.aof")]) == 1)
    assert not on_disk()
