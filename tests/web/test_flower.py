import httpx2
from playwright.sync_api import expect

from tests.support.basics import ROOT, until
from tests.support.browser import browser_page
from tests.support.scripted import state


def test_flower_shows_each_pass_and_its_queues_and_a_revoke_cancels_the_session(fleet):
    (fleet.folder / "config").symlink_to(ROOT / "config")
    url = fleet.server("redraft", "flower")
    api = httpx2.Client(base_url=url, timeout=60, trust_env=False)
    fleet.set(concurrency=1)
    worker = fleet.worker()
    listeners = [
        each.laddr.ip for each in fleet.processes[0].net_connections() if each.status == "LISTEN"
    ]
    assert listeners == ["127.0.0.1"]
    until(
        lambda: any(f"-{worker.pid}@" in name for name in api.get("/api/workers?status=1").json())
    )

    def tasks(session):
        found = [
            task for task in api.get("/api/tasks").json().values() if task["args"] == session.id
        ]
        return [
            (t["name"], t["state"], t["result"] or t["exception"])
            for t in sorted(found, key=lambda t: t["uuid"])
        ]

    retried = fleet.client.submit(
        "work",
        {"scores": [0.4, 0.9], "text": "PRIVATE"},
        policy={"backoff": {"initial": 0.5, "jitter": 0}},
    )
    asking = fleet.client.submit("asks", "PRIVATE")
    raising = fleet.client.submit("work", {"raises": "PRIVATE"}, policy={"max_errors": 1})
    until(
        lambda: (
            [each[1] for session in (retried, asking, raising) for each in tasks(session)]
            == ["SUCCESS"] * 3 + ["FAILURE"]
        )
    )
    assert tasks(retried) == [
        ("work", "SUCCESS", "'attempt 1: score 0.40, retry in 0.5 s'"),
        ("work", "SUCCESS", "'attempt 2: score 0.90, passed'"),
    ]
    assert tasks(asking) == [("asks", "SUCCESS", "'attempt 1: paused (question)'")]
    assert tasks(raising) == [
        ("work", "FAILURE", "RunFailed('attempt 1: ValueError, failed (max_errors)')")
    ]
    assert "PRIVATE" not in api.get("/api/tasks").text

    running = fleet.client.submit("work", {"scores": [0.5], "hang_at": 2})
    until(lambda: [each[1] for each in tasks(running)] == ["SUCCESS", "STARTED"])
    queued = [fleet.client.submit("work", {}) for _ in range(3)]
    until(
        lambda: (
            api.get("/api/workers?refresh=1").status_code == 200
            and api.get("/api/queues/length").json()["active_queues"]
            == [{"name": "default", "messages": 3}]
        )
    )
    (task_id,) = api.get("/api/tasks?state=STARTED").json()
    revoke = f"/api/task/revoke/{task_id}?terminate=true"
    for foreign in (
        {"Origin": "https://shop.example"},
        {"Origin": "null"},
        {"Sec-Fetch-Site": "same-site", "Sec-Fetch-Dest": "empty"},
        {"Host": "shop.example"},
    ):
        assert api.get("/api/tasks", headers=foreign).status_code == 403
        assert api.post(revoke, headers=foreign).status_code == 403
    assert running.get().status == "running"
    assert "access-control-allow-origin" not in api.get("/api/tasks").headers
    link = {"Sec-Fetch-Site": "same-site", "Sec-Fetch-Dest": "document"}
    assert api.get("/tasks", headers=link).status_code == 200
    api.post(revoke, headers={"Origin": url}).raise_for_status()
    assert (*state(running.wait(30)), running.get().output) == ("cancelled", "revoked", "draft 1")
    assert all(session.wait(30).passed for session in queued)

    with browser_page() as page:
        page.goto(f"{url}/tasks")
        expect(page.locator("tr", has_text="score 0.40, retry in 0.5 s")).to_contain_text(
            retried.id, timeout=30_000
        )
