"""Calls that share one command to Redis."""

import asyncio

import pytest
from redis import ResponseError

from redraft import Client, Settings
from redraft.storage.redis.address import Address
from redraft.storage.redis.leases import Lease
from redraft.storage.store import Store


def scripts_run(db):
    return db.info("commandstats").get("cmdstat_evalsha", {}).get("calls", 0)


def test_neighbours_share_a_command_and_each_has_its_own_reply_or_error(new_redis):
    server = new_redis()
    Client(server.url, namespace="n").ping()
    for id in "abd":
        server.db.hset(f"n:session:{id}", "status", "queued")
    server.db.hset("n:journal:a", "k", '"first"')
    server.db.set("n:journal:b", "junk")
    server.db.hset("n:journal:d", mapping={"k": '"last"', ".": '"dot"'})

    async def read(*wanted):
        store = Store(Address(server.url), Settings(namespace="n"))
        reads = (store.scripts.run("session/read_checkpoints", id=id) for id in wanted)
        found = await asyncio.gather(*reads, return_exceptions=True)
        await store.close()
        return found

    asyncio.run(read("a"))
    before = scripts_run(server.db)
    first, error, missing, dot, last = asyncio.run(read("a", "b", "c", ".", "d"))
    assert (first, missing, dot, last[:2]) == (["k", '"first"'], None, None, ["k", '"last"'])
    assert isinstance(error, ResponseError) and "WRONGTYPE" in str(error)
    assert scripts_run(server.db) == before + 1


@pytest.mark.parametrize("rows", [1, 300])
def test_the_counters_of_rows_that_are_saved_together_add_up(harness, rows):
    harness.model.default = "one two"
    batch = harness.client.submit_batch(
        "generate", [{"prompt": f"Row {n}", "guards": False} for n in range(rows)]
    )
    harness.drain()
    stored = harness.db.hgetall(f"{harness.prefix}batch:{batch.id}")
    counts = {
        name: int(stored[name]) for name in ("passed", "calls", "output_tokens", "spent_tokens")
    }
    assert counts == {
        "passed": rows,
        "calls": rows,
        "output_tokens": 2 * rows,
        "spent_tokens": 4 * rows,
    }
    assert {stored.get(name, "0") for name in ("queued", "running", "sent", "held_tokens")} == {"0"}


def test_the_list_of_jobs_takes_no_other_counter_for_one(new_redis):
    server = new_redis()
    client = Client(server.url, namespace="n")
    for key in "ab":
        client.submit("describe", "a mug", key=key, tenant="acme")
    assert {"sessions:queued", "backlog:default"} < {*server.db.hkeys("n:stats")}

    async def jobs():
        store = Store(Address(server.url), Settings(namespace="n"))
        names = await store.fleet.jobs()
        await store.close()
        return names

    assert asyncio.run(jobs()) == ["describe"]


def test_a_workers_writes_wait_out_a_redis_that_refuses_them(new_redis):
    server = new_redis()
    Client(server.url, namespace="n").ping()
    leases = [Lease(id, "w:1") for id in "abc"]
    for lease in leases:
        server.db.hset(f"n:session:{lease.id}", "token", lease.token)
    server.db.config_set("min-replicas-to-write", 1)

    async def save():
        store = Store(Address(server.url), Settings(namespace="n"), patient=True)
        saving = asyncio.gather(
            *(store.leases.checkpoint(each, checkpoints={"k": "1"}) for each in leases)
        )
        while store.link._failures < 2:
            assert not saving.done(), saving
            await asyncio.sleep(0.01)
        server.db.config_set("min-replicas-to-write", 0)
        replies = await saving
        await store.close()
        return replies

    assert asyncio.run(save()) == ["ok"] * 3 and len(server.db.keys("n:journal:*")) == 3
