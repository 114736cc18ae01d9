"""What is at rest outlasts Redis, a failing database and a stale worker, and a purge outlasts them all."""

import asyncio
import sqlite3
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import pytest
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext

from redraft import Client, Conflict, InvalidInput, Job, NotFound, Settings, Unavailable
from redraft.core.errors import RedraftError
from redraft.storage import hand_over as handing
from redraft.storage.sql import database
from redraft.storage.sql.tables import SCHEMA, batches, metadata
from redraft.testing import Harness
from tests.batches.test_batches import by_script, counts
from tests.support.basics import ROOT, until
from tests.support.embedded import tear
from tests.support.model_server import own_words
from tests.support.pipelines import Pipe
from tests.support.postgres import Postgres
from tests.support.storage import (
    empty_redis,
    everything_in,
    hand_over,
    kinds_of_keys,
    on_store,
    query,
)

PRICES = {"scripted": {"input": 1000, "output": 1000}}
REVIEWED = {"max_attempts": 1, "review_below": 0.5}
ROWS = [{"id": n, "prompt": f"Row {n}.", "contains": "cat" if n < 2 else "dog"} for n in range(6)]


async def interview(topic, ctx):
    opening = await ctx.chat(f"Open on {topic}.")
    return f"{opening} {await ctx.ask('Which?', timeout=3600, default='None.')}"


def fill(harness):
    """Gives a deployment one of each thing that it can hold."""
    client = harness.client
    harness.model.default = "A fine dog."
    client.tenant("acme").set_budget(cost=5, period="day")
    client.schedules.add("nightly", "0 2 * * *", reprocess="rows")
    harness.run("generate", {"prompt": "One."}, key="one", tenant="acme")
    harness.run(Job(interview), "tea", key="asks")
    batch = client.submit_batch("generate", ROWS, name="rows", policy=REVIEWED, budget_cost=3)
    harness.drain()
    client.approve(batch.page()[0].session_id, edit="My cat.", by="ana")
    client.submit("generate", {"prompt": "Later."}, key="later", delay=600)
    hand_over(client)


def shown(client):
    overview = client.overview()
    return {
        "sessions": client.list(),
        "inbox": (client.inbox(), client.inbox_counts()),
        "batches": [(each, [*client.batch(each.id).results()]) for each in client.batches()],
        "tenant": client.tenant("acme").status(),
        "schedules": client.schedules.list(),
        "history": client.history(limit=1000),
        "spend": client.spend(["tenant", "batch"]),
        "overview": (overview.sessions, overview.rows, overview.usage),
    }


def goes_on(harness):
    client = harness.client
    harness.include(Job(interview))
    harness.model.default = "A fine dog."
    harness.model.requests.clear()
    assert not client.submit("generate", {"prompt": "One."}, key="one", tenant="acme").created
    again = client.submit_batch("generate", ROWS, name="rows", policy=REVIEWED)
    assert (again.submitted.kept, again.submitted.edits) == (6, 1)
    harness.advance(3601)
    assert client.session_for("interview", "asks").get().output == "A fine dog. None."
    assert client.session_for("generate", "later").get().passed
    assert [own_words(each.messages[-1].content) for each in harness.model.requests] == ["Later."]


def test_after_redis_is_emptied_everything_is_there_and_nothing_is_paid_again(new_harness):
    fill(harness := new_harness(prices=PRICES))
    before = shown(harness.client)
    empty_redis(harness)
    with Client(settings=harness.settings) as newcomer:
        assert shown(newcomer) == before
    assert harness.db.zscore(f"{harness.prefix}due", "t:nightly")
    goes_on(harness)


def test_a_recovery_that_breaks_off_is_finished_by_the_next_process(new_harness, monkeypatch):
    fill(harness := new_harness(prices=PRICES))
    before = shown(harness.client)
    empty_redis(harness)

    def fail(groups):
        raise Unavailable("It broke off.")

    with monkeypatch.context() as patch, pytest.raises(Unavailable, match="broke off"):
        patch.setattr("redraft.storage.counters.counters_of", fail)
        harness.client.ping()
    assert shown(harness.client) == before


def test_a_redis_that_comes_back_with_older_data_undoes_nothing_and_keeps_what_is_new(
    new_redis, new_harness
):
    server = new_redis("--appendonly", "no")
    harness = new_harness(redis_url=server.url)
    client, harness.model.default = harness.client, "A dog."
    edited = client.submit("generate", ROWS[0], policy=REVIEWED)
    purged = client.submit("generate", {"prompt": "A secret."})
    hand_over(client)
    server.db.save()
    harness.drain()
    client.approve(edited.id, edit="My cat.", by="ana")
    client.purge(purged.id)
    batch = client.submit_batch("generate", ROWS[2:], name="later")
    harness.drain()

    server.kill()
    server.start()
    new = client.submit("generate", {"prompt": "New."})
    harness.drain()
    assert (edited.get().output, new.get().passed, counts(batch)) == (
        "My cat.",
        True,
        {"passed": 4},
    )
    assert "secret" not in everything_in(client)
    assert client.overview().sessions["passed"] == 6


def test_a_hand_over_takes_a_session_that_keeps_changing(harness, monkeypatch):
    ids = [harness.client.submit("generate", {"prompt": f"{n}"}).id for n in range(1100)]
    release = handing.SqlStore._release

    async def busily(sql, unsaved):
        await harness._connection.store.sessions.touch(ids[500:])
        await release(sql, unsaved)

    with monkeypatch.context() as patch:
        patch.setattr(handing.SqlStore, "_release", busily)
        hand_over(harness.client)
    assert query(harness.client, "SELECT count(*) FROM sessions") == [(1100,)]


def test_a_name_of_any_length_is_recorded(harness):
    name = "".join(chr(0x20000 + n * 7919 % 40_000) for n in range(1000))
    result = harness.run("generate", ROWS[0], policy=REVIEWED, replies=["A dog."])
    harness.client.approve(result.session_id, by=name)
    assert [each.action for each in harness.client.history(by=name)] == ["approve"]


def test_a_restore_that_fails_changes_nothing(new_harness, monkeypatch):
    fill(harness := new_harness(prices=PRICES))
    harness.client.backup("b.db")
    later = harness.client.submit("generate", {"prompt": "Only in Redis."})

    def fail(*arguments):
        raise Unavailable("The disk is full.")

    monkeypatch.setattr("redraft.storage.backup._copy", fail)
    with pytest.raises(Unavailable, match="disk is full"):
        harness.client.restore("b.db", force=True)
    assert later.get().status == "queued"


@pytest.mark.parametrize("new_database", ["sqlite"], indirect=True)
def test_a_restore_sets_a_damaged_file_aside(new_harness):
    fill(harness := new_harness(prices=PRICES))
    before, file = shown(harness.client), Path(harness.client.database())
    harness.client.backup("b.db")
    on_store(harness.client, lambda store: store.sql.database()).close()
    file.write_bytes(b"garbage" * 1000)
    with pytest.raises(Unavailable, match="redraft restore --force"):
        harness.client.list()
    harness.client.restore("b.db", force=True)
    assert shown(harness.client) == before
    assert file.with_name(f"damaged-{file.name}").read_bytes().startswith(b"garbage")


@pytest.mark.parametrize("new_database", ["sqlite"], indirect=True)
def test_a_purged_text_leaves_the_log_once_an_analysts_query_has_ended(harness):
    result = harness.run("generate", {"prompt": "A secret."}, replies=["A dog."])
    with closing(sqlite3.connect(harness.client.database())) as analyst:
        analyst.executescript("BEGIN; SELECT count(*) FROM sessions")
        harness.client.purge(result.session_id)
    harness.advance(1)
    assert not any(b"secret" in each.read_bytes() for each in harness.settings.data_dir.glob("*"))


@pytest.mark.parametrize("target", ["sqlite", "postgres"])
def test_a_backup_is_restored_into_either_database(new_redis, new_harness, request, target):
    fill(source := new_harness(prices=PRICES))
    before = shown(source.client)
    assert source.client.backup("backups/night.db") == 9
    assert [each.name for each in Path("backups").glob("*.db*")] == ["night.db"]
    url = (
        request.getfixturevalue("shared_postgres").new_database() if target == "postgres" else None
    )
    names = {"redis_url": new_redis().url, "namespace": source.settings.namespace}
    copy = new_harness(**names, database_url=url, prices=PRICES)
    assert copy.client.restore("backups/night.db") == 9
    assert shown(copy.client) == before
    goes_on(copy)
    with pytest.raises(Conflict, match="--force"):
        copy.client.restore("backups/night.db")
    copy.client.restore("backups/night.db", force=True)
    assert copy.client.session_for("generate", "later").get().status == "waiting"


def test_a_file_that_is_no_backup_or_another_namespaces_changes_nothing(new_harness):
    fill(harness := new_harness(prices=PRICES))
    harness.client.backup("whole.db")
    Path("cut.db").write_bytes(Path("whole.db").read_bytes()[:60_000])
    Path("text.db").write_text("id,prompt\n" * 200)
    Path("empty.db").touch()
    new_harness().client.backup("other.db")
    before = shown(harness.client)
    for name in ("cut.db", "text.db", "empty.db", "missing.db", "other.db"):
        with pytest.raises(InvalidInput, match=name):
            harness.client.restore(name, force=True)
    assert shown(harness.client) == before


@pytest.mark.long
def test_a_backup_while_workers_run_has_all_that_was_acknowledged(fleet, new_redis, new_deployment):
    fleet.set(concurrency=4)
    fleet.worker()
    sessions = [fleet.client.submit("chaotic", 3, key=str(n)) for n in range(60)]
    sessions[0].wait(60)
    fleet.command("backup", "night.db")
    with pytest.raises(Conflict, match="Workers are running"):
        fleet.client.restore(fleet.folder / "night.db", force=True)
    copy = new_deployment(new_redis().url, fleet.namespace)
    assert "60 sessions" in copy.command("restore", str(fleet.folder / "night.db")).stdout
    copy.worker()
    for session in sessions:
        result = copy.client.wait(session.id, 60)
        assert (result.passed, [each.number for each in result.attempts]) == (True, [1, 2, 3])
    assert sessions[0].id not in [id for id, *_ in copy.ledger.lines("call")]


def test_a_database_serves_one_deployment_until_a_restore_gives_it_to_another(
    new_redis, new_harness
):
    fill(ours := new_harness(prices=PRICES))
    url = on_store(ours.client, lambda store: store.sql.database()).url.render_as_string()
    theirs = new_harness()
    theirs.client.ping()
    same = {"redis_url": ours.settings.redis_url, "namespace": ours.settings.namespace}
    elsewhere = same | {"redis_url": new_redis().url}
    for names, message in [
        (same | {"namespace": "fresh" + same["namespace"]}, "whose namespace is"),
        (same | {"namespace": theirs.settings.namespace}, "empty or another deployment's"),
        (elsewhere, "whose Redis is at .* run `redraft restore`"),
    ]:
        with (
            Client(settings=Settings(**names, database_url=url)) as client,
            pytest.raises(RedraftError, match=message),
        ):
            client.list()
    with Client(settings=Settings(**elsewhere, database_url=url)) as client:
        assert client.restore() == len(client.list()) == 9
    with pytest.raises(RedraftError, match="replaced"):
        ours.client.tenant("acme").purge()


def test_another_process_finds_the_database_through_redis_or_is_told_what_to_set(harness):
    id = harness.run(by_script(), {"id": 1}).session_id
    with Client(harness.settings.redis_url, namespace=harness.settings.namespace) as client:
        if harness.settings.database_url:
            with pytest.raises(RedraftError, match="Set REDRAFT_DATABASE_URL"):
                client.get(id)
        else:
            assert client.get(id).passed and not Path(".redraft").exists()


@pytest.mark.parametrize("mishap", ["claimed from another folder", "replaced"])
def test_a_folders_results_are_put_back_by_a_restore_in_that_folder(new_redis, mishap):
    server = new_redis()
    with Harness(redis_url=server.url, data_dir="project") as harness:
        id = harness.run("generate", {"prompt": "One."}, replies=["A dog."]).session_id
    if mishap == "replaced":
        server = new_redis()
    else:
        server.db.flushall()
        with Client(settings=Settings(redis_url=server.url, data_dir="other")) as other:
            assert not other.list()
    with Client(settings=Settings(redis_url=server.url, data_dir="project")) as client:
        if mishap != "replaced":
            with pytest.raises(RedraftError, match=r"This folder's results .* `redraft restore`"):
                client.get(id)
        assert (client.restore(), client.get(id).output) == (1, "A dog.")
    server.db.flushall()
    with Client(settings=Settings(redis_url=server.url, data_dir="project")) as client:
        assert client.get(id).output == "A dog."


def test_a_backup_replaces_only_a_backup(harness):
    Path("rows.csv").write_text("id\n1\n")
    with pytest.raises(InvalidInput, match="not a backup"):
        harness.client.backup("rows.csv")
    assert Path("rows.csv").read_text() == "id\n1\n"
    assert [harness.client.backup("b.db") for _ in range(2)] == [0, 0]


def test_a_redis_on_another_host_needs_a_database(shared_redis, monkeypatch):
    monkeypatch.setattr("redraft.storage.redis.address._is_this_machine", lambda host: False)
    with (
        Client(shared_redis.url, namespace="remote") as client,
        pytest.raises(RedraftError, match=r"another host.*Set REDRAFT_DATABASE_URL"),
    ):
        client.submit("generate", {})
    assert not Path(".redraft").exists()


@pytest.mark.parametrize("url", ["mysql://db/x", "sqlite://", "nonsense", "postgresql://a:b@c:d/e"])
def test_a_bad_url_is_refused(shared_redis, url):
    settings = Settings(redis_url=shared_redis.url, namespace="bad-url", database_url=url)
    with Client(settings=settings) as client, pytest.raises(InvalidInput, match="not valid"):
        client.list()


def test_a_hand_over_that_was_frozen_brings_back_neither_a_purged_text_nor_an_old_state(harness):
    harness.model.default = "A secret."
    gone = harness.run("generate", {"prompt": "Private.", "contains": "cat"}, policy=REVIEWED)
    kept = harness.run("generate", {"prompt": "Public.", "contains": "cat"}, policy=REVIEWED)

    async def collect(store):
        await store.sessions.touch([gone.session_id, kept.session_id])
        return handing._unsaved(*(await store.scripts.run("database/collect"))[1:])

    async def wake_up(store):
        assert await store.sql._save(stale) > stale.revision
        await store.sql._release(stale)

    stale = on_store(harness.client, collect)
    harness.client.purge(gone.session_id, force=True)
    harness.client.approve(kept.session_id, edit="A cat.")
    on_store(harness.client, wake_up)
    assert "Private." not in everything_in(harness.client)
    assert [each.output for each in harness.client.list()] == ["A cat."]


def test_a_copy_that_was_read_before_another_change_is_not_brought_back(harness, monkeypatch):
    harness.model.default = "A dog."
    id = harness.run("generate", {"prompt": "p", "contains": "cat"}, policy=REVIEWED).session_id
    read, meanwhile = handing.SqlStore.read, []

    async def slow(sql, query, *arguments):
        found = await read(sql, query, *arguments)
        if not meanwhile:
            meanwhile.append(True)
            await asyncio.to_thread(other.approve, id, edit="A cat.")
        return found

    with Client(settings=harness.settings) as other:
        monkeypatch.setattr(handing.SqlStore, "read", slow)
        assert harness.client.cancel(id).output == "A cat."
    assert harness.client.get(id).status == "passed"


@pytest.mark.parametrize("how", ["session", "batch", "tenant", "time"])
def test_a_purge_deletes_the_text_from_both_stores_and_keeps_the_amounts(new_harness, how):
    harness = new_harness(prices=PRICES, result_ttl=60 if how == "time" else 0)
    client, harness.model.default = harness.client, "A secret draft."
    for prompt in ("A secret prompt.", "Another secret prompt."):
        input = {"id": "secret-key", "prompt": prompt, "contains": "cat"}
        if how == "batch":
            client.submit_batch("generate", [input], name="b", policy=REVIEWED)
        else:
            options = {"tenant": "acme", "on_change": "restart", "policy": REVIEWED}
            client.submit("generate", input, key="secret-key", **options)
        harness.drain()
        id, seen = client.inbox()[0].session_id, client.inbox()[0].revision
        client.approve(id, edit="A secret cat.", note="A secret note.", by="ana", seen=seen)
    spent = client.spend("tenant")
    assert "secret" in everything_in(client) and spent[0].cost > 0
    {
        "session": lambda: client.purge(id),
        "batch": client.batch("b").purge,
        "tenant": client.tenant("acme").purge,
        "time": lambda: harness.advance(61),
    }[how]()
    assert "secret" not in everything_in(client)
    assert not kinds_of_keys(harness) & {"session", "history", "unsaved"}
    assert not any(b"secret" in each.read_bytes() for each in harness.settings.data_dir.glob("*"))
    assert client.spend("tenant") == spent
    assert [each.kind for each in client.history()] == ["call"] * len(harness.model.requests)
    assert client.tenant("acme").usage().cost == (0 if how == "batch" else spent[0].cost)
    with pytest.raises(NotFound):
        client.get(id)


def test_a_result_expires_though_no_worker_runs(new_harness):
    harness = new_harness(result_ttl=60)
    ids = [harness.run(by_script(), {"id": key}, key=key).session_id for key in "ab"]
    harness._clock.offset += 61
    with pytest.raises(NotFound):
        harness.client.get(ids[0])
    assert harness.client.submit("scripted", {"id": "b"}, key="b").created
    assert harness.client.history().items == []


@pytest.mark.parametrize("read", ["history", "backup", "list"])
def test_no_read_leaves_an_expired_text_behind(new_harness, read):
    harness = new_harness(result_ttl=60)
    harness.run("generate", {"prompt": "A secret."}, replies=["A dog."])
    harness._clock.offset += 61
    if read == "history":
        assert "secret" not in str(harness.client.history())
    elif read == "backup":
        harness.client.backup("b.db")
        assert b"secret" not in Path("b.db").read_bytes()
    else:
        assert not harness.client.list()
    assert not any(b"secret" in each.read_bytes() for each in harness.settings.data_dir.glob("*"))


def test_the_migrations_make_the_tables_that_a_new_database_gets(new_database, tmp_path):
    def migrated(db):
        database.migrate_schema(db)
        context = MigrationContext.configure(db, opts={"version_table": "redraft_schema"})
        return database.schema_of(db), compare_metadata(context, metadata)

    async def run():
        own = database.Database(database.parse_url(new_database() or f"sqlite:///{tmp_path}/db"))
        with closing(own):
            return await own.write(migrated)

    assert asyncio.run(run()) == (SCHEMA, [])


def test_a_later_releases_database_is_left_alone(harness):
    harness.client.ping()
    statement = "UPDATE redraft_schema SET version_num = '9999'"
    on_store(
        harness.client, lambda s: s.sql.write(lambda db: db.exec_driver_sql(statement) and None)
    )
    with (
        Client(settings=harness.settings) as client,
        pytest.raises(RedraftError, match="later release"),
    ):
        client.list()


@pytest.fixture
def own_postgres():
    with closing(Postgres(durable=True)) as server:
        yield server


@pytest.mark.parametrize("new_database", [lambda: None], ids=[""])
@pytest.mark.parametrize(
    "fault", ["killed", "locked", pytest.param("frozen", marks=pytest.mark.long)]
)
def test_while_the_database_is_away_results_wait_in_redis(fleet, request, fault):
    if fault != "locked":
        server = request.getfixturevalue("own_postgres")
        fleet.use_database(server.url.replace("redraft@", "redraft:hunter2@"))
    fleet.worker()
    client = fleet.client
    early = client.submit("work", {}, key="early")
    assert early.wait(60).passed
    hand_over(client)
    if fault == "locked":
        holder = sqlite3.connect(client.database(), isolation_level=None)
        holder.execute("BEGIN IMMEDIATE")
    else:
        server.kill() if fault == "killed" else server.freeze()
    sessions = [client.submit("work", {}) for _ in range(5)]
    assert all(each.wait(60).passed for each in sessions)
    problem = until(lambda: client.overview().database_problem)
    assert "The database at" in problem and (fault != "locked" or "holds a lock" in problem)
    assert [each.detail for each in client.troubles()] == [problem]
    if fault != "locked":
        with pytest.raises(Unavailable, match="The database at"):  # it might have been paid for
            client.submit("work", {}, key="early")
    holder.close() if fault == "locked" else server.start() if fault == "killed" else server.thaw()
    until(lambda: query(client, "SELECT count(*) FROM sessions WHERE status = 'passed'") == [(6,)])
    until(lambda: not client.overview().database_problem)
    assert early.get().passed and "hunter2" not in fleet.logs() + problem


@pytest.mark.parametrize("new_database", [lambda: None], ids=[""])
def test_a_full_database_says_so_and_takes_the_results_once_there_is_room(harness):
    harness.include(job := by_script())
    batch = harness.client.submit_batch(job, [{"id": n} for n in range(200)])

    def limit(pages):
        return lambda db: db.exec_driver_sql(f"PRAGMA max_page_count = {pages}").all()

    on_store(harness.client, lambda store: store.sql.read(limit(1)))
    for _ in range(10):  # a drain stops at its first hand-over, between two feeds of the batch
        with pytest.raises(Unavailable, match=r"is full\. Free some space"):
            harness.advance(1)
    assert all(each.passed for each in batch.results())
    on_store(harness.client, lambda store: store.sql.read(limit(10**6)))
    harness.drain()
    assert (counts(batch), len(harness.client.history(kind="draft", limit=500))) == (
        {"passed": 200},
        200,
    )


def test_a_stages_name_is_not_taken_for_a_late_delivery(harness):
    Pipe(harness, '[stages.behind_the_scenes]\nprompt = "en {name}"', count=1).run()
    assert harness.client.list(delivery="behind").items == []
    assert query(harness.client, "SELECT DISTINCT delivery FROM sessions") == [(None,)]


def test_rows_of_one_column_are_inserted(harness):
    rows = [{"id": "first"}, {"id": "second"}]
    on_store(harness.client, lambda store: store.sql.write(database.insert, batches, rows))
    assert query(harness.client, "SELECT id FROM batches ORDER BY id") == [("first",), ("second",)]


def test_a_forked_child_and_its_parent_both_keep_their_writes(fleet):
    program = """
import os, redraft
client = redraft.Client()
client.submit("work", {}, key="before").cancel()
child = os.fork()
for n in range(10):
    client.submit("work", {}, key=f"{bool(child)}-{n}").cancel()
os.waitpid(child, 0) if child else os._exit(0)
"""
    fleet.run(sys.executable, "-c", program)
    assert query(fleet.client, "SELECT count(*) FROM sessions WHERE status = 'cancelled'") == [
        (21,)
    ]


def test_the_sample_redis_syncs_each_write_and_loads_no_half_of_a_script(new_redis, tmp_path):
    server = new_redis(config=ROOT / "config/redis.conf")
    assert server.db.config_get("appendfsync") == {"appendfsync": "always"}
    server.db.eval("redis.call('SET', 'first', 1); redis.call('SET', 'second', 2)", 0)
    server.kill()
    tear(tmp_path / "redis-0", inside=b"second")
    start = subprocess.run(server.command, capture_output=True, text=True, timeout=30)
    assert start.returncode == 1 and "check-aof --fix" in start.stdout
