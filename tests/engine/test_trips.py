"""The trips to Redis that one row takes, and that none is saved at the cost of a paid reply."""

import pytest

from redraft import Job
from redraft.builtin.jobs import BUILT_IN, GenerateInput
from redraft.storage.redis.scripts import ScriptRunner


@pytest.fixture
def trips(monkeypatch):
    made, send = [], ScriptRunner.run

    def noted(self, name, /, **arguments):
        step = name.removeprefix("session/")
        if step in ("claim", "reserve", "checkpoint", "commit"):
            made.append(step + " with the charge" * bool(arguments.get("calls")))
        return send(self, name, **arguments)

    monkeypatch.setattr(ScriptRunner, "run", noted)
    return made


def test_with_free_checks_the_commit_stores_the_reply_and_its_charge(harness, trips):
    harness.model.default = "A cat."
    result = harness.run("generate", {"prompt": "Go.", "contains": "cat", "max_words": 5})
    assert trips == ["claim", "reserve", "commit with the charge"]
    assert (result.passed, result.usage.calls, result.usage.lost_calls) == (True, 1, 0)
    assert [each.usage.calls for each in harness.client.history(kind="call")] == [1]


def test_a_reply_is_stored_as_soon_as_a_check_makes_the_run_wait(harness, trips):
    harness.model.default = "A cat."
    result = harness.run("generate", {"prompt": "Go.", "regex": "cat"})
    assert trips == ["claim", "reserve", "checkpoint with the charge", "commit"]
    assert (result.passed, result.usage.calls) == (True, 1)


def test_a_reply_is_stored_before_a_jobs_own_code_sees_it(harness, trips):
    async def own(input, ctx):
        reply = await ctx.chat("Go.")
        trips.append("the job goes on")
        return reply

    harness.model.default = "A cat."
    assert harness.run(Job(own), None).passed
    assert trips == ["claim", "reserve", "checkpoint with the charge", "the job goes on", "commit"]


def test_a_reply_outlives_an_error_in_the_checks(new_harness, monkeypatch):
    harness, errors = new_harness(raise_errors=False), [OSError("for once")]

    def tidy(checks, draft, asked):
        if errors:
            raise errors.pop()
        return draft

    monkeypatch.setattr("redraft.checks.checks.Checks.tidy", tidy)
    harness.model.default = "A cat."
    result = harness.run("generate", {"prompt": "Go."})
    assert (result.passed, errors, result.usage.calls, len(harness.model.requests)) == (
        (True, [], 1, 1)
    )


def test_rows_share_their_scoring_only_while_their_checks_are_the_same():
    rows = [("One.", "cat"), ("Two.", "cat"), ("Two.", "dog")]
    first, second, third = (
        BUILT_IN["generate"].scoring_for(GenerateInput(prompt=prompt, contains=term))
        for prompt, term in rows
    )
    assert first is second and [each.name for each in third.scorers] == ["contains:dog"]
