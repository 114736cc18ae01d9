import json
import random
import re
import signal
import threading
import time

import httpx2
import pytest

from tests.support.basics import until
from tests.support.batch_provider import MODELS, BatchProvider
from tests.support.deployment import kill

BATCH = {"delivery": "batch"}


def answer(call):
    """A row needs one, two or three attempts. Its second draft gets as far as the judge."""
    row = int(re.search(r"row (\d+)", call.text)[1])
    if "You judge" in call.text:
        good = "fine" in call.text.rpartition("draft")[2]
        issues = [] if good else ["Say more."]
        return json.dumps(
            {
                "issues": issues,
                "grade": "excellent" if good else "poor",
                "score": 1 if good else 0.3,
            }
        )
    attempt = 2 if "Say more." in call.text else int("Give only" in call.text)
    return f"{'cat fine' if attempt == row % 3 else 'cat' if attempt else 'dog'} {row}"


@pytest.fixture
def provider():
    with BatchProvider() as server:
        server.reply = answer
        yield server
        server.shutdown()


def rows(count):
    return [
        {"id": n, "prompt": f"row {n}", "contains": "cat", "rubric": "Plain."} for n in range(count)
    ]


def connect(fleet, provider, kind="openai"):
    fleet.env |= provider.env
    fleet.set(model=MODELS[kind], app="", lease_seconds=3)


@pytest.mark.long
def test_a_run_is_collected_after_ctrl_c_a_redis_restart_and_a_kill_during_the_upload(
    new_deployment, new_redis, provider
):
    fleet = new_deployment((redis := new_redis("--appendonly", "yes")).url)
    connect(fleet, provider)
    given = [{"id": n, "prompt": f"row {n}", "contains": "fine"} for n in (0, 1, 3, 4)]
    (fleet.folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in given))
    command = ["run", "rows.jsonl", "--name", "rows", "--delivery", "batch", "--budget-cost", "1"]
    provider.holds = True
    first = fleet.start("redraft", *command)
    until(lambda: provider.batches and provider.latest.polls)
    first.send_signal(signal.SIGINT)
    assert first.wait(60) == 130
    assert f"4 calls to {MODELS['openai']} since" in first.log.read_text()
    assert provider.latest.id in fleet.command("batch", "status", "rows").stdout
    redis.kill()
    redis.start()

    def die(batch):
        provider.on_create = lambda batch: None
        for worker in second.children(recursive=True):
            worker.kill()

    provider.on_create, provider.holds = die, False
    second = fleet.start("redraft", *command)
    assert second.wait(120) == 0
    assert (provider.sizes, provider.billed_twice) == ([4, 2], [])
    assert fleet.client.batch("rows").status().spent_cost == pytest.approx(provider.bill)


@pytest.mark.long
def test_flower_the_console_and_the_api_show_what_is_at_the_provider(fleet, provider):
    connect(fleet, provider)
    provider.holds, web = True, httpx2.Client(timeout=60, trust_env=False)
    flower, console = fleet.server("redraft", "flower"), fleet.server("redraft", "serve")
    fleet.worker()
    batch = fleet.client.submit_batch("generate", rows(1), policy=BATCH)

    def shown(state):
        tasks = web.get(f"{flower}/api/tasks", params={"state": state}).json().values()
        return [task for task in tasks if task["name"] == "provider batch"]

    [task] = until(lambda: shown("STARTED"))
    [there] = batch.status().at_provider
    assert there.id in task["args"]
    assert task["received"] == pytest.approx(there.since.timestamp(), abs=2)
    for path in ("/", f"/batches/{batch.id}", f"/v1/batches/{batch.id}", "/v1/overview"):
        assert there.id in web.get(console + path).text
    assert "redraft_calls_at_provider 1.0" in web.get(f"{console}/metrics").text
    assert "since" in fleet.command("show", next(batch.results()).session_id).stdout
    provider.holds = False
    assert until(lambda: shown("SUCCESS"))[0]["result"] == "has ended: 1 succeeded"


@pytest.mark.long
@pytest.mark.timeout(900)
@pytest.mark.parametrize("kind", ["openai", "anthropic"])
def test_2000_rows_with_a_judge_are_each_billed_once_at_half_price_through_kills(
    fleet, provider, kind
):
    connect(fleet, provider, kind)
    workers, kills, lock = fleet.workers(2), [], threading.Lock()

    def replace(*indexes):
        with lock:
            for index in indexes:
                kill(workers[index])
                workers[index] = fleet.worker(wait=False)
                kills.append(index)

    def die_at_every_third_upload(batch):
        if len(provider.batches) % 3 == 0:
            replace(0, 1)

    provider.on_create = die_at_every_third_upload
    cap = {"openai": 1, "anthropic": 8}[kind]
    policy = BATCH | {"max_crashes": 50}
    batch = fleet.client.submit_batch("generate", rows(2000), policy=policy, budget_cost=cap)
    while not batch.status().settled:
        time.sleep(random.uniform(8, 16))
        replace(random.randrange(2))
    status = batch.status()
    print(
        f"{kind}: {len(kills)} kills, batches of {provider.sizes}, ${provider.bill:.4f} of ${cap}"
    )
    assert (status.counts["passed"], provider.billed_twice) == (2000, [])
    assert len(provider.billed) == status.usage.calls == 667 * 2 + 667 * 3 + 666 * 5
    assert all(call.half_price for call in provider.billed)
    assert status.spent_cost == pytest.approx(provider.bill)
    assert provider.bill < cap


@pytest.mark.parametrize(
    ("flags", "said"),
    [
        (
            ["--delivery", "batch", "--models", "openai:gpt-4o,local:x"],
            "'local:x' has no batch API",
        ),
        (["--delivery", "flex", "--models", MODELS["anthropic"]], "has no flex tier"),
        (["--ladder", "learned", "--models", "openai:gpt-4o, box:x"], "'box:x' has none"),
    ],
)
def test_a_model_that_lacks_the_delivery_or_a_price_is_refused_at_the_submit(fleet, flags, said):
    (fleet.folder / "rows.jsonl").write_text('{"prompt": "row 1"}\n')
    assert said in fleet.command("batch", "submit", "rows.jsonl", *flags, code=2).stderr
    assert fleet.client.batches() == []
