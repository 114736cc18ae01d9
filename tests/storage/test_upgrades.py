"""What real processes of an earlier release stored, in the hands of this one."""

import json
import sys

import pytest

from tests.support import releases
from tests.support.basics import ROOT
from tests.support.deployment import kill
from tests.support.model_server import last_prompt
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
        deployment.set(app="tests.support.release_jobs:app")

    def env(self, release):
        path = self._paths[release]
        return {"PYTHONPATH": f"{path}:{ROOT}", "RELEASE": release, "RELEASE_PATH": str(path)}

    def worker(self, release):
        return self.deployment.worker(env=self.env(release) | {"REDRAFT_CONCURRENCY": "4"})

    def cli(self, release, *arguments):
        command = (sys.executable, "-m", "redraft", *arguments)
        return self.deployment.run(*command, env=self.env(release))

    def answer(self, session, value):
        self.client.answer(session.id, session.wait(60).question.id, value)

    def write_rows(self, rows):
        (self.deployment.folder / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))


@pytest.fixture
def upgrade(fleet_with_model, model, paths):
    model.reply = last_prompt
    return Releases(fleet_with_model, paths)


@pytest.mark.parametrize("release", releases.COMMITS)
def test_new_workers_finish_what_the_old_ones_began_and_repeat_nothing(upgrade, model, release):
    model.reply = lambda body: VERDICT if "response_format" in body else last_prompt(body)
    old = upgrade.worker(release)
    upgrade.cli(release, "submit", "interview", '"tea"', "--key", "k")
    session = upgrade.client.session_for("interview", "k")
    assert session.wait(60).question.text == "First?"
    upgrade.write_rows(rows := [{"id": f"r{n}"} for n in range(6)])
    for job in ("twice", "judged"):
        upgrade.cli(release, "batch", "submit", "rows.jsonl", "--job", job, "--name", job)
        assert upgrade.client.batch(job).wait(60).counts["passed"] == 6
    kill(old)
    upgrade.cli(release, "batch", "submit", "rows.jsonl", "--job", "twice", "--name", "open")
    model.requests.clear()

    upgrade.worker("this")
    for job in ("twice", "judged"):
        submitted = upgrade.client.submit_batch(job, rows, name=job).submitted
        assert (submitted.kept, submitted.started) == (6, 0)
    for name in ("twice", "judged", "open"):
        assert upgrade.client.batch(name).wait(60).counts["passed"] == 6
    upgrade.answer(session, "green")
    assert session.wait(60).question.text == "Second?"
    upgrade.answer(session, "lemon")
    assert session.wait(60).output == "tea opening, green, lemon"
    attempts = [f"{row['id']} attempt {number}" for row in rows for number in (1, 2)]
    assert sorted(map(last_prompt, model.requests)) == [*attempts, "tea opening, green, lemon"]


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
        arguments = (sys.executable, "-m", "redraft", *command, "--prompt", prompt, *flags)
        upgrade.deployment.run(*arguments, env=upgrade.env(release), code=code)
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
