"""Fills a store through an earlier release's client, and prints what that release then shows of it."""

import json
import sys

import redraft
from redraft import Client

ROWS = [
    {"id": n, "prompt": f"Row é{n}.", "contains": "cat" if n < 2 else "Row"} for n in range(150)
]
REVIEWED = {"max_attempts": 1, "review_below": 0.5}
HAS_TENANTS = hasattr(Client, "tenant")


def lost_delivery(client):
    client.submit("posted", "kettle", key="k").wait(60)


def finished_work(client):
    tenant = {"tenant": "acme"} if HAS_TENANTS else {}
    if HAS_TENANTS:
        client.tenant("acme").set_budget(tokens=50_000, period="day")
    client.submit("generate", {"prompt": "One."}, key="one", **tenant).wait(60)
    client.submit("interview", "tea", key="asks").wait(60)
    first = [row | {"prompt": "At first. Row"} if row["id"] == 5 else row for row in ROWS]
    for rows in ([*first, {"id": "gone", "prompt": "Gone."}], ROWS):
        batch = client.submit_batch(
            "generate", rows, name="rows", policy=REVIEWED, budget_tokens=10**7
        )
        batch.wait(60)
    client.approve(batch.page()[0].session_id, edit="My cat.", by="ana")
    for job in ("twice", "judged"):
        client.submit_batch(job, [{"id": f"r{n}"} for n in range(6)], name=job).wait(60)


def open_work(client):
    client.submit_batch("twice", [{"id": f"o{n}"} for n in range(3)], name="open")
    client.submit("generate", {"prompt": "Queued."}, key="queued")


def shown(client):
    results = [client.get(each.session_id) for each in client.list(limit=1000).items]
    kept = {"key", "input", "status", "reason", "output", "score", "created_at", "updated_at"}
    kept.add("usage")
    return {
        "results": {
            each.session_id: each.model_dump(mode="json", include=kept) for each in results
        },
        "attempts": {each.session_id: [a.score for a in each.attempts] for each in results},
        "inbox": [each.session_id for each in client.inbox().items],
        "batches": {
            each.name: each.model_dump(mode="json", include={"counts", "spent_tokens", "budget"})
            for each in client.batches()
        },
        "rows": [each.key for each in client.batch("rows").results()],
    }


if __name__ == "__main__":
    assert "site" in redraft.__file__
    with Client() as old:
        print(json.dumps(globals()[sys.argv[1]](old)))
