"""Every text can be traced, and what was spent can be summed."""

import json
import re
from datetime import UTC, datetime, timedelta

import pytest
from fastapi.testclient import TestClient

from redraft import InvalidInput, Job
from redraft.web.server import create_server
from tests.storage.conftest import new_database  # noqa: F401
from tests.storage.test_record import PRICES, REVIEWED, fill
from tests.support.basics import ROOT
from tests.support.storage import query

DAY = 86400


@pytest.fixture
def harness(new_harness):
    return new_harness(prices=PRICES)


def test_a_text_is_traced_to_its_prompt_model_cost_scores_and_person(harness):
    input = {"prompt": "Name a pet.", "system": "Be brief.", "contains": "cat"}
    policy = REVIEWED | {"max_attempts": 2}
    result = harness.run("generate", input, key="pet", policy=policy, replies=["A dog.", "A fish."])
    harness.client.approve(result.session_id, edit="A cat.", by="ana", note="Closer.")
    harness.client.undo(result.session_id)
    entries = harness.client.history(result.session_id)
    kinds = ["call", "draft", "call", "draft", "decision", "result", "decision"]
    assert [(each.kind, each.key) for each in entries] == [(kind, "pet") for kind in kinds]
    first, dog, second, fish, edit, _, undo = entries
    for call, request in zip((first, second), harness.model.requests, strict=True):
        assert [each.content for each in call.prompt] == [m.content for m in request.messages]
    assert (first.model, first.attempt, second.attempt) == ("scripted", 1, 2)
    assert first.usage + second.usage == result.usage and result.usage.cost > 0
    assert (dog.text, dog.scores, fish.text) == ("A dog.", {"contains:cat": 0}, "A fish.")
    assert (edit.action, edit.by, edit.text, edit.note) == ("edit", "ana", "A cat.", "Closer.")
    assert undo.action == "undo" and abs(edit.at - datetime.now(UTC)) < timedelta(minutes=5)


def test_a_changed_input_leaves_the_earlier_edit_its_person_and_its_cost(harness):
    input = {"prompt": "Old.", "contains": "cat"}
    id = harness.run("generate", input, key="k", policy=REVIEWED, replies=["A dog."]).session_id
    harness.client.approve(id, edit="My cat.", by="ana")
    before = harness.client.history(id).items
    harness.run("generate", {"prompt": "New."}, key="k", on_change="restart", replies=["Another."])
    after = harness.client.history(id).items
    assert after[: len(before)] == before
    replaced = after[len(before)]
    assert (replaced.kind, replaced.input, replaced.text) == ("replaced", input, "My cat.")
    assert harness.client.spend()[0].calls == 2


def test_new_scores_are_added_and_the_old_ones_stay(shop):
    shop.rows = shop.rows[:1]
    shop.run()
    shop.checks = {"excludes": ["cheap"]}
    shop.run()
    scored = [each for each in shop.client.history(batch=shop.batch.name) if each.attempt == 1]
    assert [(each.kind, each.score) for each in scored[1:]] == [("draft", 1), ("score", 0)]


def test_filters_and_pages(harness):
    fill(harness)
    client = harness.client
    everything = client.history(limit=1000).items
    pages, page = [], None
    while page is None or page.cursor:
        pages += (page := client.history(limit=4, after=page and page.cursor))
    assert pages == everything and len(everything) > 20
    middle = everything[10]
    for given, wanted in [
        ({"job": "interview"}, lambda each: each.job == "interview"),
        ({"batch": "rows"}, lambda each: each.batch),
        ({"tenant": "acme"}, lambda each: each.key == "one"),
        ({"by": "ana"}, lambda each: each.text == "My cat."),
        ({"kind": "call", "batch": "rows"}, lambda each: each.batch and each.usage),
        ({"kind": ["call", "draft"]}, lambda each: each.kind in ("call", "draft")),
        ({"kind": ["decision", "copied"], "batch": "rows"}, lambda each: each.by),
        ({"since": middle.at}, lambda each: each.at >= middle.at),
        ({"until": middle.at.isoformat()}, lambda each: each.at < middle.at),
        ({"after": middle.id}, lambda each: each.at > middle.at),
    ]:
        assert [] != client.history(**given).items == [*filter(wanted, everything)]
    for bad in ({"since": "last week"}, {"after": "x"}, {"kind": "all"}, {"limit": 0}):
        with pytest.raises(InvalidInput):
            client.history(**bad)


def test_spend_is_summed_by_tenant_and_month(harness):
    async def own(cost, ctx):
        await ctx.reserve(cost=1)
        await ctx.charge(cost=cost, input_tokens=10, output_tokens=5)
        return "text"

    job, months = Job(own), []
    for charges in ([("acme", 0.1), ("acme", 0.2), (None, 0.5)], [("acme", 0.25)]):
        results = [harness.run(job, cost, tenant=tenant) for tenant, cost in charges]
        months.append(f"{results[0].created_at:%Y-%m}")
        harness.advance(40 * DAY)
    lines = harness.client.spend(by=["tenant", "month"])
    assert [(e.tenant, e.month, e.calls, e.tokens, e.cost) for e in lines] == [
        (None, months[0], 1, 15, 0.5),
        ("acme", months[0], 2, 30, 0.3),
        ("acme", months[1], 1, 15, 0.25),
    ]
    assert harness.client.spend(tenant="acme", since=f"{months[1]}-01")[0].cost == 0.25
    assert harness.client.spend(job="other")[0].calls == 0
    with pytest.raises(InvalidInput, match="not by 'colour'"):
        harness.client.spend("colour")


def test_the_commands_and_the_routes_show_the_same(harness, fleet):
    fill(harness)
    fleet.set(
        namespace=harness.settings.namespace, database_url=harness.settings.database_url or ""
    )
    said = fleet.command("history", "0", "--batch", "rows").stdout
    assert "edit by ana" in said and "My cat." in said and "Row 0." in said and "Row 1." not in said
    table = fleet.command("spend", "--by", "batch,job").stdout.splitlines()
    assert table[-1].split()[:3] == ["rows", "generate", "6"]
    with TestClient(create_server(harness.settings), base_url="http://127.0.0.1") as http:
        for route, command, expected in [
            ("history?by=ana", ["history", "--by", "ana"], harness.client.history(by="ana")),
            ("spend?by=tenant&by=day", ["spend", "--by", "tenant,day"], None),
        ]:
            found = http.get(f"/v1/{route}").json()
            assert found == json.loads(fleet.command(*command, "--json").stdout)
            assert found == expected.model_dump(mode="json") if expected else len(found) == 2
        assert http.get("/v1/history?since=soon").status_code == 422


def test_the_tables_are_as_the_manual_says(harness):
    fill(harness)
    page = (ROOT / "docs/reference/operating.md").read_text().partition("## Tables for analysts")[2]
    tables = re.findall(r"(?m)^\| `(\w+)` \|.*\|(.*)\|$", page)
    for table, columns in tables:
        names = ", ".join(f'{table}."{name}"' for name in re.findall(r"`(\w+)`", columns))
        assert query(harness.client, f"SELECT {names} FROM {table}")
    rows = query(harness.client, re.search(r"(?s)```sql\n(.*?)```", page)[1])
    assert (len(tables), len(rows), rows[0]) == (5, 6, ("0", "passed", '"My cat."'))
