"""`app.run` and `app.map`, on a real Redis and a model server that is reached over HTTP."""

import asyncio
import json
import sqlite3
import threading

import pytest
from pydantic import BaseModel

from redraft import App, Checks, Client, InvalidInput, Job, Policy, Status
from tests.support.basics import new_namespace, until
from tests.support.model_server import Failure, last_prompt
from tests.support.redis_server import leaks

AT_ONCE = Policy(backoff={"initial": 0})
THINGS = [f"thing {number}" for number in range(12)]


class Listing(BaseModel):
    title: str


@pytest.fixture
def app(shared_redis, model):
    model.reply = lambda body: f"Sure!\n```json\n{json.dumps({'title': last_prompt(body)})}\n```"
    return App(shared_redis.url, namespace=new_namespace(), model="m", base_url=model.url)


@pytest.fixture
def client(app):
    with Client(settings=app.settings) as made:
        yield made


@pytest.fixture
def listing(app):
    @app.job(policy=AT_ONCE)
    async def listing(name: str, ctx) -> Listing:
        return await ctx.chat(name, output=Listing)

    return listing


def test_run_gives_a_typed_result_and_a_key_pays_once(app, listing, model, client, shared_redis):
    model.reply, answer = (lambda body: next(script, None) or answer(body)), model.reply
    script = iter([Failure(503), "I cannot do that."])
    first = app.run(listing, "mug", key="k", tenant="acme")
    assert first.passed and first.output.title.startswith("mug") and len(first.attempts) == 2
    assert app.run("listing", "mug", key="k", tenant="acme") == first
    assert len(model.requests) == 3 and client.tenant("acme").usage().calls == 2
    assert client.overview().workers == [] and leaks(shared_redis.db, app.settings.namespace) == []


def test_many_calls_at_once_share_one_worker(app, client):
    everyone = threading.Barrier(40, timeout=60)

    @app.job
    def meet(number: int) -> int:
        everyone.wait()
        return len(client.overview().workers)

    async def run():
        return await asyncio.gather(*(app.arun(meet, number) for number in range(40)))

    assert [each.output for each in asyncio.run(run())] == [1] * 40


def test_map_pays_only_for_new_rows_and_keeps_other_rows_apart(app, listing, model, capsys):
    trial = app.map(listing, THINGS[:2])
    whole = app.map(listing, iter(THINGS))
    other = asyncio.run(app.amap(listing, ["lamp", "thing 0"], progress=False))
    assert trial.name == whole.name != other.name and len(model.requests) == 13
    assert [each.output for each in whole.results()] == [Listing(title=each) for each in THINGS]
    assert whole.page(limit=1)[0].output == Listing(title="thing 0")
    again = app.map(listing, ["new", *THINGS[1:]])
    assert (again.name, again.submitted.started, len(model.requests)) == (whole.name, 1, 14)
    said = capsys.readouterr()
    assert "12 rows: 10 to run, 2 kept" in said.err and "12/12: 12 passed" in said.err
    assert said.out == ""


def test_map_reads_a_cursor_in_its_own_thread_and_a_file_by_its_path(app, listing, tmp_path):
    names = (name for (name,) in sqlite3.connect(":memory:").execute("VALUES ('a'), ('b')"))
    assert app.map(listing, names).status().counts[Status.PASSED] == 2
    (tmp_path / "rows.csv").write_text("prompt\nOne.\n")
    assert app.map("generate", "rows.csv").status().rows == 1
    assert app.map(listing, []).status().state == "done"


def test_a_budget_pauses_a_map_and_a_higher_one_goes_on(app, listing, model, caplog):
    app.configure(max_output_tokens=30)
    model.reply = lambda body: json.dumps({"title": "word " * 25})
    batch = app.map(listing, THINGS, budget_tokens=500)
    assert batch.status().reason == "budget" and 0 < model.tokens <= 500
    assert "Raise the budget" in caplog.text
    assert app.map(listing, THINGS, budget_tokens=9000).status().counts[Status.PASSED] == 12
    assert len(model.requests) == 12


@pytest.mark.long
def test_a_bad_key_pauses_a_map_and_says_so(app, listing, model, caplog, capsys):
    answer, model.reply = model.reply, lambda body: Failure(401)
    assert app.map(listing, THINGS).status().reason == "bad_key"
    assert "refused the API key" in caplog.text + capsys.readouterr().err
    model.reply = answer
    assert app.map(listing, THINGS).status().counts[Status.PASSED] == 12


def test_concurrency_a_dry_run_and_a_sample(app, listing, model):
    assert app.map(listing, THINGS, dry_run=True).submitted.started == 12 and not model.requests
    assert len(app.map(listing, THINGS, sample=3).projection().results) == len(model.requests) == 3
    model.most_in_flight = 0
    app.map(listing, THINGS, concurrency=1)
    assert (len(model.requests), model.most_in_flight) == (12, 1)


def test_a_fault_in_every_row_is_shown_once_and_without_secrets(app, caplog, capsys):
    app.configure(api_key="sk-very-secret-key")

    @app.job(policy=AT_ONCE)
    def broken(name: str) -> str:
        raise KeyError(f"{name} {app.settings.api_key.get_secret_value()}")

    assert app.map(broken, THINGS).status().counts[Status.FAILED] == 12
    assert caplog.text.count("Traceback") == 1 and "sk-very" not in caplog.text
    assert "12 failed, such as: KeyError" in capsys.readouterr().err


def test_a_timeout_cancels_a_session_unless_it_has_a_key(app, client, monkeypatch):
    monkeypatch.setattr("redraft.worker.local_workers.RUN_DRAIN_SECONDS", 0.1)
    may_end = threading.Event()

    @app.job
    async def slow(name: str) -> str:
        while not may_end.is_set():
            await asyncio.sleep(0.01)
        return name

    for options in ({}, {"key": "k"}):
        with pytest.raises(TimeoutError):
            app.run(slow, "a", timeout=0.2, **options)
    with pytest.raises(TimeoutError, match="is paused"):
        app.map(slow, ["b"], timeout=0.2, name="slow")
    assert [each.status for each in client.list()] == ["queued", "queued", "cancelled"]
    with pytest.raises(TimeoutError, match=r"app\.run.*Run that again"):
        client.session_for(slow, "k").wait(0)
    may_end.set()
    assert app.run(slow, "a", key="k").passed
    assert next(app.map(slow, ["b"], name="slow").results()).passed


def test_a_worker_that_cannot_hand_back_still_leaves_the_fleet(app, client, monkeypatch):
    monkeypatch.setattr("redraft.worker.local_workers.RUN_DRAIN_SECONDS", 0.1)
    monkeypatch.setattr("redraft.worker.engine._HAND_BACK_SECONDS", 0.1)
    may_end = threading.Event()

    @app.job
    async def blocking(name: str) -> str:
        may_end.wait(30)
        return name

    try:
        with pytest.raises(TimeoutError):
            app.run(blocking, "a", timeout=1, key="k")
    finally:
        may_end.set()
    until(lambda: not client.overview().workers, 5)
    assert app.run(blocking, "a", key="k").passed


def test_a_wait_says_when_no_worker_serves_the_queue_and_run_takes_over(app, listing, client):
    session = client.submit(listing, "mug", key="k", queue="gpu")
    batch = client.submit_batch(listing, ["mug"], queue="gpu")
    for waiting in (session, batch, client.session(batch.page()[0].session_id)):
        with pytest.raises(TimeoutError, match=r"No worker serves the queue 'gpu'.*--queues gpu"):
            waiting.wait(0)
    assert app.run(listing, "mug", key="k").passed


def test_a_cancelled_run_does_its_post_steps_and_borrowed_work_goes_back(app, client, monkeypatch):
    monkeypatch.setattr("redraft.worker.local_workers.RUN_DRAIN_SECONDS", 0.1)
    told = []

    @app.job
    async def endless(name: str) -> str:
        await asyncio.Event().wait()

    endless.step(lambda name, ctx: told.append(ctx.result.status), name="tell", phase="post")
    with pytest.raises(TimeoutError, match=r"did not end in 0\.2 s.*has been cancelled"):
        app.run(endless, "a", timeout=0.2)
    assert told == ["cancelled"]

    theirs = client.submit(endless, "b", key="k"), client.submit_batch(endless, ["c"], name="night")
    with pytest.raises(TimeoutError):
        app.run(endless, "b", key="k", timeout=0.2)
    with pytest.raises(TimeoutError):
        app.map(endless, ["c"], name="night", timeout=0.2)
    theirs[1].resume()
    for each in theirs:
        with pytest.raises(TimeoutError, match="the queue 'default'"):
            each.wait(0)


def test_what_waited_for_a_person_goes_on_at_the_next_call(app, listing, client, model):
    listing.check(Checks(contains="Shorter"))
    policy = {"max_attempts": 1, "review_below": 1}
    paused = app.run(listing, "mug", policy=policy)
    [row] = app.map(listing, ["pot"], policy=policy).results()
    for each in (paused, row):
        client.retry(each.session_id, note="Shorter.")
    assert app.run(listing, "mug", session_id=paused.session_id).passed
    assert next(app.map(listing, ["pot"], policy=policy).results()).passed
    assert len(model.requests) == 4 and "recovered_messages" not in client.overview().counters


def test_two_maps_of_one_batch_take_turns(app, listing, model):
    async def run():
        return await asyncio.gather(*(app.amap(listing, THINGS, name="same") for _ in range(2)))

    assert sorted(each.submitted.started for each in asyncio.run(run())) == [0, 12]
    assert len(model.requests) == 12


def test_a_job_can_run_another(app, listing):
    @app.job(policy=Policy(max_errors=1))
    async def outer(name: str) -> str:
        inner = app.run(listing, name) if name == "blocks" else await app.arun(listing, name)
        return inner.output.title

    assert app.run(outer, "mug").output == "mug"
    assert "await app.arun" in app.run(outer, "blocks").error


@pytest.mark.parametrize(
    ("call", "said"),
    [
        (lambda app: app.run("lisitng", "a"), "It has: generate, listing"),
        (lambda app: app.run(print, "a"), "makes a job of a function"),
        (lambda app: app.run("listing", 7), "does not fit the job"),
        (lambda app: app.map("listing", {"train": []}), "give one split"),
        (lambda app: app.map("listing", "gone.csv"), "Cannot read gone.csv"),
        (lambda app: app.map("listing", [], concurrency=0), "1 or more"),
        (lambda app: app.run(Job(lambda: 1, name="listing"), 1), "already has a job"),
    ],
)
def test_a_slip_is_named_and_leaves_nothing(app, listing, client, call, said):
    with pytest.raises(InvalidInput, match=said):
        call(app)
    assert not client.list().items and not client.batches()
