"""Crashes between nodes, and stored data that is damaged."""

from collections import Counter

import pytest

from redraft import Job, Policy
from redraft.worker.graph import NODES
from tests.support.scripted import scoring, state


class Crash(Exception):
    pass


def eventful(calls):
    def counted(name, value=None):
        async def function(input, *rest):
            calls[name] += 1
            return value

        return function

    async def write(input, ctx):
        await ctx.step("look", counted("step"), input)
        return await ctx.chat(await ctx.ask("Topic?", once=True))

    job = Job(write, policy=Policy(max_crashes=9))
    job.step(counted("pre"), name="pre", phase="pre")
    job.step(counted("post"), name="post", phase="post")
    job.scorer(counted("gate", True), name="gate", gate=True)

    @job.scorer
    async def judge(input, draft, ctx):
        return await ctx.chat("Score it.", output=float)

    return job


@pytest.mark.parametrize(
    "node",
    [node for node in NODES if node.__name__ not in ("Rescore", "RunStages")],
    ids=lambda node: node.__name__,
)
@pytest.mark.parametrize("visit", [1, 2])
def test_a_crash_at_any_boundary_between_nodes_repeats_no_call(harness, monkeypatch, node, visit):
    calls, visits, original = Counter(), Counter(), node.run
    only_once = node.__name__ in ("HandleInterruption", "RunPostSteps")

    async def crashing(self, ctx):
        if (visits.update([node]) or visits[node]) != (1 if only_once else visit):
            return await original(self, ctx)
        if only_once and visit == 2:
            await original(self, ctx)  # these two are visited once, so crash on the way out too
        raise Crash

    monkeypatch.setattr(node, "run", crashing)
    harness.include(eventful(calls))
    harness.model.replies.extend(["first", 0.1, "second", 0.9])
    session, crashes = harness.client.submit("write", None), 0
    for _ in range(12):
        try:
            harness.advance(8)
            harness.advance(1.6)
        except Crash:
            crashes += 1
        if question := session.get().question:
            harness.client.answer(session.id, question.id, "tea")
    result = session.wait(0)
    assert (crashes, result.status, result.output) == (1, "passed", "second")
    assert [attempt.number for attempt in result.attempts] == [1, 2]
    assert (len(harness.model.requests), result.usage.calls, len(result.interactions)) == (4, 4, 1)
    assert calls == {"pre": 1, "step": 2, "gate": 2, "post": 1}


DAMAGE = {
    "progress": lambda db, key: db.hset(key("session"), "progress", "{not json"),
    "policy": lambda db, key: db.hset(key("session"), "policy", '{"threshold": "high"}'),
    "input": lambda db, key: db.hset(key("session"), "input", b"\xff\xfe"),
    "no input": lambda db, key: db.hdel(key("session"), "input"),
    "seq": lambda db, key: db.hset(key("session"), "seq", "x"),
    "no job": lambda db, key: db.hdel(key("session"), "job"),
    "status": lambda db, key: db.hset(key("session"), "status", "sideways"),
    "place": lambda db, key: db.hdel(key("session"), "place"),
    "lost attempts": lambda db, key: db.delete(key("attempts")),
    "session type": lambda db, key: db.set(key("session"), "junk"),
    "attempts type": lambda db, key: db.set(key("attempts"), "junk"),
    "journal type": lambda db, key: db.set(key("journal"), "junk"),
    "events type": lambda db, key: db.set(key("events"), "junk"),
    "drafts type": lambda db, key: db.set(key("drafts"), "junk"),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_corrupt_session_fails_alone_and_visibly(harness, damage):
    harness.include(job := scoring(0.5, 1, backoff={"initial": 60}))
    victim, neighbour = (harness.client.submit(job, n, key=str(n)) for n in range(2))
    harness.advance(0)
    DAMAGE[damage](harness.db, lambda kind: f"{harness.prefix}{kind}:{victim.id}")
    harness.advance(70)
    assert state(victim.wait(0)) == ("failed", "corrupt")
    assert neighbour.get().passed
    assert [result.session_id for result in harness.client.list(status="failed")] == [victim.id]
    assert harness.run(job, 0, key="0", rerun=True).passed
    harness.db.hdel(
        f"{harness.prefix}stats", "sessions:waiting"
    )  # a count cannot follow what was overwritten


def test_a_draft_that_is_its_reply_is_kept_though_a_check_raises(forgiving, monkeypatch):
    def broken(term, text, whole):
        raise RuntimeError("The check is broken.")

    monkeypatch.setattr("redraft.checks.gates.occurs", broken)
    result = forgiving.run("generate", {"prompt": "Go.", "contains": "tea"}, replies=["Paid for."])
    assert (*state(result), result.unscored_draft) == ("failed", "max_errors", "Paid for.")
    assert len(forgiving.model.requests) == 1


@pytest.mark.parametrize("node", ["Assess", "FinishAndWipe"])
def test_and_is_not_paid_for_again_after_a_crash_before_its_commit(harness, monkeypatch, node):
    async def crashing(self, ctx):
        raise Crash

    harness.model.replies.append("Paid for.")
    session = harness.client.submit("generate", {"prompt": "Go."})
    with monkeypatch.context() as patch, pytest.raises(Crash):
        patch.setattr(f"redraft.worker.graph.{node}.run", crashing)
        harness.advance(0)
    for seconds in (16, 1.6):  # the lease, and the grace after a silence
        harness.advance(seconds)
    assert (session.get().output, session.get().usage.calls) == ("Paid for.", 1)
