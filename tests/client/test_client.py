import asyncio
import inspect
import json
import math
import multiprocessing

import pytest
from hypothesis import HealthCheck, given, settings, strategies as st

from redraft import (
    AsyncBatch,
    AsyncClient,
    AsyncSession,
    Batch,
    Client,
    Conflict,
    InvalidInput,
    Job,
    NotFound,
    Policy,
    Score,
    Session,
)
from redraft.client.synchronous import Schedules
from redraft.schedules.api import AsyncSchedules
from tests.support.scripted import failing, scoring, state
from tests.support.storage import kinds_of_keys


async def echo(input):
    return input


def nested(depth):
    return json.loads("[" * depth + "]" * depth)


def test_the_same_key_and_input_give_the_same_session(harness):
    job = scoring(1)
    first = harness.run(job, {"a": 1, "b": 2}, key="k")
    again = harness.client.submit("scored", {"b": 2, "a": 1}, key="k")
    harness.drain()
    assert (again.id, again.created, job.calls) == (first.session_id, False, [1])
    with pytest.raises(Conflict, match="another input"):
        harness.client.submit(job, {"a": 2}, key="k")
    assert harness.run(job, {"a": 1, "b": 2}, key="k", rerun=True).output == "draft 2"
    assert harness.client.submit(job, 1).id != harness.client.submit(job, 1).id


def test_a_policy_is_validated_and_then_merged_deeply(harness):
    job = scoring(0, 0, backoff={"initial": 10, "jitter": 0}, threshold=0.5)
    with pytest.raises(InvalidInput, match="max_atempts"):
        harness.client.submit(job, None, policy={"max_atempts": 2})
    with pytest.raises(InvalidInput, match="threshold"):
        harness.client.submit(job, None, policy={"threshold": 80})
    result = harness.run(job, None, policy=Policy(max_attempts=2, backoff={"factor": 5}))
    assert [attempt.threshold for attempt in result.attempts] == [0.5, 0.5]
    assert [e.delay for e in harness.client.session(result.session_id).events() if e.delay] == [10]


def test_a_policy_is_fixed_at_the_first_pass(harness):
    harness.include(scoring(0.5, 0.5, 0.5))
    session = harness.client.submit("scored", None)
    harness.advance(0)
    harness.include(scoring(0.5, 0.5, 0.5, threshold=0.1))
    harness.drain()
    assert session.get().status == "exhausted"


def test_a_delayed_session_waits_its_time(harness):
    harness.include(job := scoring(1))
    session = harness.client.submit(job, None, delay=600, session_id="mine")
    harness.advance(500)
    assert (session.id, session.get().status, job.calls) == ("mine", "waiting", [])
    with pytest.raises(TimeoutError, match="it is waiting"):
        session.wait(0.05)
    harness.advance(101)
    assert session.wait(0).passed


def test_an_unknown_job_shows_at_once_and_fails_after_a_grace_period(harness):
    harness.include(scoring(1))
    session = harness.client.submit("scorde", None)
    assert state(session.get()) == ("waiting", "unknown_job")
    assert (
        session.get().error
        == "No worker knows the job 'scorde'. Workers know: generate, review, scored."
    )
    harness.drain()
    result = session.get()
    assert state(result) == ("failed", "unknown_job")
    assert (result.updated_at - result.created_at).total_seconds() == pytest.approx(600, abs=30)


def test_cancel_keeps_the_best_draft_and_leaves_a_final_session_alone(harness):
    harness.include(job := scoring(0.5, 1, backoff={"initial": 600}))
    session = harness.client.submit(job, None)
    harness.advance(0)
    assert (*state(session.cancel()), session.get().output) == ("cancelled", "caller", "draft 1")
    passed = harness.run(job, None)
    assert harness.client.cancel(passed.session_id) == passed
    assert job.calls == [1, 1, 2]


def test_list_pages_newest_first_and_filters(harness):
    ids = [
        harness.run(scoring(n % 2, name=f"job{n % 3}", max_attempts=1), n).session_id
        for n in range(12)
    ]
    waiting = harness.client.submit("job0", 12, delay=60).id

    def listed(**which):
        page = harness.client.list(limit=5, **which)
        found = [*page]
        while page.cursor:
            found += (page := harness.client.list(limit=5, cursor=page.cursor, **which))
        return [result.session_id for result in found]

    assert listed() == [waiting, *ids[::-1]]
    assert listed(status="passed") == ids[1::2][::-1]
    assert listed(job="job0", status="exhausted") == [ids[6], ids[0]]
    assert (listed(status="waiting"), listed(status="queued")) == ([waiting], [])


def test_purge_deletes_everything_but_an_open_session_needs_force(harness):
    done, open_ = (
        harness.run(scoring(1), None).session_id,
        harness.client.submit("scored", None, delay=9).id,
    )
    with pytest.raises(Conflict, match="still open"):
        harness.client.purge(open_)
    assert [
        harness.client.purge(done),
        harness.client.purge(open_, force=True),
        harness.client.purge(done),
    ] == [True, True, False]
    assert kinds_of_keys(harness) <= {
        "stats",
        "recipes",
        "posts",
        "lanes",
        "database",
        "departures",
    }
    with pytest.raises(NotFound):
        harness.client.wait(done, 5)


def test_results_expire_only_if_a_time_is_set(new_harness):
    for harness, left in ((new_harness(result_ttl=60), 0), (new_harness(), 1)):
        harness.run(scoring(1), None)
        harness.advance(3000 * 86400)
        assert harness.client.overview().sessions["passed"] == len(harness.client.list()) == left


@settings(
    max_examples=40, deadline=None, suppress_health_check=[HealthCheck.function_scoped_fixture]
)
@given(
    text=st.text(min_size=1)
    | st.sampled_from(["\0", '"\\', "\u2028\r\n", "👩‍👩‍👧", "é e\u0301", "\u202e", " "])
)
def test_any_unicode_text_goes_through_unchanged(harness, text):
    job = Job(echo)
    job.scorer(lambda input: Score(1, input, {input: input}))
    result = harness.run(job, text, key=text, rerun=True)
    assert (result.key, result.input, result.output, result.feedback) == (text,) * 4
    assert result.attempts[0].details == {text: text}


def test_values_at_the_limits_go_through(harness):
    for value in ("é" * 1_000_000, nested(64), 10**40, {"n": 0.1 + 0.2}):
        assert harness.run(Job(echo), value, key="k" * 1024, on_change="restart").output == value


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"input": "x" * 2_100_000}, "REDRAFT_MAX_BYTES"),
        ({"input": nested(65)}, "nested more than 64"),
        ({"input": "\ud800"}, "lone surrogate"),
        ({"input": math.nan}, "JSON"),
        ({"input": object()}, "JSON"),
        ({"key": "k" * 1025}, "1024 characters"),
        ({"key": ""}, "key"),
        ({"policy": {"max_attempts": 1001}}, "max_attempts"),
        ({"session_id": "a:b"}, "session id"),
        ({"queue": 'a"b'}, "queue name"),
        ({"job": "a b"}, "job name"),
        ({"delay": -1}, "delay"),
        ({"on_change": "ignore"}, "on_change"),
    ],
)
def test_what_is_over_a_limit_is_refused_with_the_cause(harness, arguments, cause):
    with pytest.raises(InvalidInput, match=cause):
        harness.client.submit(**{"job": "echo", "input": 1} | arguments)
    assert harness.db.keys(f"{harness.prefix}*") == []


def test_a_draft_or_a_journal_over_the_limit_fails_at_once(new_harness):
    harness, huge = new_harness(max_bytes=1024, raise_errors=False), failing(0, then="x" * 5000)

    async def hoarder(input, ctx):
        while True:
            await ctx.step("more", lambda: "x" * 1000)

    assert state(harness.run(Job(huge, name="huge"), None)) == ("failed", "too_large")
    assert huge.calls == 1
    assert "checkpoints are over the limit" in harness.run(Job(hoarder), None).error


def test_secrets_stay_out_of_results(new_harness, monkeypatch):
    monkeypatch.setenv("OTHER_API_KEY", "sk-from-the-environment")
    leak = ValueError("sk-configured, sk-from-the-environment and redis://user:hunter2@db/0")
    result = new_harness(api_key="sk-configured", raise_errors=False).run(
        Job(failing(9, leak), name="job"), None
    )
    assert result.error == "ValueError: ***, *** and redis://user:***@db/0"


def test_two_namespaces_share_a_redis_without_meeting(new_harness):
    one, other = new_harness(), new_harness()
    waiting = one.client.submit("scored", "one", session_id="same")
    assert other.run(scoring(1), "other", session_id="same").passed
    assert (waiting.get().status, waiting.get().input) == ("queued", "one")


def test_an_async_client_outlives_its_event_loop(harness):
    client = AsyncClient(settings=harness.settings)
    session = asyncio.run(client.submit("generate", {"prompt": "p"}))
    harness.model.default = "done"
    harness.drain()
    assert asyncio.run(session.wait(5)).output == "done"


def _submit_in_child(client):
    client.submit("job", 1, session_id="from-the-child")


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_client_survives_a_fork(harness):
    client = Client(settings=harness.settings)
    client.submit("job", 1)
    child = multiprocessing.get_context("fork").Process(target=_submit_in_child, args=(client,))
    child.start()
    child.join()
    assert client.get("from-the-child").status == "queued"


@pytest.mark.parametrize(
    ("plain", "awaited"),
    [
        (Client, AsyncClient),
        (Batch, AsyncBatch),
        (Session, AsyncSession),
        (Schedules, AsyncSchedules),
    ],
)
def test_the_sync_and_async_classes_have_the_same_methods(plain, awaited):
    def methods(kind):
        public = {
            name: member for name, member in inspect.getmembers(kind) if not name.startswith("_")
        }
        functions = {name: getattr(member, "fget", member) for name, member in public.items()}
        return {name: list(inspect.signature(each).parameters) for name, each in functions.items()}

    assert methods(plain) == methods(awaited)
