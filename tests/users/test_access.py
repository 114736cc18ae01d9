"""Every route, with every role and with another tenant's ids."""

import re
import sqlite3
from contextlib import closing

import pytest
from fastapi import APIRouter
from fastapi.testclient import TestClient

from redraft import Conflict, InvalidInput, NotFound
from redraft.users.models import ROLES
from redraft.web import server
from redraft.web.server import create_server

SECRET = "zebra"
"""All that belongs to the other tenant has this word in it."""
WEAK = {"max_attempts": 1, "review_below": 0.8}
OPEN = {"GET /health", "GET /sign-in", "POST /sign-in", "GET /static/console.css"}
# What is not named here or above is for viewers if it is a GET, and else for editors.
ROLE_FOR = {
    "viewer": r"POST /(sign-out|name)",
    "reviewer": r"POST .*/(answer|approve|retry|reject|undo|decide|audit|sheet)",
    "editor": r"GET /uploads.*",
    "admin": r"(DELETE|PUT) .*|.* (/v1)?/users.*|POST /schedules/.*",
}


def routes():
    modules = [*server._CONSOLE, server.metrics]
    found = [("", each) for module in modules for each in module.router.routes]
    for module in (server.sessions, server.batches, server.tenants, server.history, server.users):
        found += [("/v1", each) for each in module.router.routes]
    named = {f"{method} {prefix}{each.path}" for prefix, each in found for method in each.methods}
    return sorted(named | {"GET /health", "GET /openapi.json"})


def role_for(route):
    named = (role for role, pattern in ROLE_FOR.items() if re.fullmatch(pattern, route))
    return next(named, "viewer" if route.startswith("GET") else "editor")


@pytest.fixture
def harness(new_harness):
    return new_harness(model="small", prices={"small": {"input": 1, "output": 1}})


@pytest.fixture
def web(harness):
    harness.model.default = "a dog"
    with TestClient(create_server(harness.settings), base_url="http://localhost") as web:
        yield web


def as_user(harness, name, role, tenant=None):
    return {"Authorization": f"Bearer {harness.client.users.add(name, role, tenant=tenant)}"}


def add_work(harness, web, tenant):
    """A batch with a row in the inbox and a failed one, a session, a schedule, a user and an upload."""
    client, rows = (
        harness.client,
        [{"id": f"{tenant}-1", "prompt": tenant, "contains": "cat"}, {"id": 2}],
    )
    batch = client.submit_batch(
        "generate", rows, name=f"/{tenant}/b.csv", tenant=tenant, policy=WEAK
    )
    client.submit("generate", {"prompt": tenant}, key=f"{tenant}-2", tenant=tenant)
    client.schedules.add(tenant, "0 2 * * *", file=f"{tenant}.csv", tenant=tenant)
    harness.drain()
    admin = as_user(harness, f"{tenant}-admin", "admin", tenant)
    file = {"file": (f"{tenant}.csv", f"name\n{tenant}\n")}
    upload = web.post("/uploads", files=file, headers=admin, follow_redirects=False)
    web.put(f"/v1/tenants/{tenant}/budget", json={"cost": 5}, headers=admin).raise_for_status()
    return admin, {
        "sessions": client.inbox(tenant=tenant)[0].session_id,
        "batches": batch.id,
        "tenants": tenant,
        "schedules": tenant,
        "users": f"{tenant}-admin",
        "uploads": upload.headers["location"].rpartition("/")[2],
    }


def send(web, route, headers, ids=None, **options):
    method, path = route.split()
    id = ids[path.removeprefix("/v1").split("/")[1]] if ids and "{" in path else "nothing"
    path = re.sub(r"\{\w+\}", id, path)
    return web.request(method, path, headers=headers, follow_redirects=False, **options)


def test_each_route_is_open_to_its_role_and_those_above(harness, web):
    users = {role: as_user(harness, role, role) for role in ROLES}
    documented = web.get("/openapi.json", headers=users["viewer"]).json()["paths"]
    assert {f"{m.upper()} {path}" for path in documented for m in documented[path]} < {*routes()}
    for route in {*routes()} - OPEN:
        assert send(web, route, {}).status_code == 401, route
        for role, headers in users.items():
            status = send(web, route, headers).status_code
            is_too_low = ROLES.index(role) < ROLES.index(role_for(route))
            assert (status == 403, status in (401, 500)) == (is_too_low, False), (route, role)


def test_a_route_that_names_no_role_is_closed(harness):
    app, forgotten = create_server(harness.settings), APIRouter()
    forgotten.get("/v1/forgotten")(lambda: "open")
    app.include_router(forgotten)
    with TestClient(app, base_url="http://localhost") as web:
        assert web.get("/v1/forgotten").status_code == 403


def test_a_tenants_user_sees_and_changes_nothing_of_another(harness, web):
    _, theirs = add_work(harness, web, SECRET)
    admin, own = add_work(harness, web, "acme")
    before = harness.client.history(tenant=SECRET, limit=200).items
    asked = {
        "session": theirs["sessions"],
        "session_id": theirs["sessions"],
        "id": theirs["sessions"],
        "done": theirs["sessions"],
        "batch": theirs["batches"],
        "q": theirs["sessions"],
        "show": "all",
        "format": "csv",
        "by": "tenant",
    }
    for route in routes():
        if "{" in route:
            foreign, unknown = send(web, route, admin, theirs), send(web, route, admin)
            assert foreign.status_code == unknown.status_code in (403, 404), route
        for query in [
            {},
            {"tenant": SECRET},
            {"batch": "b.csv"},
            *({k: v} for k, v in asked.items()),
        ]:
            if route.startswith("GET") and "wait" not in route:
                reply = send(web, route, admin, own, params=query)
                assert reply.status_code < 500 and SECRET not in reply.text, (route, query)

    def got(path, **query):
        return web.get(path, params=query, headers=admin)

    assert got("/v1/inbox/counts").json()["total"] == 1
    assert [each["calls"] for each in got("/v1/spend").json()] == [2]
    assert [got(path).status_code for path in ("/metrics", "/v1/overview")] == [403, 403]
    assert got("/find", q=SECRET[:4]).status_code == 404
    assert "/acme/b.csv" in got("/v1/troubles").text
    for path, body in {
        "/v1/sessions": {"job": "generate", "input": {"prompt": "x"}, "tenant": SECRET},
        "/v1/batches": {"rows": [{"prompt": "x"}], "tenant": SECRET},
        "/v1/review": {"job": "review", "key": "k", "draft": "x", "input": {}, "tenant": SECRET},
        "/v1/sessions/retry-failed": {"tenant": SECRET},
        "/v1/sessions/redeliver": {"tenant": SECRET},
        "/v1/users": {"name": "spy", "role": "viewer", "tenant": SECRET},
    }.items():
        assert web.post(path, json=body, headers=admin).status_code == 403, path
    over = {
        "job": "generate",
        "input": {},
        "session_id": theirs["sessions"],
        "on_change": "restart",
    }
    assert web.post("/v1/sessions", json=over, headers=admin).status_code == 403
    revision = harness.client.get(theirs["sessions"]).revision
    file = {
        "file": ("r.csv", f"session_id,revision,decision\n{theirs['sessions']},{revision},reject\n")
    }
    assert "There is no session" in web.post("/inbox/sheet", files=file, headers=admin).text
    assert (
        web.post("/users/remove", data={"name": theirs["users"]}, headers=admin).status_code == 404
    )
    for name in (f"/{SECRET}/b.csv", theirs["batches"]):
        body = {"rows": [{"prompt": "x"}], "name": name}
        made = [web.post("/v1/batches", json=body, headers=admin).json()["batch"] for _ in range(2)]
        assert {(each["name"], each["tenant"]) for each in made} == {(f"{name} for acme", "acme")}
    assert harness.client.history(tenant=SECRET, limit=200).items == before


def test_what_a_user_does_is_recorded_under_their_name(harness, web):
    _, ids = add_work(harness, web, "acme")
    ana = as_user(harness, "Ana", "admin")
    session, batch = (f"/v1/{kind}/{ids[kind]}" for kind in ("sessions", "batches"))
    for path, body in [
        (f"{session}/approve", {"by": "Bo"}),
        (f"{session}/undo", {"by": "Bo"}),
        (f"{batch}/pause", None),
        (f"{batch}/resume", {"budget_cost": 2}),
        (f"{session}/cancel", None),
        (f"{batch}/reprocess", None),
        ("/v1/users", {"name": "Cy", "role": "viewer"}),
    ]:
        web.post(path, json=body, headers=ana).raise_for_status()
    web.post("/schedules/acme/steer", data={"action": "pause"}, headers=ana).raise_for_status()
    assert web.post(f"{batch}/audit", json={"sample": 0}, headers=ana).status_code == 422
    done = harness.client.history(by="Ana").items
    assert [(each.action, each.note) for each in done] == [
        *((name, None) for name in ("approve", "undo", "pause")),
        ("resume", "budget $2.00"),
        *((name, None) for name in ("cancel", "reprocess")),
        ("add_user", "Cy, viewer"),
        ("pause_schedule", "acme"),
    ]
    web.delete(f"{session}?force=true", headers=ana).raise_for_status()
    left = harness.client.history(ids["sessions"], kind="action").items
    assert [(each.action, each.by, each.key) for each in left] == [("purge", "Ana", None)]
    page = web.get("/history", headers=ana).text
    assert page.index("purged") < page.index("paused a schedule") < page.index("resumed")


def test_an_editor_keeps_within_the_budget_and_the_models_that_are_set(harness, web):
    editor, admin = (as_user(harness, role, role) for role in ("editor", "admin"))
    batch = {"name": "b", "rows": [{"prompt": "x"}]}

    def status(path, body, headers=editor):
        return web.post(f"/v1/batches{path}", json=body, headers=headers).status_code

    assert status("", batch | {"budget_cost": 2}) == 201
    for terms in ({"budget_cost": 3}, {"renew_budget": True}):
        assert {
            status("", batch | terms),
            status("/b/resume", terms),
            status("/b/reprocess", terms),
        } == {403}
    assert (status("", batch), status("/b/resume", {"budget_cost": 1})) == (201, 200)
    assert harness.client.batch("b").status().budget.cost == 1
    assert status("/b/resume", {"budget_cost": 3}, admin) == 200
    assert status("", batch | {"policy": {"models": ["local:/srv/weights"]}}) == 403
    assert status("", batch | {"stages": {"a": {"prompt": "x", "model": "local:/srv"}}}) == 403
    assert status("/b/reprocess", {"model": "local:/srv"}) == 403


def test_removing_a_user_ends_their_token_and_their_sign_in(harness, web):
    assert web.get("/v1/inbox").status_code == 200
    token = harness.client.users.add("Ana", "viewer")
    bearer = {"Authorization": f"Bearer {token}"}
    assert web.get("/v1/inbox").status_code == 401
    typed = {"token": f" {token}\n", "next": "/batches/b?status=a,b"}
    signed = web.post("/sign-in", data=typed, follow_redirects=False)
    assert signed.headers["location"] == "/batches/b?status=a,b"
    assert [web.get("/v1/inbox", headers=each).status_code for each in (bearer, {})] == [200, 200]
    harness.client.users.add("Bo", "admin")
    harness.client.users.remove("ANA")
    assert [web.get("/v1/inbox", headers=each).status_code for each in (bearer, {})] == [401, 401]
    harness.client.users.add("Ana", "admin")
    assert web.get("/v1/inbox").status_code == 401
    for name in ("Ana", "Bo"):
        harness.client.users.remove(name)
    assert [web.get("/v1/inbox", headers=each).status_code for each in (bearer, {})] == [401, 200]


def test_a_server_that_other_machines_reach_is_never_open(harness):
    with TestClient(
        create_server(harness.settings, is_local=False), base_url="http://localhost"
    ) as web:
        assert web.get("/v1/inbox").status_code == 401


def test_the_api_token_cannot_sign_in_under_a_users_name(new_harness):
    harness = new_harness(api_token="open-sesame")
    harness.client.users.add("Ana", "viewer")
    with TestClient(create_server(harness.settings)) as web:
        assert (
            web.post("/sign-in", data={"token": "open-sesame", "name": " ana"}).status_code == 401
        )
        for forged in ("", "a.b.c", "WzFd.e30.x", "bnVsbA.a.b"):
            assert (
                web.get("/v1/users", headers={"Cookie": f"redraft_console={forged}"}).status_code
                == 401
            )
        assert web.post("/sign-in", data={"token": "open-sesame", "name": "Bo"}).status_code == 200
        assert web.get("/v1/users").json()[0]["name"] == "Ana"


def test_names_and_roles_are_checked(harness):
    users = harness.client.users
    users.add(" Zoe\u0308  Ng ", "editor", tenant="acme")
    with pytest.raises(Conflict, match="Zoë Ng"):
        users.add("zoë ng", "admin")
    for name, role in (("", "admin"), ("a/b", "admin"), ("a\0", "admin"), ("Bo", "owner")):
        with pytest.raises(InvalidInput):
            users.add(name, role)
    with pytest.raises(NotFound):
        users.remove("Bo")


def test_the_command_prints_only_a_token_and_a_backup_has_only_its_hash(fleet):
    token = fleet.command("user", "add", "Ana", "--role", "editor", "--tenant", "acme").stdout
    assert re.fullmatch(r"rdu_[\w-]{43}\n", token)
    assert fleet.command("user", "ls").stdout.split()[3:] == ["Ana", "editor", "acme"]
    fleet.command("backup", "all.db")
    with closing(sqlite3.connect(fleet.folder / "all.db")) as db:
        dump = "".join(db.iterdump())
    assert "Ana" in dump and token.strip()[4:] not in dump
    fleet.command("user", "remove", "Ana")
    assert "no user 'Ana'" in fleet.command("user", "remove", "Ana", code=1).stderr
