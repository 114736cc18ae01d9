"""The console says what is so, offers only what can work, and does nothing for a stale page."""

import html
import json
import re

import pytest
from fastapi.testclient import TestClient

from redraft import App, Context
from redraft.web.server import create_server
from tests.review.test_sheets import save

WEAK = {"max_attempts": 1, "review_below": 0.8}
ROWS = [{"id": f"Sku-00{n}", "prompt": f"Praise Ölkanne {n}.", "contains": "cat"} for n in (41, 42)]


@pytest.fixture
def web(harness):
    harness.model.default = "a dog"
    browser = {"Accept": "text/html"}
    with TestClient(
        create_server(harness.settings), base_url="http://localhost", headers=browser
    ) as web:
        yield web


def words(page):
    return " ".join(html.unescape(re.sub(r"<[^>]*>", " ", page.text.partition("<main")[2])).split())


def form_of(page):
    """What a browser would send of the first form with `seen`, as far as it is hidden."""
    form = next(each for each in page.text.split("<form") if 'name="seen"' in each).partition(
        "</form"
    )[0]
    return dict(re.findall(r'type="hidden" name="(\w+)" value="(.*?)"', form))


def run(harness, rows=ROWS, name="b", **policy):
    batch = harness.client.submit_batch("generate", rows, name=name, policy=policy)
    harness.drain()
    return batch, [each.session_id for each in batch.results()]


def test_a_passed_row_shows_every_attempt_also_where_another_batch_paid(harness, web):
    replies = iter(["a small dog", "a small cat"])
    harness.model.default = lambda request: next(replies)
    run(harness, ROWS[:1])
    _, [copy] = run(harness, ROWS[:1], "renamed")
    page = web.get(f"/sessions/{copy}")
    assert "<del>dog</del><ins>cat</ins>" in page.text and page.text.count("Its prompt") == 2
    assert 'a small dog Use the word "cat".' in words(page) and "contains" not in words(page)


def test_a_nested_draft_keeps_its_shape_and_its_faults_are_words(harness, web):
    schema = {"properties": {"tags": {"minItems": 3}}, "required": ["name"]}
    harness.model.default = json.dumps({"size": {"width": 4}, "tags": ["one"]})
    _, [id] = run(harness, [{"prompt": "x", "json_schema": schema}], max_attempts=1)
    page = web.get(f"/sessions/{id}")
    assert "tags: give at least 3 items; that was 1; 'name' is missing." in words(page)
    assert re.search(r"<dt>size<dd>\s*<dl><dt>width", page.text)


@pytest.mark.parametrize(
    ("text", "found"),
    [
        ("sku-0041", 1),
        ("41", 1),
        ("KU-00", 2),
        ("öLKANNE", 2),
        ("A DOG", 2),
        ("o\u0308lkanne", 2),
        ("prompt", 0),
        ("S*1", 0),
        ("k_0", 0),
        ("[s]", 0),
        ("%", 0),
    ],
)
def test_a_search_finds_any_part_in_any_case(harness, text, found):
    harness.model.default = "a dog"
    run(harness, max_attempts=1)
    assert len(harness.client.search(text)) == found


def test_a_search_takes_quotes_and_signs_as_they_are(harness):
    harness.model.default = "a dog"
    run(harness, [{"prompt": 'A 5" (ü) [pot]* \\ 50%?'}], max_attempts=1)
    assert len(harness.client.search('5" (Ü) [POT]* \\ 50%?')) == 1


def test_a_stale_page_changes_no_batch(harness, web):
    batch = harness.client.submit_batch("generate", ROWS, name="b")
    link = f"/batches/{batch.id}"
    started = re.search(r"started \S+ \S+", words(web.get(link)))[0]
    batch.pause()
    paused = form_of(web.get(link))
    batch.cancel()
    stale = web.post(f"{link}/steer", data=paused | {"action": "resume"})
    assert stale.status_code == 409 and "nothing was done" in words(stale)
    assert batch.resume().standing == "cancelled"
    cancelled = form_of(web.get(link)) | {"status": "cancelled,exhausted"}
    harness.advance(120)
    assert "run again: 2" in words(web.post(f"{link}/rerun", data=cancelled))
    harness.drain()
    calls = len(harness.model.requests)
    assert web.post(f"{link}/rerun", data=cancelled).status_code == 409
    harness.drain()
    assert len(harness.model.requests) == calls and started in words(web.get(link))


def test_with_no_worker_a_batch_says_that_it_waits_for_one(harness, web):
    batch = harness.client.submit_batch("generate", ROWS, name="b", queue="idle")
    for path in ("/", "/batches", f"/batches/{batch.id}", f"/batches/{batch.id}/report"):
        assert "waits for a worker" in words(web.get(path)), path
    assert "Start an audit" not in web.get(f"/batches/{batch.id}/report").text


def test_invalid_rows_get_no_button_to_run_them_again(harness, web):
    batch, _ = run(harness, [{"id": 1, "prompt": " "}])
    page = web.get(f"/batches/{batch.id}")
    assert "1 row whose input cannot be used" in words(page) and "again</button>" not in page.text


def test_two_files_of_one_name_are_told_apart(harness, web):
    for shop in ("north", "south"):
        run(harness, name=f"/srv/{shop}/in/list.csv", **WEAK)
    for path in ("/batches", "/inbox", "/find?q=list", "/history"):
        assert all(f" {shop}/in/list.csv" in words(web.get(path)) for shop in ("north", "south")), (
            path
        )


def test_a_what_if_takes_spaces_and_says_what_it_cannot_change(harness, web):
    batch, _ = run(harness, max_attempts=1)
    page = web.get(f"/batches/{batch.id}/report", params={"what_if": "threshold = 0.7"})
    assert page.status_code == 200 and "fails at any threshold" in words(page)


def test_an_undo_that_comes_too_late_is_said_on_the_page(harness, web):
    _, (id, _) = run(harness, **WEAK)
    seen = harness.client.get(id).revision
    harness.client.retry(id)
    harness.drain()
    page = web.post(f"/sessions/{id}/undo", data={"on": seen})
    assert page.url.path == "/inbox" and "cannot be taken back" in words(page)


def test_a_sheet_that_is_applied_twice_knows_its_own_decisions(harness):
    harness.model.default = lambda request: f"a dog {len(harness.model.requests)}"
    _, ids = run(harness, **WEAK)
    rows = [
        {"session_id": id, "revision": each.revision, "output": each.output, "decision": decision}
        for id, decision in zip(ids, ("retry", "reject"), strict=True)
        if (each := harness.client.get(id))
    ]
    harness.client.apply_inbox(save(rows, "sheet.csv"), by="Ana")
    harness.drain()
    assert harness.client.apply_inbox("sheet.csv", by="console").already == 2


def test_an_audit_takes_a_trailing_space_for_no_edit_and_says_when_it_is_over(harness, web):
    harness.model.default = "a cat"
    batch, ids = run(harness)
    batch.audit(2)
    for id in ids:
        form = form_of(web.get("/inbox", params={"id": id}))
        page = web.post(
            f"/sessions/{id}/decide", data=form | {"action": "approve", "draft": "a cat \r\n"}
        )
        assert ("the audit is over" in words(page)) == (id == ids[-1])
    assert batch.report().audit.passed.accepted == 2


def test_a_question_comes_back_with_its_answer_and_says_when_it_has_timed_out(harness, web):
    @App().job
    async def boxes(text: str, ctx: Context) -> str:
        count = await ctx.ask("How many?", int)
        return str(await ctx.ask(f"{count} is too many. How many?", int, timeout=60, default=3))

    run(harness, [{"id": 1, "prompt": " "}])
    asking = harness.run(boxes, "x")
    assert "cannot be used" not in words(web.get("/inbox"))  # that is another batch's trouble
    harness.client.answer(asking.session_id, asking.question.id, 900)
    harness.drain()
    assert 'type="number" value="900"' in web.get("/inbox").text
    harness.advance(61)
    harness.drain()
    assert "in time, so it went on with: 3" in words(web.get(f"/sessions/{asking.session_id}"))


def test_show_takes_the_batch_of_a_key(fleet):
    for name in ("a", "b"):
        fleet.client.submit_batch("generate", [{"id": "k", "prompt": name}], name=name)
    assert "--batch" in fleet.command("show", "k", code=1).stderr
    assert (
        json.loads(fleet.command("show", "k", "--batch", "b", "--json").stdout)["input"]["prompt"]
        == "b"
    )
