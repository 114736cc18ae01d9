"""Second runs through the commands, on real workers, counted by the model server."""

import csv
import json
import re

import pytest

from tests.support.deployment import kill
from tests.support.model_server import last_prompt
from tests.support.shop import kinds_of, listing, product

PRICES = json.dumps({"stand-in": {"input": 1, "output": 1}})


def write_rows(fleet, rows):
    with (fleet.folder / "in.csv").open("w", newline="") as file:
        writer = csv.DictWriter(file, rows[0])
        writer.writeheader()
        writer.writerows(rows)


def exported(fleet, name="out.csv"):
    return list(csv.DictReader((fleet.folder / name).read_text("utf-8-sig").splitlines()))


@pytest.mark.long
@pytest.mark.parametrize("size", [160, 2000])
def test_a_batch_pays_only_for_what_each_change_touches(fleet_with_model, model, size):
    fleet, rows = fleet_with_model, [*map(product, range(size))]
    tenth, twentieth, decided = size // 10, size // 20, size // 4 - 20
    model.reply = lambda body: listing(last_prompt(body))
    fleet.set(prices=PRICES, max_output_tokens=100)
    fleet.workers(2)
    flags = {
        "--prompt": "Describe {name}.",
        "--rubric": "Bold.",
        "--max-attempts": "1",
        "--review-below": "0.8",
    }
    batch = fleet.client.batch("shop")

    def run(**more):
        """Gives what the command said first, and the server's count of drafts and verdicts."""
        write_rows(fleet, rows)
        model.requests.clear()
        flags.update({f"--{name.replace('_', '-')}": str(value) for name, value in more.items()})
        said = fleet.command(
            "batch",
            "submit",
            "in.csv",
            "--name",
            "shop",
            *(each for pair in flags.items() for each in pair),
        )
        batch.wait(180)
        batch.export(fleet.folder / "out.csv")
        assert all(row["output"] for row in exported(fleet))
        return said.stderr.splitlines()[0], kinds_of(map(last_prompt, model.requests))

    def shown():
        return [(each.status, each.output, each.updated_at) for each in batch.results()]

    def touched(before):
        return sum(old != new for old, new in zip(before, shown(), strict=True))

    assert run()[1] == (size, size)
    edited = [int(each.key) for each in fleet.client.inbox(limit=1000) if int(each.key) < 80]
    for n, result in enumerate(batch.page(limit=80)):
        if n in edited:
            fleet.client.approve(result.session_id, edit=f"My own thing{n}.")
    assert len(edited) == 20

    before = shown()
    said, calls = run(excludes="cheap")
    assert re.fullmatch(
        rf"{size:,} rows: {size - tenth - 20:,} kept, {tenth} to redo, 20 edits kept; about \$0\.0\d+\.",
        said,
    )
    assert (calls, touched(before)) == ((tenth, tenth), tenth)

    before = shown()
    said, calls = run(threshold=0.6)
    assert f"{decided} decided again at no cost" in said
    assert (calls, touched(before), batch.status().counts["passed"]) == ((0, 0), decided, size)

    before = shown()
    rows = [row | {"name": f"other{row['id']}"} if row["id"] % 20 == 1 else row for row in rows]
    assert (run()[1], touched(before)) == ((twentieth, twentieth), twentieth)

    before = shown()
    rows = [row | {"notes": "changed"} for row in rows]
    assert (run()[1], touched(before), exported(fleet)[0]["notes"]) == ((0, 0), 0, "changed")

    cap = batch.status().spent_tokens + batch.status().usage.tokens // 8
    drafts, verdicts = run(prompt="Write a poem on {name}.", budget_tokens=cap)[1]
    assert batch.status().reason == "budget"
    assert 0 < verdicts <= drafts < size - 20
    for (_, text, _), row in zip(before, exported(fleet), strict=True):
        kept = row["outdated"] == "true" and row["output"] == text
        assert kept or ("poem" in row["output"] and row["outdated_output"] in ("", text))
    assert [each.output for each in fleet.client.inbox(limit=100) if each.error] == [
        f"My own thing{n}." for n in edited
    ]

    assert run(prompt="Describe {name}.")[1] == (0, 0)
    assert shown() == before
    assert (batch.status().state, len(fleet.client.inbox())) == ("done", 0)


@pytest.mark.long
def test_a_dry_run_pays_nothing_and_a_sample_counts_towards_the_run(fleet_with_model, model):
    fleet = fleet_with_model
    model.reply = lambda body: listing(last_prompt(body))
    fleet.set(prices=PRICES)
    write_rows(fleet, [*map(product, range(40))])
    run = ("run", "in.csv", "--prompt", "Describe {name}.", "--out", "out.csv")
    assert re.match(r"40 rows: 40 to run; about \$", fleet.cli(*run, "--dry-run").stderr)
    assert (model.requests, fleet.client.batches()) == ([], [])
    sample = fleet.cli(*run, "--sample", "8").stdout
    assert (sample.count("for a home."), len(model.requests)) == (8, 8)
    assert re.search(r"pass rate +100% \(7\d% to 100%\) of all 40 rows\ncost +\$.* to \$", sample)
    assert not (fleet.folder / "out.csv").exists()

    # Two at once: one does the work, and the other waits and finds it done.
    both = [fleet.start("redraft", *run) for _ in range(2)]
    assert [each.wait(120) for each in both] == [0, 0]
    assert "40 rows: 32 to run, 8 kept, 0 to redo" in fleet.logs()
    assert (len(model.requests), len(exported(fleet))) == (40, 40)


@pytest.mark.long
def test_a_mixed_fleet_keeps_rows_of_either_version_until_the_deploy_is_over(fleet):
    (fleet.folder / "versioned.py").write_text(
        "import os, redraft\napp = redraft.App()\n"
        "@app.job(version=os.environ['VERSION'])\ndef write(row): return os.environ['VERSION']\n"
    )
    fleet.set(app="versioned:app", lease_seconds=3)

    def submit():
        batch = fleet.client.submit_batch("write", [{"id": n} for n in range(30)], name="b")
        batch.wait(60)
        return (
            batch.submitted.started,
            {each.version for each in batch.results()},
            batch.submitted.notes,
        )

    old = fleet.worker(env={"VERSION": "1"})
    assert submit() == (30, {"1"}, [])
    fleet.worker(env={"VERSION": "2"})
    started, versions, [note] = submit()
    assert (started, versions, "do not all run the same version" in note) == (0, {"1"}, True)
    kill(old)
    assert submit() == (30, {"2"}, [])
