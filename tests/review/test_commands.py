"""Reviewing and auditing by command and over HTTP, with a real worker."""

import csv
import json

import httpx2

from tests.support.listings import products


def test_the_commands_and_the_api_guard_decisions_take_sheets_and_audit(fleet):
    fleet.set(app="tests.support.listings:app")
    worker, url = fleet.worker(wait=False), fleet.server("redraft", "serve") + "/v1"
    fleet.await_worker(worker)
    rows = [*products("mug", "jug", "pot"), *products("pan", "wok", grades=[0.9])]
    (batch := fleet.client.submit_batch("listing", rows, name="b")).wait(60)
    mug, jug, pot, *_ = batch.results()

    fleet.command("approve", mug.session_id, "--seen", jug.revision, code=1)
    misspelt = fleet.command("approve", mug.session_id, "--edit", '{"titel": "A mug"}', code=2)
    assert "'titel' was unexpected" in misspelt.stderr
    edit = json.dumps(mug.output | {"title": "A mug, guaranteed"})
    fleet.command("approve", mug.session_id, "--edit", edit, "--no-overrule", code=2)
    assert (
        "add --overrule" in fleet.command("approve", mug.session_id, "--edit", edit, code=2).stderr
    )
    approved = fleet.command("approve", mug.session_id, "--edit", edit, "--overrule")
    assert "breaks excludes:guaranteed" in approved.stderr
    assert "paused (review)" in fleet.command("undo", mug.session_id).stdout

    def post(path, **body):
        return httpx2.post(f"{url}/{path}", json=body, trust_env=False)

    session = f"sessions/{jug.session_id}"
    assert post(f"{session}/reject", seen=pot.revision).status_code == 409
    assert "excludes:guaranteed" in post(f"{session}/approve", edit=json.loads(edit)).text
    assert post(f"{session}/approve", edit=42).status_code == 422
    assert post(f"{session}/reject", seen=jug.revision).json()["status"] == "rejected"
    assert post(f"{session}/undo").json()["status"] == "paused"

    assert "Sent 2 rows" in fleet.command("batch", "audit", "b", "--sample", "2").stdout
    assert post("batches/b/audit").json() == {"drawn": 3}
    fleet.command("inbox", "--batch", "b", "--out", "review.csv")
    with (fleet.folder / "review.csv").open(encoding="utf-8-sig", newline="") as file:
        sheet = [row | {"decision": "approve"} for row in csv.DictReader(file)]
    with (fleet.folder / "review.csv").open("w", newline="") as file:
        csv.writer(file).writerows([sheet[0], *(row.values() for row in sheet)])
    fleet.client.reject(pot.session_id, by="Bo")
    applied = fleet.cli("inbox", "--apply", "review.csv", code=1).stdout
    assert "4 approved, 1 changed meanwhile" in applied and "rejected by Bo" in applied
    report = fleet.command("batch", "report", "b").stdout
    assert "People accept 100% (15% to 100%)" in report and "too small" in report

    fleet.client.schedules.add("nightly", "0 0 1 1 *", reprocess="b")
    assert "paused" in fleet.command("schedule", "pause", "nightly").stdout
    assert "paused" not in fleet.command("schedule", "resume", "nightly").stdout
