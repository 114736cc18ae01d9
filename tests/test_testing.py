"""The helpers that users test their own jobs with: no server, no model."""

import time

import pytest

from redraft import Context, Job, RedraftError, RetryLater, Score, verify_webhook
from redraft.builtin.webhook import _sign
from tests.support.scripted import failing, scoring


async def describe(name: str, ctx: Context) -> str:
    return await ctx.chat(f"Describe a {name} for {await ctx.ask('For whom?', once=True)}.")


def test_a_three_attempt_job_runs_on_scripts_and_skips_its_backoff(redraft):
    job = Job(describe)
    job.scorer(lambda name, draft: Score("steel" in draft, "Name the material."))
    result = redraft.run(
        job,
        "kettle",
        replies=["Nice.", "Shiny.", "In steel."],
        answers=["cooks"],
        policy={"backoff": {"initial": 3600}},
    )
    assert (result.output, len(result.attempts)) == ("In steel.", 3)
    assert "Name the material." in redraft.model.requests[1].messages[-1].content


def test_a_jobs_exception_fails_the_test_with_its_own_traceback(redraft):
    with pytest.raises(ZeroDivisionError):
        redraft.run(Job(failing(1, ZeroDivisionError), name="job"), None)


def test_scripts_that_do_not_fit_the_job_fail_the_test(redraft):
    with pytest.raises(AssertionError, match="no reply for call 1"):
        redraft.run("generate", {"prompt": "Hi"})
    with pytest.raises(RedraftError, match="no job 'describe'"):
        redraft.run("describe", None)
    redraft.model.default = "ok"
    with pytest.raises(AssertionError, match="never asked for 'yes'"):
        redraft.run(scoring(1), None, answers=["yes"])


def test_a_scripted_outage_is_waited_out(redraft):
    assert (
        redraft.run("generate", {"prompt": "Hi"}, replies=[RetryLater(), "Hello."]).output
        == "Hello."
    )


def test_the_environment_cannot_point_a_harness_at_a_real_redis(monkeypatch, request):
    monkeypatch.setenv("REDRAFT_REDIS_URL", "redis://127.0.0.1:1")
    assert request.getfixturevalue("redraft").run(scoring(1), None).passed


def test_a_webhooks_signature_covers_its_body_and_its_time():
    now = int(time.time())
    assert verify_webhook(b"{}", f"t={now},v1={_sign(b'{}', now, 's')}", "s")
    for header in (
        f"t={now},v1={_sign(b'[]', now, 's')}",
        f"t={now - 999},v1={_sign(b'{}', now - 999, 's')}",
        "é",
        None,
    ):
        assert not verify_webhook(b"{}", header, "s")
