"""Reviewers and an operator in Chromium, on a real server with a real worker."""

import csv
import json

import pytest
from playwright.sync_api import expect

from redraft.testing import Harness
from tests.support import listings
from tests.support.basics import until
from tests.support.browser import click
from tests.support.listings import products
from tests.support.model_server import Failure, last_prompt


@pytest.fixture
def url(fleet_with_model):
    fleet_with_model.set(app="tests.support.listings:app")
    worker = fleet_with_model.worker(wait=False)
    url = fleet_with_model.server("redraft", "serve")
    fleet_with_model.await_worker(worker)
    return url


def run(fleet, job, rows, name="b"):
    batch = fleet.client.submit_batch(job, rows, name=name)
    batch.wait(60)
    return {each.key: each.session_id for each in batch.results()}


@pytest.mark.long
def test_two_reviewers_at_once_lose_no_text_and_decide_on_nothing_unseen(fleet, url, page):
    ids = run(fleet, "blurb", products("mug", "jug", "pot", "pan"))
    ana, bo = page, page.context.browser.new_page()
    for name, each in (("Ana", ana), ("Bo", bo)):
        each.goto(f"{url}/inbox?id={ids['mug']}")
        each.fill("#who [name=by]", name)
        each.fill("#draft", f"A mug, by {name}.")
    with ana.expect_request("**/decide") as sent:
        click(ana, "#approve", then="You edited and approved mug")
    expect(ana.locator("#left")).to_have_text("3 left")
    again = ana.request.post(sent.value.url, data=sent.value.post_data, headers=sent.value.headers)
    assert again.ok and len(fleet.client.get(ids["mug"]).interactions) == 1  # a double tap
    expect(bo.locator("#moved-on")).to_contain_text("'mug' was edited and approved by Ana")
    click(bo, "#approve", then="Nothing was changed")
    expect(bo.locator(".unsent")).to_contain_text("A mug, by Bo.")
    assert fleet.client.get(ids["mug"]).output == "A mug, by Ana."

    # Each link names its row, and what is typed waits there.
    click(bo, f"#row-{ids['pot']}", then="blurb · pot")
    bo.fill("#draft", "A pot, by Bo.")
    click(bo, f"#row-{ids['pan']}", then="blurb · pan")
    ana.goto(f"{url}/inbox?id={ids['jug']}")
    click(ana, "#reject", then="You rejected jug")
    bo.go_back()
    expect(bo.locator("#draft")).to_have_value("A pot, by Bo.")

    # The file is corrected while Bo has the row open.
    run(fleet, "blurb", [*products("mug", "jug", "pan"), {"id": "pot", "name": "wok"}])
    click(bo, "#approve", then="'pot' has changed since you read it")
    expect(bo.locator("#draft")).to_have_value("wok, take 2.")
    expect(bo.locator(".unsent")).to_contain_text("A pot, by Bo.")
    bo.fill("#draft", "A wok, half")
    bo.fill("#note", "Name its size.")
    click(bo, "#retry", then="Your edit is kept")
    until(lambda: len(fleet.client.get(ids["pot"]).attempts) == 3)
    bo.goto(f"{url}/inbox?id={ids['pot']}")
    expect(bo.locator(".retried")).to_contain_text("Bo asked for another attempt")
    assert [bo.locator(part).all_inner_texts() for part in ("del", "ins")] == [["2."], ["3."]]
    expect(bo.locator(".tabs")).to_contain_text("Typed by Bo")
    bo.fill("#draft", "A wok, another try")
    bo.fill("#note", "The first was best.")
    click(bo, ".tabs >> text=Attempt 1", then="wok, take 1.")
    expect(bo.locator("#note")).to_have_value("The first was best.")
    click(bo, "#approve", then="You approved pot")
    assert fleet.client.get(ids["pot"]).output == "wok, take 1."

    # A row that has passed is corrected on its own page, which then says who wrote it.
    click(bo, "#decided a", then="Bo approved it")
    expect(bo.locator(".unsent")).to_contain_text("A wok, another try")
    bo.fill("#draft", "A wok.")
    click(bo, "#approve", then="A person wrote this output")


@pytest.mark.long
def test_typed_forms_a_spreadsheet_and_an_audit(fleet, url, page, tmp_path):
    ids, asking = (
        run(fleet, "listing", products("mug", "jug")),
        fleet.client.submit("shipment", "glass"),
    )
    asking.wait(30)
    page.goto(f"{url}/inbox")
    page.get_by_label("this week").check()
    page.get_by_label("boxes").fill("2")
    page.get_by_label("yes").check()
    click(page, "#answer", then="You answered")
    assert asking.wait(30).output == {"speed": "this week", "boxes": 2, "fragile": True}

    page.goto(f"{url}/inbox?id={ids['mug']}")
    expect(page.get_by_label("stars")).to_have_attribute("max", "5")
    page.get_by_label("warm").check()
    page.get_by_label("title").fill("MUG")
    click(page, "#approve", then="title: Assertion failed, it is in capitals")
    page.get_by_label("title").fill("A mug, guaranteed")
    click(page, "#approve", then='Do not use "guaranteed"')
    click(page, "#overrule", then="You edited and approved mug")
    output = fleet.client.get(ids["mug"]).output
    assert (output["title"], output["tone"], output["stars"]) == ("A mug, guaranteed", "warm", 3)

    page.select_option("[name=batch]", label="b (1)")
    page.wait_for_url("**batch=b-*")
    page.click("text=Spreadsheet")
    with page.expect_download() as download:
        page.click("#sheet >> text=.csv")
    assert download.value.suggested_filename == "b-review.csv"
    (row,) = csv.DictReader(download.value.path().read_text("utf-8-sig").splitlines(True))
    with (tmp_path / "back.csv").open("w", newline="") as file:
        csv.writer(file).writerows(
            zip(*(row | {"decision": "approve", "stars": "5"}).items(), strict=True)
        )
    page.set_input_files("[name=file]", tmp_path / "back.csv")
    click(page, "#sheet button", then="1 edited and approved")
    assert fleet.client.get(ids["jug"]).output["stars"] == 5

    run(fleet, "blurb", products("a", "b", "c", grades=[0.93]), name="good")
    page.goto(f"{url}/batches/good/report")
    page.fill("[name=sample]", "2")
    click(page, "text=Start an audit", then="drawn at random")
    assert "0.93" not in page.inner_text("#list") + page.inner_text(".decision")
    click(page, "#approve", then="1 left")
    page.dispatch_event("#approve", "click", {"detail": 2})  # the rest of a double click
    click(page, "#reject", then="Nothing waits")
    click(page, "text=See the batch's report", then="People accept 50% (1% to 99%)")


@pytest.mark.long
def test_an_operator_runs_the_night(fleet, url, page, model):
    rows = [{"id": f"sku-{n}", "prompt": f"row {n}"} for n in range(3)]
    (file := fleet.folder / "night.jsonl").write_text(
        "".join(json.dumps(row) + "\n" for row in rows)
    )
    fleet.client.schedules.add("nightly", "0 0 1 1 *", file=str(file))
    page.on("dialog", lambda dialog: dialog.accept())
    main = page.locator("main")
    model.script(Failure(401, "invalid_api_key"))
    page.goto(f"{url}/schedules")
    click(page, "text=Run now", then="has rows that are held up")
    for path in ("/", "/batches", "/sessions"):
        page.goto(url + path)
        expect(main).to_contain_text("refused the API key")

    model.reply = lambda body: Failure(400) if last_prompt(body) == "row 1" else "OK"
    batch = fleet.client.batch(str(file))
    assert batch.wait(120).counts["failed"] == 1
    until(lambda: fleet.client.schedules.list()[0].last_status == "passed")
    page.goto(f"{url}/batches/{batch.id}")
    expect(main).to_contain_text("has 1 failed of its 3 rows")
    expect(page.locator("header .badge")).to_have_text("needs attention")
    click(page, "text=See the rows", then="sku-1")
    assert page.locator("#rows tr").count() == 2
    model.script("OK")
    page.check("[name=row]")
    click(page, "#ticked", then="3 of 3 rows")
    expect(page.locator("header .badge")).to_have_text("done")

    page.goto(f"{url}/schedules")
    click(page, "text=Pause", then="No run starts by itself")
    click(page, "text=Run now", then="3 passed")
    click(page, "[value=resume]", then="The next run is in")

    other = fleet.client.submit("generate", rows[0], key="sku-0")
    page.goto(f"{url}/find?q=sku-0")
    expect(page.locator("main tr", has_text="sku-0")).to_have_count(2)
    page.goto(f"{url}/find?q={other.id[:12]}")
    expect(page.locator("#verdict")).to_contain_text("Attempt 1 passed every check")


@pytest.mark.long
def test_an_outage_of_redis_is_called_one_and_costs_no_typed_text(new_redis, new_deployment, page):
    redis = new_redis("--appendonly", "yes", "--appendfsync", "always")
    fleet = new_deployment(redis.url)
    with Harness(listings.app, redis_url=redis.url, namespace=fleet.namespace) as harness:
        harness.run("blurb", {"name": "mug"})
    page.goto(fleet.server("redraft", "serve") + "/inbox")
    page.fill("#draft", "A mug of mine.")
    redis.kill()
    expect(page.locator("#no-redis")).to_be_visible()
    click(page, "#approve", then="Redis")
    redis.start()
    page.go_back()
    expect(page.locator("#draft")).to_have_value("A mug of mine.")
