"""An editor and a reviewer, each signed in in a browser of their own, with a real server and worker."""

import csv
import json
import os
import re

import pytest
import xlsxwriter
from playwright.sync_api import expect

from tests.support.basics import until
from tests.support.browser import accessibility_faults, click
from tests.support.model_server import text_of

THINGS = ["mug", "jug", "pot", "pan", "wok", "Étagère"]
INTERNAL = (
    r"contains:|max_words|max_chars|extra_checks|keep_drafts|its bar|max attempts|\{\"|\['|\$\.\w"
)
WEAK = {"max_attempts": 1, "review_below": 1}
PHONE, DESK = {"width": 375, "height": 700}, {"width": 1200, "height": 800}


def listing(body):
    """It forgets the brand at first, and never keeps a jug's text short."""
    asked = " ".join(map(text_of, body["messages"]))
    thing = re.search(r"listing for the (\w+)", asked)[1]
    text = (
        f"A fine {thing} by Norvik."
        if len(body["messages"]) > 1 or "was" in asked
        else f"A fine {thing}."
    )
    if "Name the brand" in asked:
        text = f"Norvik makes this {thing}."
    return json.dumps({"title": thing.title(), "text": text + " Truly." * 12 * (thing == "jug")})


def workbook(path, things):
    with xlsxwriter.Workbook(path) as book:
        sheet = book.add_worksheet()
        sheet.write_row(0, 0, ["SKU", "Product name", "Brand"])
        for row, thing in enumerate(things, 1):
            sheet.write_row(row, 0, [f"Sku-{row:04}", thing, "Norvik"])
    return path


def look_at(page, name):
    """The page has no internal name, and passes axe in both themes and on a phone, where nothing runs off it."""
    assert not re.search(INTERNAL, page.locator("main").inner_text()), name
    for size, theme in ((PHONE, "dark"), (DESK, "light")):
        page.set_viewport_size(size)
        page.emulate_media(color_scheme=theme)
        page.evaluate("new Promise(requestAnimationFrame)")  # by then it has been laid out again
        assert accessibility_faults(page) == [], (name, theme)
        assert page.evaluate("document.documentElement.scrollWidth") <= size["width"], name
        if folder := os.environ.get("SCREENSHOTS"):
            page.screenshot(path=f"{folder}/{name}-{theme}.png", full_page=True)


@pytest.fixture
def url(fleet_with_model, model):
    model.reply = listing
    fleet_with_model.set(prices=json.dumps({"stand-in": {"input": 10, "output": 30}}))
    worker = fleet_with_model.worker(wait=False)
    url = fleet_with_model.server("redraft", "serve")
    fleet_with_model.await_worker(worker)
    return url


def signed_in(page, url, token):
    page.goto(url)
    page.fill("#token", token)
    click(page, "button", then="Overview")
    return page


def test_from_a_spreadsheet_to_a_reviewed_export(fleet, model, url, page, tmp_path):
    add = fleet.client.users.add
    ana = signed_in(page, url, add("Ana", "editor", tenant="shop"))
    bo = signed_in(page.context.browser.new_page(), url, add("Bo", "reviewer", tenant="shop"))
    expect(bo.locator("#start")).to_have_count(0)

    click(ana, "#start", then="at most 8 MB")
    look_at(ana, "upload")
    ana.set_input_files("#file", workbook(tmp_path / "Spring.xlsx", THINGS))
    click(ana, "main button", then="has 6 rows")
    ana.fill("#prompt", "Write a listing for the ")
    ana.click("[data-inserts] >> text=Product name")
    ana.click("#parts summary")
    for number, (name, limit) in enumerate(
        [("title", "Most characters"), ("text", "Most words")], 1
    ):
        ana.get_by_label(f"Name of part {number}").fill(name)
        ana.get_by_label(f"{limit} of part {number}").fill("10")
    ana.fill("#contains", "{Brand}")
    ana.fill("#budget", "1")
    ana.fill("#max_attempts", "2")
    ana.fill("[name=sample]", "2")
    click(ana, "#try", then="Projected cost")
    expect(ana.locator("#sample article")).to_have_count(2)
    look_at(ana, "sample")

    ana.fill("#system", "Name the brand.")
    click(ana, "#estimate", then="6 rows would be written")
    look_at(ana, "forecast")
    click(ana, "#run", then="1 more wait for a person")
    expect(ana.locator("#count-passed")).to_contain_text("5")
    look_at(ana, "batch")

    bo.goto(f"{url}/inbox")
    expect(bo.locator(".feedback")).to_have_text("text: Write at most 10 words; that was 16.")
    expect(bo.locator(".count .over")).to_have_text("16 words; the limit is 10")
    look_at(bo, "inbox")
    bo.get_by_label("text", exact=True).fill("Norvik’s well-known jug — 水壶.")
    expect(bo.locator(".count").last).to_have_text("5 words; the limit is 10")
    click(bo, "#approve", then="You edited and approved Sku-0002")
    expect(ana.locator("#count-passed")).to_contain_text("6")

    for text in ("sku-0002", "WELL-known"):
        ana.fill("[name=q]", text)
        with ana.expect_navigation():
            ana.keyboard.press("Enter")
        expect(ana.locator("#verdict")).to_contain_text("Bo edited and approved it")
    expect(ana.locator(".attempt > .draft")).to_contain_text(["Truly. Truly."] * 2)
    look_at(ana, "row")
    ana.locator(".prompt summary").first.click()
    expect(ana.locator(".prompt").first).to_contain_text("Write a listing for the jug")

    paid = len(model.requests)
    click(ana, "text=its batch", then="Rows")
    click(ana, "#change", then="What to write")
    ana.click("#newer summary")
    ana.set_input_files("[name=file]", workbook(tmp_path / "Spring v2.xlsx", [*THINGS, "tray"]))
    click(ana, "#new-file", then="has 7 rows")
    click(ana, "#estimate", then="1 row would be written")
    click(ana, "#run", then="7 of 7 rows")
    assert len(model.requests) == paid + 1
    with ana.expect_download() as download:
        ana.click("text=Export .csv")
    with open(download.value.path(), encoding="utf-8-sig") as file:
        rows = [*csv.DictReader(file)]
    assert [each["status"] for each in rows] == ["passed"] * 7
    assert "Norvik’s well-known jug — 水壶." in rows[1].values()

    click(bo, "text=History", then="edited and approved Sku-0002")
    look_at(bo, "history")
    click(bo, "text=Spend", then="By tenant")
    expect(bo.locator("#figures")).to_contain_text(f"{model.tokens:,} tokens in {paid + 1} calls")
    look_at(bo, "spend")
    fleet.client.users.remove("Bo")
    click(bo, "text=Inbox", then="Sign in")
    look_at(bo, "sign-in")


@pytest.mark.long
def test_an_admin_adds_the_team_and_each_page_is_accessible(fleet, url, page):
    client = fleet.client
    rows = [{"id": n, "prompt": "A listing for the jug", "max_words": 3} for n in range(27)]
    batch = client.submit_batch("generate", [*rows, {"id": "x"}], name="b", policy=WEAK)
    client.schedules.add("nightly", "0 2 * * *", file="missing.csv")
    client.wait(client.schedules.run("nightly"), 30)
    batch.wait(60)
    page.goto(f"{url}/users")
    page.fill("#name", "Cy")
    click(page, "#add-user button", then="This is the token of Cy")
    page.goto(f"{url}/users")
    page.fill("#name", "Di")
    page.select_option("#role", "viewer")
    click(page, "#add-user button", then="This is the token of Di")
    viewer = signed_in(page.context.browser.new_page(), url, page.inner_text("#token"))
    look_at(page, "users")

    row = client.inbox()[0].session_id
    paths = [
        "/",
        "/batches",
        "/schedules",
        "/sessions",
        "/inbox",
        "/find?q=JUG",
        "/history?show=all",
    ]
    for path in [*paths, f"/batches/{batch.id}", f"/batches/{batch.id}/report", f"/sessions/{row}"]:
        page.goto(url + path)
        look_at(page, re.sub(r"\W", "_", path)[:9] + path[-3:].strip("/"))
        viewer.goto(url + path)
        assert viewer.locator("main form[method=post] button:visible").count() == 0, path
    page.goto(f"{url}/schedules")
    expect(page.locator("main a[href^='/batches/']")).to_have_count(0)

    page.set_viewport_size(PHONE)
    page.goto(f"{url}/inbox")
    page.click("#sheet > summary")
    menu = page.locator("#sheet .card").bounding_box()
    assert 0 <= menu["x"] <= PHONE["width"] - menu["width"]
    order = [each.session_id for each in client.inbox()]
    page.goto(f"{url}/inbox?id={order[24]}")
    for key, at in (("j", 25), ("k", 24), ("k", 23)):
        with page.expect_navigation():
            page.keyboard.press(key)
        expect(page.locator("#panel")).to_have_attribute("data-session", order[at])


@pytest.mark.long
def test_without_users_a_name_is_asked_for_once_and_each_tab_keeps_its_own(fleet, url, page):
    for number in range(5):
        fleet.client.submit("work", {"scores": [number / 10]}, policy=WEAK).wait(30)
    other, names = page.context.new_page(), ["Ana", ""]
    for tab in (page, other):
        tab.goto(f"{url}/inbox")
        tab.on("dialog", lambda dialog: dialog.accept(names.pop(0)))
    click(page, "#approve", then="You approved")
    for tab in (other, page, other):
        tab.goto(f"{url}/inbox")
        if tab is other and names:
            tab.fill("#who [name=by]", "")
        click(tab, "#reject", then="You rejected")
    click(other, "#decided button", then="taken back")
    done = [(each.action, each.by) for each in fleet.client.history(kind="decision")]
    guest = done[1][1]
    assert re.fullmatch(r"Guest \d{4}", guest)
    assert done == [
        ("approve", "Ana"),
        ("reject", guest),
        ("reject", "Ana"),
        ("reject", guest),
        ("undo", guest),
    ]


@pytest.mark.long
def test_a_confirmation_goes_when_its_work_has_ended(fleet, url, page):
    fleet.client.schedules.add("once", "0 2 * * *", job="work", input={})
    page.goto(f"{url}/schedules")
    click(page, "text=Run now", then="The run is queued.")
    until(lambda: fleet.client.schedules.list()[0].last_status == "passed")
    expect(page.locator("#confirmation")).to_have_count(0)
