"""The promises, one fault at a time, on real processes."""

import base64
import json
import re
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest
from redis import ResponseError

from redraft import Client, Unavailable
from tests.support.basics import free_port, until
from tests.support.deployment import kill, submit_many
from tests.support.model_server import Failure
from tests.support.redis_server import leaks
from tests.support.scripted import state

DURABLE = ("--appendonly", "yes", "--appendfsync", "always")


def started(fleet, session, times=1):
    """The (attempt, pid, time) of each start, once there are that many."""
    until(lambda: len(fleet.ledger.lines("start", session.id)) >= times, what="a start")
    return [(int(a), int(pid), float(at)) for a, pid, at in fleet.ledger.lines("start", session.id)]


def test_a_killed_workers_sessions_resume_within_the_lease_plus_two_seconds(fleet):
    fleet.set(lease_seconds=3)
    workers = {worker.pid: worker for worker in fleet.workers(2)}
    session = fleet.client.submit("work", {"hang_at": 1})
    kill(workers[started(fleet, session)[0][1]])
    killed = time.time()
    assert started(fleet, session, 2)[1][2] - killed < 3 + 2
    (fleet.folder / "go").touch()
    assert len(session.wait(30).attempts) == 1


@pytest.mark.parametrize("how", ["block", "sleep"])
@pytest.mark.long
def test_a_call_that_outlasts_three_leases_runs_once(fleet, how):
    fleet.set(lease_seconds=2)
    fleet.workers(2)
    session = fleet.client.submit("work", {how: 6.5})
    assert session.wait(60).passed
    assert len(started(fleet, session)) == 1


def test_a_frozen_worker_that_wakes_cannot_commit(fleet):
    fleet.set(lease_seconds=2)
    frozen = fleet.worker()
    session = fleet.client.submit("work", {"hang_at": 1, "scores": [0.9]})
    started(fleet, session)
    frozen.suspend()
    (fleet.folder / "go").touch()
    other = fleet.worker()
    result = session.wait(30)
    frozen.resume()
    kill(other)
    assert (
        fleet.client.submit("work", {}).wait(30).passed
    )  # so it is awake, and its old pass has ended
    assert session.get() == result


@pytest.mark.long
def test_a_long_backoff_runs_once_and_on_time_though_every_worker_was_killed(fleet):
    fleet.set(lease_seconds=1)
    worker = fleet.worker()
    session = fleet.client.submit(
        "work", {"scores": [0, 1]}, policy={"backoff": {"initial": 8, "jitter": 0}}
    )
    due = until(lambda: session.get().due_at).timestamp()
    kill(worker)
    fleet.worker()
    ready = time.time()
    assert session.wait(30).passed
    _, (attempt, _, at) = started(fleet, session)
    assert attempt == 2 and due <= at < max(due, ready) + 1.5


def keeps_going_through(fleet, fault):
    workers = fleet.workers(2)
    sessions = submit_many(fleet, "work", [{"scores": [0, 0, 1], "hang_at": 2}] * 40)
    with ThreadPoolExecutor() as background:
        waiting = background.submit(sessions[0].wait, 120)
        until(lambda: len(fleet.ledger.lines("start")) == 80)
        fault((fleet.folder / "go").touch)
        assert waiting.result().passed
    assert all(session.wait(60).passed for session in sessions)
    assert fleet.client.submit("work", {}).wait(30).passed
    assert [worker.poll() for worker in workers] == [None, None]
    return len(fleet.ledger.lines("start"))


def test_workers_and_waiting_clients_outlive_a_restart_of_redis_and_repeat_nothing(
    new_redis, new_deployment
):
    server = new_redis(*DURABLE, password="hunter2-secret")
    fleet = new_deployment(server.url)

    def restart(let_calls_return):
        server.kill()
        let_calls_return()
        with pytest.raises(Unavailable):  # which takes longer than a lease lasts
            fleet.client.ping()
        server.start()

    assert keeps_going_through(fleet, restart) == 40 * 3 + 1
    assert "is unavailable" in fleet.logs()
    assert "hunter2" not in fleet.logs()
    until(
        lambda: (
            "2 nodes online"
            in fleet.run("sh", "-c", "celery -A tests.support.jobs:celery status; true").stdout
        )
    )


@pytest.mark.long
def test_workers_and_waiting_clients_outlive_a_sentinel_failover(new_redis, new_deployment):
    master = new_redis("--repl-diskless-sync-delay", "0")
    replica = new_redis("--replicaof", "127.0.0.1", str(master.port))
    until(lambda: replica.db.info("replication")["master_link_status"] == "up")
    sentinel = new_redis(sentinel_for=master)
    until(
        lambda: [
            each
            for each in sentinel.db.sentinel_slaves("main")
            if each["master-link-status"] == "ok"
        ]
    )

    def fail_over(let_calls_return):
        master.db.set("mark", 1)
        until(lambda: replica.db.get("mark"))
        master.kill()
        let_calls_return()

    keeps_going_through(new_deployment(f"sentinel://127.0.0.1:{sentinel.port}/main"), fail_over)
    assert replica.db.info("replication")["role"] == "master"


@pytest.mark.parametrize("replicas", [1, pytest.param(2, marks=pytest.mark.long)])
def test_a_planned_failover_loses_no_acknowledged_submit(new_redis, replicas):
    master = new_redis("--repl-diskless-sync-delay", "0")
    others = [new_redis("--replicaof", "127.0.0.1", str(master.port)) for _ in range(replicas)]
    until(lambda: all(r.db.info("replication")["master_link_status"] == "up" for r in others))
    sentinel = new_redis(sentinel_for=master)
    until(lambda: [r["flags"] for r in sentinel.db.sentinel_slaves("main")] == ["slave"] * replicas)

    def has_begun():
        with suppress(ResponseError):  # until it has heard from a replica
            return sentinel.db.execute_command("SENTINEL FAILOVER", "main")

    ids = []
    with Client(f"sentinel://127.0.0.1:{sentinel.port}/main") as client:

        def submit():
            with suppress(Unavailable):
                ids.append(client.submit("work", {}).id)
            return sentinel.db.sentinel_master("main")["port"] != master.port

        submit()
        until(has_begun)
        until(submit)
        ids += [client.submit("work", {}).id for _ in range(20)]
    port = sentinel.db.sentinel_master("main")["port"]
    promoted = next(each for each in others if each.port == port)
    assert promoted.db.exists(*(f"redraft:session:{id}" for id in ids)) == len(ids)


def refused_in_time(client, **options):
    began = time.monotonic()
    with pytest.raises(Unavailable) as caught:
        client.submit("work", {}, **options)
    assert time.monotonic() - began < 10
    return str(caught.value)


@pytest.mark.long
def test_a_frozen_redis_gives_unavailable_and_submitting_again_gives_one_session(
    new_redis, new_deployment
):
    server = new_redis()
    client = new_deployment(server.url).client
    client.purge(client.submit("work", {}).id, force=True)
    server.process.send_signal(signal.SIGSTOP)
    refused_in_time(client, key="k")
    server.process.send_signal(signal.SIGCONT)
    assert [client.submit("work", {}, key="k").id] == [
        result.session_id for result in client.list()
    ]


def test_an_absent_redis_or_a_wrong_password_gives_unavailable_without_the_password(
    new_redis, new_deployment
):
    for port in (free_port(), new_redis(password="right").port):
        message = refused_in_time(new_deployment(f"redis://:hunter2@127.0.0.1:{port}").client)
        assert str(port) in message and "hunter2" not in message


def test_submits_are_refused_near_the_memory_limit_so_that_accepted_work_finishes(
    new_redis, new_deployment
):
    server = new_redis("--maxmemory", "20mb")
    fleet, sessions = new_deployment(server.url), []
    with pytest.raises(Unavailable, match="near its memory limit"):
        for _ in range(1000):
            sessions.append(
                fleet.client.submit("work", {"padding": "x" * 100_000, "scores": [0, 1]})
            )
    fleet.set(concurrency=4)
    fleet.worker()
    assert len(sessions) > 50 and all(session.wait(60).passed for session in sessions)
    server.db.config_set("maxmemory", "1mb")
    assert "memory" in refused_in_time(fleet.client)


def test_cancelling_with_no_worker_alive_holds_when_they_start(fleet, shared_redis):
    cancelled = fleet.client.submit("work", {})
    cancelled.cancel()
    fleet.worker()
    assert fleet.client.submit("work", {}).wait(30).passed
    assert (cancelled.get().status, fleet.ledger.lines("start", cancelled.id)) == ("cancelled", [])
    until(lambda: leaks(shared_redis.db, fleet.namespace) == [])


def test_cancelling_a_running_attempt_stops_it_within_two_seconds_and_keeps_the_best(fleet):
    fleet.set(lease_seconds=60)
    fleet.worker()
    session = fleet.client.submit("work", {"scores": [0.5], "hang_at": 2})
    started(fleet, session, 2)
    assert session.cancel().output == "draft 1"
    cancelled = time.time()
    assert float(until(lambda: fleet.ledger.lines("stopped", session.id))[0][0]) - cancelled < 2


def test_a_hung_call_ends_at_its_timeout_and_frees_its_slot(fleet):
    fleet.set(concurrency=1)
    fleet.worker()
    hung = fleet.client.submit("work", {"hang_at": 1}, policy={"timeout": 0.3, "max_errors": 2})
    assert fleet.client.submit("work", {}).wait(30).passed
    assert (*state(hung.wait(30)), hung.get().error) == (
        "failed",
        "max_errors",
        "TimeoutError: The attempt ran past the timeout of 0.3 s.",
    )


@pytest.mark.long
@pytest.mark.parametrize(
    ("job", "input"),
    [("plain", 600), ("work", {"block": 600})],
    ids=["a thread", "the loop"],
)
def test_a_process_that_is_stuck_is_recycled(fleet, job, input):
    fleet.set(stuck_seconds=0.5)
    fleet.start("redraft", "worker")
    stuck = fleet.client.submit(job, input, policy={"timeout": 0.3, "max_errors": 1})
    first = started(fleet, stuck)[0][1]
    if job == "plain":
        assert (stuck.wait(30).status, stuck.get().output) == ("failed", None)
    else:
        stuck.cancel()
    until(lambda: "Restarting" in fleet.logs())
    after = fleet.client.submit("work", {})
    assert after.wait(60).passed and started(fleet, after)[0][1] != first


@pytest.mark.long
def test_a_process_that_hangs_with_the_gil_is_restarted_and_says_where(fleet):
    fleet.set(stuck_seconds=0.5, lease_seconds=2)
    fleet.start("redraft", "worker")
    stuck = fleet.client.submit("work", {"holds_the_gil": True})
    started(fleet, stuck)
    stuck.cancel()
    until(lambda: "Restarting" in fleet.logs())
    assert re.search(r'jobs.py", line \d+ in work', fleet.logs())
    assert fleet.client.submit("work", {}).wait(60).passed


@pytest.mark.long
def test_a_session_that_kills_its_worker_fails_and_the_hundreds_beside_it_do_not(fleet):
    fleet.set(lease_seconds=1.5)
    innocents = submit_many(fleet, "work", [{"hang_at": 1}] * 300)
    killer = fleet.client.submit("work", {"kills": True, "sleep": 0.3})
    fleet.start("redraft", "worker")
    started(fleet, killer, 2)
    until(lambda: fleet.logs().count("Restarting") >= 2)
    (fleet.folder / "go").touch()
    assert state(killer.wait(120)) == ("failed", "max_crashes")
    assert all(session.wait(120).passed for session in innocents)
    assert len(started(fleet, killer)) in (3, 4), (
        "once more than max_crashes, if it had company the third time"
    )


def test_one_sessions_errors_never_count_against_another(fleet):
    fleet.worker()
    sessions = submit_many(
        fleet, "work", [{"raises": "no"}, {"sleep": 0.2}] * 50, policy={"max_errors": 1}
    )
    assert [session.wait(30).status for session in sessions] == ["failed", "passed"] * 50


@pytest.mark.long
def test_sigterm_drains_and_then_hands_the_rest_back_with_no_crash_counted(fleet):
    fleet.set(lease_seconds=600, drain_seconds=3)
    supervisor = fleet.start("redraft", "worker")
    hanging = fleet.client.submit("work", {"hang_at": 1}, policy={"max_errors": 1})
    started(fleet, hanging)
    finishing = fleet.client.submit("work", {"sleep": 1})
    started(fleet, finishing)
    supervisor.terminate()
    assert supervisor.wait(30) == 0
    assert (finishing.get().status, hanging.get().status, fleet.client.overview().workers) == (
        "passed",
        "queued",
        [],
    )
    (fleet.folder / "go").touch()
    fleet.worker()
    assert hanging.wait(30).passed
    assert fleet.client.overview().total("recovered_leases") == 0


@pytest.mark.long
def test_workers_stop_when_their_supervisor_is_killed(fleet):
    supervisor = fleet.start("redraft", "worker", "--processes", "2")
    until(lambda: len(fleet.client.overview().workers) == 2)
    children = supervisor.children()
    kill(supervisor)
    until(lambda: not any(child.is_running() and child.status() != "zombie" for child in children))


@pytest.mark.long
def test_a_job_that_only_newer_workers_know_waits_for_one(fleet):
    fleet.worker()
    session = fleet.client.submit("newer", None)
    until(lambda: session.get().due_at)
    assert "No worker knows the job 'newer'" in session.get().error
    fleet.worker(env={"NEWER_JOB": "1"})
    assert (session.wait(60).output, session.get().error) == ("from a newer worker", None)


@pytest.mark.long
def test_workers_with_wrong_clocks_change_nothing(fleet):
    fleet.set(concurrency=5)
    for skew in (-86400, 86400):
        fleet.worker(env={"CLOCK_SKEW": str(skew)})
    began = time.time()
    policy = {"backoff": {"initial": 1, "jitter": 0}, "max_age": 600}
    results = [
        s.wait(60)
        for s in submit_many(fleet, "work", [{"scores": [0, 1], "sleep": 0.2}] * 20, policy=policy)
    ]
    assert len({pid for _, _, pid, _ in fleet.ledger.lines("start")}) == 2
    assert len(fleet.ledger.lines("start")) == 40
    for first, second in (result.attempts for result in results):
        assert (
            began < first.started_at.timestamp() <= second.started_at.timestamp() - 1 < time.time()
        )


@pytest.mark.long
def test_a_question_and_a_post_step_survive_the_death_of_every_worker(fleet_with_model):
    fleet = fleet_with_model
    fleet.set(lease_seconds=2)
    worker = fleet.worker()
    asked, posting = (
        fleet.client.submit("asks", "How many?"),
        fleet.client.submit("flowing", "hang"),
    )
    question = asked.wait(30).question
    until(lambda: fleet.ledger.lines("post"))
    kill(worker)
    assert posting.get().passed
    fleet.client.answer(asked.id, question.id, 4)
    (fleet.folder / "go").touch()
    fleet.worker()
    assert (asked.wait(30).output, len(fleet.ledger.lines("step"))) == ("4 it is", 1)
    assert (posting.wait(30).post_errors, len(fleet.ledger.lines("post"))) == ({}, 2)


def test_no_user_content_reaches_celery_and_no_key_reaches_a_log(
    fleet_with_model, model, shared_redis
):
    fleet, heard = fleet_with_model, []
    fleet.set(api_key="sk-very-secret", log_format="json")
    model.script(Failure(400, message="Bad key sk-very-secret"))
    listener = shared_redis.db.pubsub()
    listener.psubscribe(
        **{f"{fleet.namespace}:celery:*": lambda message: heard.append(message["data"])}
    )
    thread = listener.run_in_thread(0.01, daemon=True)
    sessions = [
        fleet.client.submit("work", {"text": "PRIVATE", "scores": [0, 1]}, key="PRIVATE"),
        fleet.client.submit("work", {"raises": "PRIVATE"}, policy={"max_errors": 1}),
        fleet.client.submit("generate", {"prompt": "PRIVATE"}),
    ]
    assert "PRIVATE" not in str(shared_redis.db.lrange(f"{fleet.namespace}:celery:default", 0, -1))
    fleet.worker()

    def events():
        return "".join(base64.b64decode(json.loads(message)["body"]).decode() for message in heard)

    until(lambda: events().count("task-succeeded") == 2 and events().count("task-failed") == 2)
    thread.stop()
    assert "ValueError" in events() and "PRIVATE" not in events()
    assert "sk-very-secret" not in events() + fleet.logs()
    assert {json.loads(line)["session_id"] for line in fleet.logs().splitlines()} == {
        s.id for s in sessions[1:]
    }


def test_a_worker_that_cannot_start_is_not_restarted_for_ever(fleet):
    (fleet.folder / "broken.py").write_text(
        "import sys, redraft\napp = redraft.App()\nsys.modules['kombu.transport.redis'] = None\n"
    )
    assert "could not start" in fleet.cli("worker", "--app", "broken:app", code=2).stderr
