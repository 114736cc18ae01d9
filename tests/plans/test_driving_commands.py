"""A caller's plan, pace, pictures and transcripts, through the commands and the API."""

import base64
import json
import re

import httpx2

from tests.support.model_server import text_of
from tests.support.pictures import picture, pictures_sent


def test_the_commands_and_the_routes(fleet_with_model, model):
    fleet, red = fleet_with_model, picture("red")
    model.reply = lambda body: (
        "A kettle." if re.search("kettle|better", text_of(body["messages"][-1])) else "A pot."
    )
    (fleet.folder / "red.png").write_bytes(red)
    fleet.worker(wait=False)
    api = httpx2.Client(base_url=fleet.server("redraft", "serve") + "/v1", timeout=60)

    def run(**body):
        id = api.post("/sessions", json={"job": "generate"} | body).json()["session_id"]
        return api.get(f"/sessions/{id}/wait").json()

    assert run(input={"prompt": "Write."}, plan=["A kettle.", "Done."])["output"][0] == "A kettle."
    policy = {"auto_retry": False, "tell_checks": False}
    id = run(input={"prompt": "Write.", "contains": ["kettle"]}, policy=policy)["session_id"]
    assert api.get(f"/sessions/{id}/messages").json()[-1]["content"] == "A pot."
    assert "assistant: A pot." in fleet.command("show", id, "--messages").stdout
    assert f"redraft retry | approve | reject {id}" in fleet.command("show", id).stdout
    fleet.command("retry", id)
    assert api.get(f"/sessions/{id}/wait").json()["passed"]

    model.requests.clear()
    assert "was not opened" in run(input={"prompt": "See.", "prompt_images": ["red.png"]})["error"]
    assert run(input={"prompt": "See.", "prompt_images": [base64.b64encode(red).decode()]})[
        "passed"
    ]
    (fleet.folder / "rows.csv").write_text("prompt,photo\nSee.,red.png\n")
    flags = ["--image", "photo", "--contains", "kettle", "--no-tell-checks", "--keep-calls"]
    fleet.command("batch", "submit", "rows.csv", "--name", "rows", *flags)
    fleet.client.batch("rows").wait(60)
    assert [*map(pictures_sent, model.requests)] == [[red]] * 3

    fleet.command("batch", "export", "rows", "--form", "pairs")
    pair = json.loads((fleet.folder / "pairs.jsonl").read_text())
    assert [pair[side][0]["content"] for side in ("chosen", "rejected")] == ["A kettle.", "A pot."]
    assert api.get("/batches/rows/export?form=pairs").json() == pair
    assert "JSON Lines" in api.get("/batches/rows/export?form=chat&format=csv").json()["detail"]
    assert api.get("/batches/rows/export?format=parquet").content.startswith(b"PAR1")
