"""Made tests/fixtures/format-1.json, and knows what should become of it.

That file stands for what users have stored, so it is never made again. A new format gets a new one.
"""

import json
import sys
import time

import redis

from redraft import Job, Policy
from redraft.testing import Harness

NAMESPACE = "format-1"
ROWS = [{"id": "a", "prompt": "p"}, {"id": "b", "prompt": "p", "contains": "cat"}, {"id": "a"}]


async def interview(topic, ctx):
    question = await ctx.chat(f"Ask about {ctx.plan.current_step_text}")
    return await ctx.ask(question)


def jobs():
    job = Job(interview, policy=Policy(keep_drafts=True))
    job.planner(lambda: {"one": ["tea"], "two": ["cake"]})
    job.step(lambda: "Be kind.", name="rules", phase="init", role="system")
    return [job]


def fill(harness):
    harness.include(*jobs())
    harness.model.default = "a dog ☃"
    cat = {"prompt": "p", "contains": "cat"}
    harness.run("generate", {"prompt": "p"}, key="passed")
    harness.run("generate", cat, key="review", policy={"review_below": 0.5, "max_attempts": 1})
    harness.run("interview", "t", key="question", answers=["Green."])
    harness.review("review", "a dog", key="caller", input=cat)
    harness.client.submit("generate", cat, key="backoff", policy={"backoff": {"initial": 600}})
    batch = harness.client.submit_batch("generate", ROWS, name="rows", budget_tokens=9000)
    harness.advance(0)
    batch.pause()
    harness.client.submit("generate", cat, key="queued")
    harness.client.schedules.add("yearly", "0 0 1 1 *", reprocess="rows")


def finish(harness, now):
    harness._clock.offset = now - time.time()
    harness.include(*jobs())
    harness.model.default = "a cat"
    client = harness.client
    assert client.submit("generate", {"prompt": "p"}, key="passed").created is False
    for waiting in client.inbox():
        client.answer(
            waiting.session_id, waiting.question.id, "Lemon."
        ) if waiting.question else client.retry(waiting.session_id)
    assert harness.review("review", "a cat", key="caller").best_attempt == 2
    assert client.submit_batch("generate", ROWS, name="rows").submitted.kept == 2
    harness.drain()
    results = {result.key: result for result in client.list(status="passed")}
    assert results.keys() == {
        "passed",
        "review",
        "question",
        "caller",
        "backoff",
        "queued",
        "a",
        "b",
    }
    assert results["question"].output == ["Green.", "Lemon."]
    assert len(harness.model.requests) == 4, "only review, backoff, queued and row b need a call"
    assert [(each.name, each.reprocess) for each in client.schedules.list()] == [("yearly", "rows")]


def dump(db):
    readers = {
        "hash": db.hgetall,
        "list": lambda key: db.lrange(key, 0, -1),
        "zset": lambda key: dict(db.zrange(key, 0, -1, withscores=True)),
    }
    return {
        key: [db.type(key), readers[db.type(key)](key), db.ttl(key)]
        for key in sorted(db.keys(f"{NAMESPACE}:*"))
    }


def restore(db, keys):
    for key, (kind, value, ttl) in keys.items():
        if kind == "list":
            db.rpush(key, *value)
        else:
            db.hset(key, mapping=value) if kind == "hash" else db.zadd(key, value)
        if ttl > 0:
            db.expire(key, ttl)


if __name__ == "__main__":
    with Harness(redis_url=sys.argv[1], namespace=NAMESPACE) as source:
        fill(source)
        ids = [result.session_id for result in source.client.list()]
        results = {id: source.client.get(id).model_dump(mode="json") for id in ids}
        keys = dump(redis.Redis.from_url(sys.argv[1], decode_responses=True, protocol=2))
        print(
            json.dumps(
                {"now": time.time() + source._clock.offset, "keys": keys, "results": results},
                indent=1,
            )
        )
