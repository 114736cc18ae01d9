"""The jobs in workers/ and the programs in producers/, on real workers."""

import json
import sys

import httpx2
import pytest
from python_calamine import CalamineWorkbook

from tests.support.basics import ROOT, free_port, listening, python_examples, until
from tests.support.deployment import kill
from tests.support.model_server import last_prompt


@pytest.fixture
def shop(fleet_with_model):
    fleet_with_model.set(app="workers.app:app")
    return fleet_with_model


def producer(shop, name, *arguments, **options):
    return shop.run(sys.executable, "-m", f"producers.{name}", *arguments, **options).stdout


@pytest.mark.long
def test_products_are_described_singly_overnight_and_for_a_backend(shop, model):
    model.reply = lambda body: (
        "Buy it." if "mug" in last_prompt(body) and body["model"] != "big" else last_prompt(body)
    )
    port = free_port()
    shop.set(webhook_url=f"http://127.0.0.1:{port}/webhooks/redraft", webhook_secret="between-us")
    shop.start("uvicorn", "producers.backend:api", "--port", port)
    shop.worker()
    until(lambda: listening(port))
    assert producer(shop, "describe_one").startswith("passed after 1 attempts")

    backend = httpx2.Client(base_url=f"http://127.0.0.1:{port}", trust_env=False)
    assert backend.put("/products/B-2", json={"name": "pan", "material": "iron"}).status_code == 202
    assert "iron pan" in until(lambda: backend.get("/products/B-2/description").json().get("text"))
    assert (
        backend.post(
            "/webhooks/redraft", content="{}", headers={"Redraft-Signature": "t=1,v1=0"}
        ).status_code
        == 401
    )

    report = producer(shop, "nightly", ROOT / "producers/samples/products.csv", "--stronger", "big")
    assert "passed at attempt 1  4 (80%)\npassed in the end    5 (100%)" in report
    rows = (
        CalamineWorkbook.from_path(shop.folder / "out/descriptions.xlsx")
        .get_sheet_by_index(0)
        .to_python()
    )
    assert (rows[3][0], rows[3][5]) == ("0043", "passed")
    calls = len(model.requests)
    producer(shop, "nightly", ROOT / "producers/samples/products.csv")
    assert len(model.requests) == calls


@pytest.mark.long
def test_a_post_is_reviewed_against_its_brief(shop, model):
    model.script({"issues": ["Say how long to wait."], "score": 0.5}, {"issues": [], "score": 0.7})
    shop.worker()
    for text, advice in (
        ("Boil it.", 'Use the word "vinegar".'),
        ("Boil vinegar.", "Say how long"),
        ("Boil vinegar, wait.", "Attempt 3: passed"),
    ):
        (shop.folder / "post.md").write_text(text)
        assert advice in producer(shop, "review_post", "post.md")
    assert "first-time owners" in last_prompt(model.requests[0])


def teach(body):
    prompt = last_prompt(body)
    if prompt.startswith("Check"):
        return {"comment": "Noted.", "verdict": prompt.split("'")[-2]}
    return "EXPLANATION" if prompt.startswith("Explain") else "QUESTION"


@pytest.mark.long
def test_the_tutor_follows_the_answers_though_its_worker_is_killed(shop, model):
    model.reply = teach
    session = shop.client.submit(
        "tutor", {"concepts": {"Sums": ["carrying"], "Shapes": ["angles"]}}
    )
    shop.set(lease_seconds=2)
    asked, worker = [], shop.worker()
    for answer in ("confused", "partial", "understood", "understood"):
        question = session.wait(60).question
        kill(worker)
        worker = shop.worker()
        asked.append(question.text.split())
        shop.client.answer(session.id, question.id, answer)
    result = session.wait(60)
    both = ["EXPLANATION", "QUESTION"]
    assert (asked, result.status, len(model.requests)) == (
        [both, both, ["QUESTION"], both],
        "passed",
        11,
    )
    told = producer(shop, "lesson", "ana", stdin="confused\n" * 3 + "understood\n" * 2)
    assert "what the denominator counts: below_bar" in told and "of 100: passed" in told


@pytest.mark.long
def test_the_flows_and_the_handbook(shop, model):
    shop.worker()
    client, out = shop.client, shop.folder / "out"

    model.script("Use vinegar [manual.md].")
    session = client.submit("answer", "How often should I descale the kettle?")
    assert (
        "".join(event.text or "" for event in session.events())
        == "Use vinegar [manual.md]."
        == session.get().output
    )
    sent = str(model.requests[0]["messages"])
    assert sent.index("[Observation from manual]: (manual.md) To descale") < sent.index(
        "[Observation from faq]: (faq.md) How often"
    )

    model.script("Version 2.1 exports CSV.")
    released, unknown = (
        client.submit("release_note", {"version": version}).wait(30) for version in ("2.1", "9")
    )
    assert "barcode" in last_prompt(model.requests[-1])
    assert (out / "release-notes/2.1.md").read_text() == released.output
    assert (
        out / f"notices/{unknown.session_id}.txt"
    ).read_text() == "9: failed. Nothing was saved."

    model.reply = lambda body: (
        {"issues": [], "score": 1}
        if "response_format" in body
        else " / ".join(part[:11] for m in body["messages"] for part in m["content"].split("\n\n"))
    )
    assert (
        client.submit("panel", "Rent or buy").wait(30).output
        == "Rent or buy / Lead: Rent  / Cost expert / Risk expert / Weigh the t"
    )

    model.reply = lambda body: (
        {"value": ["Start", "Use", "Care"]} if "response_format" in body else "word " * 40
    )
    book, folder = {"topic": "kettles", "folder": "kettles"}, out / "handbooks/kettles"
    assert (
        client.submit("handbook", book, key="k", policy={"max_steps": 1}).wait(30).reason
        == "max_steps"
    )
    (folder / "03-care.md").write_text("Written by hand.")
    calls = len(model.requests)
    result = client.submit("handbook", book, key="another").wait(30)
    assert [step.skipped for step in result.plan.steps] == [
        "01-start.md exists",
        None,
        "03-care.md exists",
    ]
    (folder / "01-start.md").unlink()
    assert client.submit("handbook", book, key="another", rerun=True).wait(30).passed
    assert (len(model.requests) - calls, (folder / "03-care.md").read_text()) == (
        2,
        "Written by hand.",
    )
    assert (
        json.loads((folder / "outline.json").read_text()) == ["Start", "Use", "Care"]
        and len(list(folder.glob("*.md"))) == 3
    )


def test_the_readmes_job_and_producer_work_with_no_redis_set_up(new_deployment, model):
    here, (job, program) = new_deployment(None), python_examples(ROOT / "README.md")
    (here.folder / "shop.py").write_text(job)
    here.set(model="stand-in", base_url=model.url, app="")
    model.reply = last_prompt
    worker = here.start("redraft", "worker", "--app", "shop:app")
    try:
        assert here.run(sys.executable, "-c", program).stdout.startswith(
            "passed 1.0 Describe this kettle"
        )
    finally:
        worker.terminate()
    assert worker.wait(60) == 0
