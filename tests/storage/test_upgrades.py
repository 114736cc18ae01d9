"""What real processes of an earlier release stored, in the hands of this one."""

import json
import sys

import pytest
import redis

from tests.support import old_store, releases
from tests.support.basics import ROOT, until
from tests.support.batch_provider import MODELS, BatchProvider
from tests.support.deployment import kill
from tests.support.marks import long
from tests.support.model_server import last_prompt, own_words
from tests.support.sheets import Shown, write_sheet
from tests.support.shop import listing, product

VERDICT = '{"issues": [], "grade": "excellent", "score": 1}'


@pytest.fixture(scope="session")
def paths(tmp_path_factory):
    earlier = {
        name: releases.install(commit, tmp_path_factory.mktemp("release"))
        for name, commit in releases.COMMITS.items()
    }
    return earlier | {"this": ROOT / "src"}


class Releases:
    """A deployment in which each process names its release."""

    def __init__(self, deployment, paths):
        self.deployment, self.client, self._paths = deployment, deployment.client, paths
        deployment.set(app="tests.support.release_jobs:app", lease_seconds=2)

    def env(self, release):
        path = self._paths[release]
        return {"PYTHONPATH": f"{path}:{ROOT}", "RELEASE": release, "RELEASE_PATH": str(path)}

    def worker(self, release):
        """It is awaited through Redis, since a client of this release would take the namespace for its own."""
        env = self.env(release) | {"REDRAFT_CONCURRENCY": "4"}
        process = self.deployment.worker(env=env, wait=False)
        workers = f"{self.deployment.namespace}:workers"
        with redis.Redis.from_url(self.deployment.url, protocol=2) as db:
            until(lambda: f"-{process.pid}@" in str(db.hvals(workers)), what="a worker to start")
        return process

    def store(self, release, step):
        command = (sys.executable, "-m", "tests.support.old_store", step)
        return json.loads(self.deployment.run(*command, env=self.env(release)).stdout)

    def cli(self, release, *arguments, code=0):
        if release == "this" and self.client:
            self.client.migrate()
        command = (sys.executable, "-m", "redraft", *arguments)
        return self.deployment.run(*command, env=self.env(release), code=code)

    def answer(self, session, value):
        self.client.answer(session.id, session.wait(60).question.id, value)

    def write_rows(self, rows):
        (self.deployment.folder / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))


@pytest.fixture
def upgrade(fleet_with_model, model, paths):
    model.reply = last_prompt
    return Releases(fleet_with_model, paths)


@pytest.mark.parametrize(
    ("new_database", "release"),
    [
        ("sqlite", "1.0"),
        *long(("postgres", "1.1"), ("sqlite", "1.1"), ("postgres", "1.0")),
    ],
    indirect=["new_database"],
)
def test_a_migration_brings_over_everything_and_repeats_nothing(
    upgrade, model, release, monkeypatch
):
    def reply(body):
        prompt = own_words(last_prompt(body))
        if "response_format" in body:
            return VERDICT
        return f"The Row is fine, {len(prompt)} é." if prompt.startswith(("Row", "At")) else prompt

    model.reply = reply
    client, old = upgrade.client, upgrade.worker(release)
    upgrade.store(release, "finished_work")
    upgrade.cli(release, "schedule", "add", "nightly", "--cron", "0 2 * * *", "--reprocess", "rows")
    assert "redraft migrate" in upgrade.deployment.command("ls", code=2).stderr
    assert "still running" in upgrade.deployment.command("migrate", code=2).stderr
    kill(old)
    upgrade.store(release, "open_work")
    before, calls = upgrade.store(release, "shown"), len(model.requests)
    for step in ("migration.add_entries", "migration.save_keys", "counters.counters_of"):
        with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
            patch.setattr(f"redraft.storage.{step}", lambda *arguments: 1 / 0)
            client.migrate()
    upgrade.deployment.command("migrate")
    assert "nothing to migrate" in upgrade.deployment.command("migrate").stdout

    assert old_store.shown(client) == before
    assert client.spend()[0].calls == calls - (
        release == "1.0"
    )  # it kept nothing of a replaced row
    assert [(each.action, each.text) for each in client.history(by="ana")] == [("edit", "My cat.")]
    assert [each.name for each in client.schedules.list()] == ["nightly"]
    if release == "1.1":
        acme = client.tenant("acme").status()
        assert (acme.budget.tokens, acme.sessions, acme.usage.calls) == (50_000, 1, 1)
    model.requests.clear()
    upgrade.worker("this")
    for job in ("twice", "judged"):
        rows = [{"id": f"r{n}"} for n in range(6)]
        assert client.submit_batch(job, rows, name=job).submitted.kept == 6
    rows = [*old_store.ROWS, {"id": "gone", "prompt": "Gone."}]
    if release == "1.1":
        rows[5] = rows[5] | {"prompt": "At first. Row"}
    for name in ("rows", "renamed"):
        submitted = client.submit_batch(
            "generate", rows, name=name, policy=old_store.REVIEWED
        ).submitted
        assert (submitted.kept, submitted.edits) == (151, 1)
    for name, count in (("twice", 6), ("judged", 6), ("open", 3), ("rows", 150)):
        assert client.batch(name).wait(60).counts["passed"] == count
    session = client.session_for("interview", "asks")
    for answer in ("green", "lemon"):
        upgrade.answer(session, answer)
    assert session.wait(60).output == "tea opening, green, lemon"
    assert client.session_for("generate", "queued").wait(60).passed
    attempts = [f"o{n} attempt {number}" for n in range(3) for number in (1, 2)]
    asked = sorted(own_words(last_prompt(each)) for each in model.requests)
    assert asked == ["Queued.", *attempts, "tea opening, green, lemon"]


@pytest.mark.long
@pytest.mark.parametrize("release", releases.COMMITS)
def test_a_result_that_an_earlier_release_failed_to_deliver_can_be_sent_again(upgrade, release):
    old = upgrade.worker(release)
    upgrade.store(release, "lost_delivery")
    kill(old)
    assert "posted" in upgrade.cli("this", "ls", "--delivery", "undelivered").stdout
    upgrade.worker("this")
    upgrade.cli("this", "redeliver")
    until(lambda: upgrade.client.session_for("posted", "k").get().delivered)
    assert len(upgrade.deployment.ledger.lines("sent")) == 1


@pytest.mark.long
@pytest.mark.parametrize("new_database", [lambda: None], ids=[""])
def test_calls_that_were_at_a_provider_are_collected_after_a_migration(upgrade):
    with BatchProvider() as provider:
        provider.holds = True
        upgrade.deployment.env |= provider.env
        upgrade.deployment.set(model=MODELS["openai"], base_url="")
        old = upgrade.worker("1.1")
        upgrade.write_rows([{"id": n, "prompt": f"Row {n}."} for n in range(4)])
        upgrade.cli("1.1", "batch", "submit", "rows.jsonl", "--name", "b", "--delivery", "batch")
        until(lambda: provider.batches and provider.latest.polls)
        kill(old)
        upgrade.deployment.command("migrate")
        batch = upgrade.client.batch("b")
        assert batch.status().reserved_tokens and batch.status().at_provider
        provider.holds = False
        upgrade.worker("this")
        status = batch.wait(120)
        provider.shutdown()
    assert (status.counts["passed"], status.reserved_tokens, provider.sizes) == (4, 0, [4])
    assert status.usage.cost == status.spent_cost == pytest.approx(provider.bill)


@pytest.mark.long
@pytest.mark.parametrize("new_database", [lambda: None], ids=[""])
@pytest.mark.parametrize("release", releases.COMMITS)
def test_an_embedded_store_migrates_by_itself_and_keeps_a_copy(
    new_deployment, model, paths, release
):
    alone = new_deployment(None)
    alone.set(model="stand-in", base_url=model.url)
    upgrade = Releases(alone, paths)
    upgrade.write_rows([{"prompt": f"Row {n}."} for n in range(3)])
    upgrade.cli(release, "run", "rows.jsonl")
    said = upgrade.cli("this", "run", "rows.jsonl").stderr
    assert ("3 kept" in said, "before-migration" in said, len(model.requests)) == (True, True, 3)
    copies = (alone.folder / ".redraft/before-migration").rglob("*.aof")
    assert any(b"Row 2." in each.read_bytes() for each in copies)


@pytest.mark.parametrize("release", releases.COMMITS)
@pytest.mark.long
def test_after_an_upgrade_a_rerun_of_a_file_makes_no_call(upgrade, model, release):
    model.reply = lambda body: "A steel kettle."
    (upgrade.deployment.folder / "rows.csv").write_text(
        'id,name,max words,items\n1,kettle,,3\n2,teapot,,pens\n3,kettle,2,\n,"Kettle, steel",9,\n'
    )
    policy = '{"relax": {"step": 0.1}, "plateau": {}, "max_cost": 1, "backoff": {"initial": 0}}'
    command = ["run", "rows.csv", "--prompt", "Describe a {name}.", "--contains", "{name}"]
    command += ["--excludes", "best, cheap", "--policy", policy]
    upgrade.deployment.set(prices='{"stand-in": {"input": 1, "output": 1}}')

    def run(release):
        upgrade.cli(release, *command, "--out", f"{release}.jsonl")
        lines = (upgrade.deployment.folder / f"{release}.jsonl").read_text().splitlines()
        return [json.loads(line) for line in lines], len(model.requests)

    (before, calls), (after, calls_after) = run(release), run("this")
    assert [row["status"] for row in before[:3]] == ["passed", "exhausted", "exhausted"]
    assert calls_after == calls >= 6
    kept = ("session_id", "input", "status", "output", "score", "usage", "created_at")
    assert [[row[name] for name in kept] for row in after] == [
        [row[name] for name in kept] for row in before
    ]


@pytest.mark.long
def test_two_job_files_that_shared_a_batch_each_keep_their_results(upgrade, model):
    folder, model.reply = upgrade.deployment.folder, lambda body: f"Text {len(model.requests)}."
    (folder / "rows.csv").write_text("id,name\n1,kettle\n2,teapot\n")

    def run(release, language):
        (folder / f"{language}.toml").write_text(f'prompt = "Describe a {{name}} in {language}."')
        upgrade.cli(release, "run", "rows.csv", "--job", f"{language}.toml", "--out", "o.jsonl")
        return [
            json.loads(line)["output"] for line in (folder / "o.jsonl").read_text().splitlines()
        ]

    before = [run("1.1", language) for language in ("German", "French")]
    assert [run("this", language) for language in ("French", "German")] == before[::-1]
    assert len(model.requests) == 4


@pytest.mark.parametrize("keyed", [True, False])
@pytest.mark.long
def test_rows_of_the_first_release_pay_only_for_what_a_change_touches(upgrade, model, keyed):
    model.reply = lambda body: listing(last_prompt(body))
    rows = [product(n) if keyed else {"name": f"thing{n}", "notes": "none"} for n in range(12)]
    command = [
        "run",
        "rows.jsonl",
        "--max-attempts",
        "1",
        "--excludes",
        "rusty",
        "--out",
        "out.jsonl",
    ]

    def run(release, *flags, prompt="Describe {name}.", code=0):
        upgrade.write_rows(rows)
        model.requests.clear()
        upgrade.cli(release, *command, "--prompt", prompt, *flags, code=code)
        lines = (upgrade.deployment.folder / "out.jsonl").read_text().splitlines()
        return len(model.requests), [
            (row["output"], row["updated_at"]) for row in map(json.loads, lines)
        ]

    _, before = run("1.0")
    unpaid = run("this", "--budget-tokens", "1", prompt="A poem on {name}.", code=1)
    assert (unpaid[0], [text for text, _ in unpaid[1]]) == (0, [text for text, _ in before])
    rows = [row | {"notes": "changed"} for row in rows]
    assert run("this", "--threshold", "0.5", "--budget-tokens", "100000") == (0, before)
    calls, after = run("this", "--excludes", "cheap")
    assert (calls, [n for n in range(12) if before[n] != after[n]]) == (2, [0, 10])


@pytest.mark.long
def test_a_row_that_the_first_release_wrote_from_an_unformatted_cell_is_kept_with_a_note(
    upgrade, model
):
    def run(release, *rows):
        write_sheet(upgrade.deployment.folder / "in.xlsx", [["zip", "off"], *rows])
        return upgrade.cli(release, "run", "in.xlsx", "--prompt", "{zip} has {off} off").stderr

    model.reply = lambda body: "A fine offer."
    old, new = ([Shown(zip, "00000"), Shown(0.25, "0%")] for zip in (501, 502))
    run("1.0", old)
    assert "Release 1.0 wrote 1 of the rows (the first is row 2)" in run("this", old, new)
    assert [*map(last_prompt, model.requests)] == ["501 has 0.25 off", "00502 has 25% off"]
