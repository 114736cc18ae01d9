"""Real processes of several releases on one Redis: the first, this one, and a made-up next one."""

import json
import sys
from collections import Counter

import pytest

from redraft import Policy
from redraft.session.formats import FORMAT
from redraft.session.recipe import Recipe
from tests.support import releases
from tests.support.basics import ROOT, until
from tests.support.deployment import kill
from tests.support.model_server import last_prompt
from tests.support.sheets import Shown, write_sheet
from tests.support.shop import listing, product


@pytest.fixture(scope="session")
def paths(tmp_path_factory):
    return {
        "first": releases.install(releases.FORMAT_1, tmp_path_factory.mktemp("first")),
        "this": ROOT / "src",
        "next": releases.make_next(tmp_path_factory.mktemp("next")),
    }


class Mixed:
    """A deployment in which each process names its release."""

    def __init__(self, deployment, paths, db):
        self.deployment, self.client, self._paths, self._db = (
            deployment,
            deployment.client,
            paths,
            db,
        )
        deployment.set(app="tests.support.release_jobs:app")

    def env(self, release):
        path = self._paths[release]
        return {"PYTHONPATH": f"{path}:{ROOT}", "RELEASE": release, "RELEASE_PATH": str(path)}

    def worker(self, release):
        return self.deployment.worker(env=self.env(release) | {"REDRAFT_CONCURRENCY": "4"})

    def cli(self, release, *arguments):
        command = (sys.executable, "-m", "redraft", *arguments)
        return self.deployment.run(*command, env=self.env(release))

    def python(self, release, code):
        return json.loads(
            self.deployment.run(sys.executable, "-c", code, env=self.env(release)).stdout
        )

    def format(self, kind, id):
        return int(self._db.hget(f"{self.deployment.namespace}:{kind}:{id}", "format") or 1)

    def answer(self, session, value):
        self.client.answer(session.id, session.wait(60).question.id, value)

    def write_rows(self, rows):
        (self.deployment.folder / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))


@pytest.fixture
def mixed(fleet_with_model, model, paths, shared_redis):
    model.reply = last_prompt
    return Mixed(fleet_with_model, paths, shared_redis.db)


def test_a_mixed_fleet_finishes_a_batch_and_a_paused_session_and_repeats_nothing(mixed, model):
    old = mixed.worker("first")
    session = mixed.client.submit("interview", "tea")
    assert session.wait(60).question.text == "First?"
    new = mixed.worker("this")

    def once_both_releases_call(body):
        """More calls at once than one worker has slots, so neither can do it all."""
        until(lambda: model.most_in_flight > 4)
        return last_prompt(body)

    model.reply = once_both_releases_call
    mixed.write_rows(rows := [{"id": f"r{n}"} for n in range(60)])
    mixed.cli("first", "batch", "submit", "rows.jsonl", "--job", "twice", "--name", "rows")
    batch = mixed.client.batch("rows")
    assert batch.wait(120).counts["passed"] == 60
    results = list(batch.results())
    assert [result.output for result in results] == [f"{row['id']} attempt 2" for row in rows]
    assert {line[0] for line in mixed.deployment.ledger.lines("ran")} == {"first", "this"}
    assert {mixed.format("session", result.session_id) for result in results} == {1}
    assert mixed.client.submit_batch("twice", rows, name="rows").submitted.kept == 60

    kill(old)
    mixed.answer(session, "green")
    assert session.wait(60).question.text == "Second?"
    kill(new)
    mixed.worker("first")
    mixed.answer(session, "lemon")
    assert session.wait(60).output == "tea opening, green, lemon"
    assert Counter(Counter(map(last_prompt, model.requests)).values()) == {1: 122}


@pytest.mark.long
def test_after_an_upgrade_a_rerun_of_a_file_makes_no_call(mixed, model):
    model.reply = lambda body: "A steel kettle."
    (mixed.deployment.folder / "rows.csv").write_text(
        'id,name,max words,items\n1,kettle,,3\n2,teapot,,pens\n3,kettle,2,\n,"Kettle, steel",9,\n'
    )
    policy = '{"relax": {"step": 0.1}, "plateau": {}, "max_cost": 1, "backoff": {"initial": 0}}'
    command = ["run", "rows.csv", "--prompt", "Describe a {name}.", "--contains", "{name}"]
    command += ["--excludes", "best, cheap", "--policy", policy]
    mixed.deployment.set(prices='{"stand-in": {"input": 1, "output": 1}}')

    def run(release):
        mixed.cli(release, *command, "--out", f"{release}.jsonl")
        lines = (mixed.deployment.folder / f"{release}.jsonl").read_text().splitlines()
        return [json.loads(line) for line in lines], len(model.requests)

    (before, calls), (after, calls_after) = run("first"), run("this")
    assert [row["status"] for row in before] == ["passed", "exhausted", "exhausted", "passed"]
    assert calls_after == calls == 6
    kept = ("session_id", "input", "status", "output", "score", "usage", "created_at")
    assert [[row[name] for name in kept] for row in after] == [
        [row[name] for name in kept] for row in before
    ]


@pytest.mark.parametrize("keyed", [True, False])
@pytest.mark.long
def test_rows_of_the_first_release_pay_only_for_what_a_change_touches(mixed, model, keyed):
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
        mixed.write_rows(rows)
        model.requests.clear()
        arguments = (sys.executable, "-m", "redraft", *command, "--prompt", prompt, *flags)
        mixed.deployment.run(*arguments, env=mixed.env(release), code=code)
        lines = (mixed.deployment.folder / "out.jsonl").read_text().splitlines()
        return len(model.requests), [
            (row["output"], row["updated_at"]) for row in map(json.loads, lines)
        ]

    _, before = run("first")
    unpaid = run("this", "--budget-tokens", "1", prompt="A poem on {name}.", code=1)
    assert (unpaid[0], [text for text, _ in unpaid[1]]) == (0, [text for text, _ in before])
    rows = [row | {"notes": "changed"} for row in rows]
    assert run("this", "--threshold", "0.5", "--budget-tokens", "100000") == (0, before)
    calls, after = run("this", "--excludes", "cheap")
    assert (calls, [n for n in range(12) if before[n] != after[n]]) == (2, [0, 10])


@pytest.mark.long
@pytest.mark.long
def test_a_row_that_the_first_release_wrote_from_an_unformatted_cell_is_kept_with_a_note(
    mixed, model
):
    def run(release, *rows):
        write_sheet(mixed.deployment.folder / "in.xlsx", [["zip", "off"], *rows])
        return mixed.cli(release, "run", "in.xlsx", "--prompt", "{zip} has {off} off").stderr

    model.reply = lambda body: "A fine offer."
    old, new = ([Shown(zip, "00000"), Shown(0.25, "0%")] for zip in (501, 502))
    run("first", old)
    assert "Release 1.0 wrote 1 of the rows (the first is row 2)" in run("this", old, new)
    assert [*map(last_prompt, model.requests)] == ["501 has 0.25 off", "00502 has 25% off"]


def test_older_workers_leave_whatever_a_newer_release_wrote_and_run_the_rest(mixed):
    client, newest = mixed.client, mixed.worker("next")
    by_policy, by_reason = client.submit("upgraded", None), client.submit("stalls", None)
    plain = client.submit("interview", "tea")
    assert (by_policy.wait(60).status, by_reason.wait(60).output) == ("paused", "next")
    assert plain.wait(60).status == "paused"
    kill(newest)
    assert [mixed.format("session", s.id) for s in (by_policy, by_reason, plain)] == [
        FORMAT + 1,
        FORMAT + 1,
        1,
    ]
    # The first release can still read the recipe that the next one announced.
    submit = "import redraft; print(redraft.Client().submit_batch('upgraded', []).submitted.bad)"
    assert mixed.python("first", submit) == 0

    by_override = mixed.python(
        "next",
        f"""import json, redraft
client = redraft.Client()
client.answer({by_policy.id!r}, client.get({by_policy.id!r}).question.id, "yes")
batch = client.submit_batch("twice", [{{"id": "a"}}], name="rows", policy={{"novel": True}})
single = client.submit("twice", {{"id": "b"}}, policy={{"novel": True}})
checked = client.submit_batch("review", [{{"novel": 1}}, {{}}], name="checked")
print(json.dumps([batch.page()[0].session_id, single.id]))""",
    )
    assert mixed.format("batch", client.batch("rows").id) == FORMAT + 1
    checked = client.batch("checked").page()
    assert [mixed.format("session", row.session_id) for row in checked] == [FORMAT + 1, 1]
    for release, answer in (("first", "green"), ("this", "lemon")):
        worker, waiting = mixed.worker(release), [by_policy.id, *by_override]
        mixed.answer(plain, answer)
        plain.wait(60)
        for id in waiting:
            seen = client.get(id).due_at
            until(lambda id=id, seen=seen: client.get(id).due_at not in (None, seen))
            until(lambda id=id: client.get(id).reason == "newer_format")
        kill(worker)
    assert plain.get().passed
    assert mixed.deployment.ledger.lines("ran") == []
    mixed.worker("next")
    assert by_policy.wait(60).output == "next: yes"
    assert [client.wait(id, 60).output for id in by_override] == ["a attempt 2", "b attempt 2"]


# A policy, checks and a schedule are instructions, so no older release may ignore a part of them.
POLICIES = [
    {},
    {"threshold": 1, "review_below": 0, "max_cost": 2, "max_tokens": 10**15},
    {"relax": {}, "plateau": {"min_gain": 1e-7}, "max_cost": 1e-6, "candidates": 3},
    {"models": ["a", "ü"], "feedback": "chat", "timeout": 5, "relax": {"floor": 0}},
]


@pytest.mark.parametrize("release", ["first", "next"])
def test_every_release_stamps_a_row_alike(mixed, release):
    code = f"""import json
from redraft import Checks, Policy
from redraft.session.{"fleet" if release == "first" else "recipe"} import Recipe
recipe = Recipe(version="1", policy=Policy(), model="m")
print(json.dumps([recipe.stamp(overrides) for overrides in {POLICIES}]))"""
    recipe = Recipe(version="1", policy=Policy(), model="m")
    stamps = [recipe.stamp(overrides) for overrides in POLICIES]
    assert mixed.python(release, code) == stamps
    assert len(set(stamps)) == len(POLICIES)


@pytest.mark.long
def test_rows_are_packed_only_with_no_older_worker_and_an_older_reader_asks_for_an_upgrade(mixed):
    read = """
import json, redraft
try:
    print(json.dumps([each.output for each in redraft.Client().batch("b").results()]))
except redraft.RedraftError as error:
    print(json.dumps(str(error)))
"""
    older = mixed.worker("first")
    mixed.worker("this")
    mixed.client.submit_batch("generate", [{"id": 1, "prompt": "Hi"}], name="b").wait(60)
    assert mixed.python("first", read) == ["Hi"]
    older.terminate()
    until(lambda: len(mixed.client.overview().workers) == 1)
    mixed.client.submit_batch("generate", [{"id": 1, "prompt": "Hi"}], name="b").wait(60)
    assert "Upgrade redraft" in mixed.python("first", read)
