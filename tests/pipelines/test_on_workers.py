"""Pipelines on real workers, over HTTP, and in the console."""

import json
import random
import re
import threading
from collections import Counter

import httpx2
import pytest
from playwright.sync_api import expect

from tests.support.basics import ROOT, until
from tests.support.deployment import kill
from tests.support.model_server import DROP, Failure, last_prompt
from tests.support.pipelines import CHAIN, QUESTIONS, reply_to, stages_of, unguarded

SAMPLES = ROOT / "producers/samples"


def write(fleet, text, count):
    (fleet.folder / "pipe.toml").write_text(unguarded(text))
    lines = [f"{n},thing{n},none" for n in range(count)]
    (fleet.folder / "in.csv").write_text("\n".join(["id,name,notes", *lines]))


def submit(fleet, *flags):
    fleet.command("batch", "submit", "in.csv", "--job", "pipe.toml", "--name", "b", *flags)
    return fleet.client.batch("b")


def test_a_kill_an_edit_and_a_new_last_prompt_each_cost_only_the_rows_touched(
    fleet_with_model, model
):
    fleet, answered, lock = fleet_with_model, [], threading.Lock()
    most = 60

    def reply(body):
        with lock:
            may_answer = len(answered) < most
            answered.extend([last_prompt(body)] * may_answer)
        return reply_to(last_prompt(body)) if may_answer else model.hang(body)

    def calls_until_the_end():
        assert batch.wait(90).counts["passed"] == 30
        calls = stages_of(answered)
        answered.clear()
        return calls

    model.reply = reply
    fleet.set(lease_seconds=2)
    write(fleet, CHAIN, 30)
    worker, batch = fleet.worker(), submit(fleet)
    until(lambda: sum(each.counts["passed"] for each in batch.status().stages) == 60)
    until(lambda: model.in_flight)
    kill(worker)
    most = 10**6
    fleet.worker()
    assert calls_until_the_end() == {"en": 30, "de": 30, "fr": 30, "tag": 30}

    sent = len(model.requests)
    first = fleet.client.get(batch.page()[7].stages["en"].session_id)
    fleet.command("approve", first.session_id, "--edit", "By hand.", "--seen", first.revision)
    assert calls_until_the_end() == {"de": 1, "fr": 1, "tag": 1}

    write(fleet, CHAIN.replace("tag {de}", "tag anew {de}"), 30)
    submit(fleet)
    assert calls_until_the_end() == {"tag": 30}
    assert len(model.requests) == sent + 33
    assert batch.page()[7].output["tag"] == "TAG(anew DE(By hand.) none)"


@pytest.mark.long
def test_a_row_moves_on_while_another_hangs_and_the_console_shows_each_stage(
    fleet_with_model, model, page
):
    def reply(body):
        prompt = last_prompt(body)
        return model.hang(body) if prompt.startswith("en slow") else reply_to(prompt)

    fleet, model.reply = fleet_with_model, reply
    fleet.worker(wait=False)
    url = fleet.server("redraft", "serve")
    stages = {
        "en": {"prompt": "en {name}", "guards": False},
        "de": {"prompt": "de {en}", "guards": False, "excludes": ["schlecht"]},
    }
    rows = [{"id": name, "name": name} for name in ("slow", "quick", "hard")]
    body = {"stages": stages, "rows": rows, "policy": {"max_attempts": 1, "review_below": 0.8}}
    batch = httpx2.post(f"{url}/v1/batches", json=body).json()["batch"]
    link = f"/batches/{batch['id']}"

    def lines():
        return httpx2.get(f"{url}/v1{link}/results").json()["items"]

    until(lambda: [each["status"] for each in lines()] == ["waiting", "passed", "paused"])
    assert lines()[1]["output"] == {"en": "EN(quick)", "de": "DE(EN(quick))"}
    named = httpx2.post(f"{url}/v1/batches", json=body | {"stages": {"a": {"job": "/etc/a.toml"}}})
    assert (named.status_code, "cannot name a job file" in named.text) == (422, True)
    assert " de " in fleet.command("inbox").stdout
    assert "de " in fleet.command("show", "hard").stdout
    assert "The stage de: 2 calls" in fleet.command("batch", "report", batch["id"]).stdout

    page.goto(url + link)
    expect(page.locator("#stage-de")).to_contain_text(re.compile(r"paused 1 +passed 1", re.I))
    page.click("#to-inbox")
    expect(page.locator("#open-title")).to_contain_text("stage de · hard")
    page.fill("#draft", "Das ist gut.")
    page.click("#approve")
    until(lambda: lines()[2]["status"] == "passed")
    page.goto(f"{url}/sessions/{lines()[2]['session_id']}")
    page.click("#stages >> text=de")
    expect(page.locator("#output")).to_have_text("Das ist gut.")
    page.goto(f"{url}{link}/report")
    expect(page.locator("#stages")).to_contain_text("avoids every term (1), avoids “schlecht” (1)")


@pytest.mark.long
def test_app_map_and_app_run_take_a_pipeline(fleet_with_model, model):
    model.reply = lambda body: reply_to(last_prompt(body))
    write(fleet_with_model, QUESTIONS, 0)
    code = """if True:
        import pandas, redraft
        app, frame = redraft.App(), pandas.DataFrame({"name": ["a", "b"]})
        for _ in range(2):
            table = app.map("pipe.toml", frame).to_pandas()
        print(len(table), table["answer"][5], app.run("pipe.toml", {"name": "c"}).status)
    """
    said = fleet_with_model.run("python", "-c", code).stdout
    assert (said, len(model.requests)) == ("6 ANSWER(Q3 of b?) passed\n", 12)


TRANSLATIONS = {
    "German": "Dieses Produkt ist für den täglichen Gebrauch in der Küche gedacht.",
    "French": "Ce produit est conçu pour un usage quotidien dans la cuisine.",
    "Spanish": "Este producto está pensado para el uso diario en la cocina.",
}


def sample_reply(body):
    """An untidy model for the samples: it wraps its answers, and repeats a question now and then."""
    prompt = last_prompt(body)
    if prompt.startswith("{"):
        is_weak = "kettle" in prompt
        grade, score = ("poor", 0.3) if is_weak else ("excellent", 1)
        return json.dumps({"issues": ["Vague."] * is_weak, "grade": grade, "score": score})
    if listing := re.match(r"Write a shop listing for the (.*?)\. The", prompt):
        fields = {"title": listing[1], "description": "It is made for every day in the kitchen."}
        return f"```json\n{json.dumps(fields)}\n```"
    if language := re.match(r"Translate into (\w+)", prompt):
        return f"Here is the translation:\n\n{TRANSLATIONS[language[1]]}"
    if prompt.startswith("List the main facts"):
        return "\n".join(f"- The part{random.getrandbits(40):x} is sold apart." for _ in range(5))
    if prompt.startswith("Write one question"):
        words = [f"part{random.getrandbits(40):x}" for _ in range(4)]
        return "What is it for?" if random.random() < 0.3 else f"Is {' or '.join(words)} sold?"
    return "billing." if prompt.startswith("Which team") else "Yes, it is."


def run_sample(fleet, data, job, *flags, code=0):
    assert len((SAMPLES / job).read_text().splitlines()) <= 25
    command = ("run", data, "--job", SAMPLES / job, "--backoff", "0", *flags)
    said = fleet.cli(*map(str, command), code=code)
    lines = (fleet.folder / "results.jsonl").read_text().splitlines()
    return said, [*map(json.loads, lines)]


@pytest.mark.long
def test_the_samples_run(fleet_with_model, model):
    fleet, model.reply = fleet_with_model, sample_reply
    said, lines = run_sample(fleet, SAMPLES / "listings.csv", "listings.toml", code=1)
    assert [each["status"] for each in lines] == ["paused", *["passed"] * 5]
    assert "stage es             5 passed" in said.stdout
    fleet.command("approve", fleet.client.inbox()[0].session_id)
    sent = len(model.requests)
    _, lines = run_sample(fleet, SAMPLES / "listings.csv", "listings.toml")
    assert (lines[0]["output"]["fr"], len(model.requests)) == (TRANSLATIONS["French"], sent + 3)

    _, lines = run_sample(fleet, SAMPLES / "tickets.csv", "tickets.toml")
    assert {each["output"] for each in lines} == {"Billing"}
    _, lines = run_sample(fleet, SAMPLES / "strings.csv", "strings.toml")
    assert [each["status"] for each in lines] == ["passed", *["exhausted"] * 7]
    assert lines[1]["feedback"] == "Put in what the source has: {name}"


@pytest.mark.long
def test_the_sample_gives_500_distinct_questions(fleet_with_model, model):
    fleet, model.reply = fleet_with_model, sample_reply
    documents = [{"id": n, "title": f"item {n}", "text": f"About item {n}."} for n in range(300)]
    (fleet.folder / "docs.json").write_text(json.dumps(documents))
    _, lines = run_sample(fleet, "docs.json", "questions.toml", "--target", "500")
    passed = [each["output"]["question"] for each in lines if each["passed"]]
    assert len(passed) == len({*passed}) == 500
    calls = stages_of(map(last_prompt, model.requests))
    assert calls["about"] == 500 and calls["list"] <= 115


@pytest.mark.long
@pytest.mark.parametrize("new_database", ["sqlite", "postgres"], indirect=True)
def test_every_line_agrees_with_its_stages_after_kills_edits_and_an_emptied_redis(
    new_redis, new_deployment, model
):
    def reply(body):
        luck = random.random()
        return DROP if luck < 0.02 else Failure(500) if luck < 0.04 else reply_to(last_prompt(body))

    server = new_redis()
    fleet, model.reply = new_deployment(server.url), reply
    fleet.set(model="stand-in", base_url=model.url, lease_seconds=2)
    text = CHAIN + QUESTIONS.replace("ask {name}", "ask {de}")
    write(fleet, text, 150)
    workers, batch = fleet.workers(2), submit(fleet)
    edits = {}
    for turn in range(40):
        seen = len(model.requests)
        until(lambda: len(model.requests) >= seen + 30 or batch.status().settled)  # noqa: B023
        if turn in (5, 25):
            kill(workers.pop(0))
            workers.append(fleet.worker())
        elif turn == 12:
            write(fleet, text.replace("fr {en}", "fr anew {en}"), 150)
            submit(fleet)
        elif turn == 18:
            server.db.flushall()
        for line in random.sample(batch.page(status="passed").items or [None], 1):
            stage = line and fleet.client.get(line.stages["en"].session_id)
            if stage and stage.passed:
                fleet.client.approve(stage.session_id, edit=f"Edit {turn}", seen=stage.revision)
                edits[stage.key] = f"Edit {turn}"
    status = batch.wait(180)
    lines = list(batch.results())
    assert Counter(each.status for each in lines) == {"passed": 450} and len(edits) > 3
    assert status.counts["passed"] == 450 and batch.recount().stages == status.stages
    assert [each.counts["passed"] for each in status.stages] == [150] * 5 + [450]
    for line in lines:
        en = edits.get(line.key.partition("/")[0], f"EN({line.input['name']})")
        assert (line.output["en"], line.output["fr"]) == (en, f"FR(anew {en})")
        assert f"of DE({en})?" in line.output["answer"]
