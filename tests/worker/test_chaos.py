"""Seeded rounds of faults. CHAOS_SEED picks another series; `make chaos` runs the long ones."""

import os
import random
import time
from contextlib import ExitStack, closing

import pytest

from tests.support.basics import until
from tests.support.chaos import Chaos
from tests.support.deployment import kill
from tests.support.embedded import server_of
from tests.support.hard_nights import HardNights
from tests.support.hard_provider import hard_round
from tests.support.model_server import calling
from tests.support.postgres import Postgres

SEED = int(os.environ.get("CHAOS_SEED", 1))


@pytest.fixture
def chaos(new_redis, new_deployment):
    server = new_redis("--appendonly", "yes", "--appendfsync", "always")
    with ExitStack() as servers:

        def make(database="sqlite", **env):
            fleet, postgres = new_deployment(server.url), None
            if database == "postgres":
                postgres = servers.enter_context(closing(Postgres(durable=True)))
                fleet.use_database(postgres.url)
            return Chaos(fleet, server, SEED, env, postgres)

        yield make


LONG = [pytest.mark.long, pytest.mark.timeout(3600)]


@pytest.mark.parametrize(
    ("database", "sessions", "faults"),
    [
        pytest.param("postgres", 300, 13, marks=pytest.mark.timeout(900)),
        pytest.param("sqlite", 3000, 39, marks=LONG),
        pytest.param("postgres", 20_000, 200, marks=LONG),
    ],
)
def test_the_promises_hold_through_every_kind_of_fault(chaos, database, sessions, faults):
    verdict = chaos(database).run(sessions, faults)
    print(verdict)
    assert verdict.problems == {} and verdict.sessions >= sessions
    assert verdict.in_flight_at_faults > 0


@pytest.mark.long
def test_the_suite_fails_without_fencing(chaos):
    """A frozen worker may hold no session, or hear of its lost leases before it writes. So many are frozen."""
    problems = chaos(SABOTAGE="fencing").run(320, 8, kinds=["freeze"], patience=15).problems
    assert problems["gaps or repeats"] + problems["finished twice"] + problems["wrong verdict"] > 0


@pytest.mark.long
def test_the_suite_fails_if_a_stale_hand_over_is_written(chaos):
    verdict = chaos(SABOTAGE="hand-over").run(80, 3, kinds=["freeze_before_a_commit"])
    assert verdict.problems["brought back"] > 0


@pytest.mark.long
def test_the_suite_fails_without_the_due_index(chaos):
    assert chaos(SABOTAGE="due index").run(80, 2, kinds=["kill"], patience=6).problems["lost"] > 0


@pytest.mark.parametrize(
    "seed", [0, *(pytest.param(seed, marks=pytest.mark.long) for seed in range(1, 21))]
)
def test_killed_workers_never_take_a_batch_past_its_budget(fleet_with_model, model, seed):
    fleet, luck = fleet_with_model, random.Random(seed)
    cap = luck.randrange(15_000, 25_000)
    fleet.set(lease_seconds=1.5, concurrency=8, max_output_tokens=300)
    # Replies use nearly all that was reserved, so an uncounted call would show.
    model.reply = lambda body: time.sleep(random.uniform(0.02, 0.2)) or "word " * 298
    workers = fleet.workers(2)
    rows = ({"id": n, "prompt": "p"} for n in range(300))
    batch = fleet.client.submit_batch(
        "generate", rows, budget_tokens=cap, policy={"max_crashes": 9}
    )
    for worker, share in zip(workers, sorted(luck.uniform(0.1, 0.5) for _ in workers), strict=True):
        until(lambda share=share: model.tokens > share * cap)
        kill(worker)
    fleet.worker()
    status = batch.wait(120)
    until(lambda: not model.in_flight)
    print(f"seed {seed}: cap {cap}, server {model.tokens}, counted {status.spent_tokens}")
    assert status.reason == "budget"
    assert "lost replies" in fleet.command("batch", "status", batch.id).stdout
    assert status.usage.tokens < model.tokens <= status.spent_tokens <= cap


def memory_after_ten_batches(fleet, job, rows, passing):
    """One worker's size in MB after each of them."""
    worker, sizes = fleet.worker(), []
    for _ in range(10):
        batch = fleet.client.submit_batch(job, rows)
        assert batch.wait(300).counts["passed"] == passing
        batch.purge()
        sizes.append(worker.memory_info().rss / 2**20)
    print(f"MB after each {len(rows):,}:", [round(size) for size in sizes])
    return sizes


@pytest.mark.long
@pytest.mark.timeout(900)
def test_a_workers_memory_stays_flat_over_100_000_sessions(fleet):
    fleet.env["LEDGER"] = os.devnull
    rows = [{"id": n, "raises": "no" if n % 500 == 0 else None} for n in range(10_000)]
    sizes = memory_after_ten_batches(fleet, "work", rows, 9980)
    assert sizes[-1] - sizes[2] < 10


AGENT_APP = """
import pydantic_ai, redraft
app, agent = redraft.App(), pydantic_ai.Agent()

@agent.tool_plain
def stock(item: str) -> int:
    return len(item)

@app.job
async def clerk(row, ctx):
    return (await ctx.run_agent(agent, row["text"])).output
"""


@pytest.mark.long
@pytest.mark.timeout(900)
def test_a_workers_memory_stays_flat_over_4000_agents(fleet_with_model, model):
    fleet = fleet_with_model
    model.reply = lambda body: (
        "Fine." if body["messages"][-1]["role"] == "tool" else calling(("stock", {"item": "mug"}))
    )
    (fleet.folder / "clerks.py").write_text(AGENT_APP)
    fleet.set(app="clerks:app")
    rows = [{"id": n, "text": "word " * 4000} for n in range(400)]
    sizes = memory_after_ten_batches(fleet, "clerk", rows, 400)
    assert sizes[-1] - sizes[3] < 30


@pytest.mark.long
@pytest.mark.timeout(600)
@pytest.mark.parametrize(
    ("rows", "seed"),
    [(2000, SEED + n) for n in range(3)],
)
def test_a_run_comes_through_poison_rows_refusals_an_outage_and_a_tight_budget(
    fleet, model, rows, seed
):
    provider = hard_round(fleet, model, seed, rows, per_second=100)
    print(
        f"{provider.replies.total()} replies, {provider.cut} cut, {provider.refusals} refusals, "
        f"{provider.lost} lost, {provider.used:.0%} of the cap billed"
    )


@pytest.mark.long
@pytest.mark.timeout(1200)
def test_a_nightly_file_comes_through_the_faults_of_its_embedded_redis(new_deployment, model):
    nights = HardNights(new_deployment(None), model, SEED)
    try:
        assert [nights.night(number) for number in range(3)] == [{}] * 3
    finally:
        nights.allowed = float("inf")
        if server := server_of(nights.data):
            server.kill()
    repeated = len(nights.replies) - len(set(nights.replies))
    print(f"{len(nights.replies)} replies, {repeated} repeated, {nights.excused} excused")
