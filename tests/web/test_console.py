import csv

import pytest
from playwright.sync_api import expect

from redraft.checks.spec import TEXT_ONLY
from tests.support.basics import until

MARKUP = "</textarea><img src=x onerror=alert(1)><b>bold</b>"
FOR_REVIEW = {"max_attempts": 1, "review_below": 0.7}


def test_a_reviewer_signs_in_and_clears_the_inbox_from_the_keyboard(fleet, page):
    fleet.set(api_token="open-sesame")
    fleet.worker()
    asking = fleet.client.submit("asks", MARKUP, key="asking")
    keys = ("edit", "retry", "reject", "approve")
    weak = {
        key: fleet.client.submit(
            "work", {"scores": [n / 10, 1], "text": f"\n{MARKUP}"}, key=key, policy=FOR_REVIEW
        )
        for n, key in enumerate(keys, 1)
    }
    until(lambda: len(fleet.client.inbox()) == 5)
    page.goto(fleet.server("redraft", "serve") + "/inbox")

    def press(*keys, then):
        with page.expect_navigation():
            for key in keys:
                page.keyboard.press(key) if len(key) == 1 or key[
                    0
                ].isupper() else page.keyboard.insert_text(key)
        expect(page.locator("main")).to_contain_text(then)

    page.fill("#token", "wrong")
    press("Enter", then="not the API token")
    page.fill("#token", "open-sesame")
    page.fill("#name", "Zoë")
    press("Enter", then="asks · asking")
    press("j", then="work · edit")
    press("k", then=MARKUP)
    page.keyboard.press("e")
    page.keyboard.insert_text("4.5")
    page.keyboard.press("Control+Enter")
    expect(page.locator("#value:invalid")).to_be_focused()
    page.fill("#value", "")
    page.keyboard.press("Escape")
    press("e", "42", "Control+Enter", then="work · edit")
    assert page.locator("main img, main b").count() == 0
    press("e", "Control+a", "my own", "Escape", "a", then="work · retry")
    press("n", "say more", "Control+Enter", then="work · reject")
    press("a", then="You approved reject")
    press("u", then="taken back")
    press("x", then="work · approve")
    press("a", then="Nothing waits")

    assert asking.wait(30).output == "42 it is"
    results = {key: session.wait(30) for key, session in weak.items()}
    assert [(r.status, r.interactions[0].kind, r.interactions[0].by) for r in results.values()] == [
        ("passed", "edit", "Zoë"),
        ("passed", "retry", "Zoë"),
        ("rejected", "reject", "Zoë"),
        ("passed", "approve", "Zoë"),
    ]
    assert (results["edit"].output, results["retry"].interactions[0].note) == ("my own", "say more")

    cookies = page.context.cookies()
    with page.context.new_page() as other_tab:
        other_tab.goto(page.url)
        other_tab.click("text=Sign out")
        other_tab.wait_for_url("**/sign-in")
    page.context.add_cookies(cookies)  # as someone would who had copied it
    expect(page.locator("#signed-out")).to_be_visible()


@pytest.mark.long
def test_an_operator_reads_sessions_and_steers_a_batch(fleet_with_model, page):
    fleet = fleet_with_model
    url = fleet.server("redraft", "serve")
    main = page.locator("main")
    for path, says in {
        "/sessions": "No sessions",
        "/batches": "No batches",
        "/inbox": "Nothing waits",
        "/": "No worker is alive",
    }.items():
        page.goto(url + path)
        expect(main).to_contain_text(says)
    fleet.set(max_output_tokens=10)
    fleet.worker()
    expect(main).to_contain_text("0 of 1,000")  # the overview follows by itself

    kept = fleet.client.submit(
        "work", {"scores": [0.2, 0.9], "text": MARKUP}, key=MARKUP, policy={"keep_drafts": True}
    )
    kept.wait(30)
    page.fill("[name=q]", MARKUP)
    page.keyboard.press("Enter")
    expect(page.locator("#output")).to_have_text(f"{MARKUP} 2")
    assert [
        page.locator(part).all_inner_texts() for part in ("del", "ins", "main img, main b")
    ] == [["1"], ["2"], []]
    assert page.locator("svg circle").count() == 2

    flowing = fleet.client.submit("flowing", "Hello.")
    page.goto(f"{url}/sessions/{flowing.wait(60).session_id}")
    page.click("#technical summary")
    assert page.locator("td .badge").all_inner_texts() == ["INIT", "OBSERVE", "POST"]
    talking = fleet.client.submit(
        "generate", {"prompt": "Say cat.", "contains": "cat"}, policy=FOR_REVIEW
    )
    page.goto(f"{url}/sessions/{talking.wait(30).session_id}")
    page.click("#technical summary")
    expect(page.locator("section", has_text="Messages")).to_contain_text(
        f'user Say cat. Use the word "cat". {TEXT_ONLY} assistant OK', use_inner_text=True
    )
    page.goto(
        f"{url}/sessions/{fleet.client.submit('outline', ['first', 'second']).wait(30).session_id}"
    )
    expect(page.locator("section", has_text="Workflow")).to_contain_text("SECOND")

    fleet.client.submit_batch(
        "generate", [{"id": n, "prompt": "p"} for n in range(20)], name=MARKUP, budget_tokens=100
    )
    page.goto(f"{url}/find?q=19")
    page.click("text=its batch")
    expect(main).to_contain_text("cannot pay for another call")
    page.fill("[name=budget_tokens]", "5000")
    fleet.client.submit("asks", "?")
    expect(page.locator("#waiting")).to_have_text("2")  # the updates go on, and leave the field be
    expect(page.locator("[name=budget_tokens]")).to_be_focused()
    page.click("text=Resume")
    expect(main).to_contain_text("20 of 20 rows")
    with page.expect_download() as download:
        page.click("text=Export .csv")
    assert download.value.suggested_filename.endswith("-bold-b-results.csv")
    assert download.value.path().read_text().count('"passed"') == 20
    page.click("text=Report")
    page.fill("[name=what_if]", "max_attempts=1")
    page.keyboard.press("Enter")
    expect(page.locator("section", has_text="Cannot tell")).to_contain_text("max_attempts=1")
    expect(page.locator("section", has_text="Cannot tell")).to_be_in_viewport()

    idle = fleet.client.submit_batch("work", [{}], queue="nobody")
    page.goto(f"{url}/batches/{idle.id}")
    expect(main).to_contain_text("No worker serves the queue 'nobody'")
    page.click("text=Pause")
    expect(main).to_contain_text("No model call starts")


@pytest.mark.long
def test_a_model_with_no_price_never_shows_an_amount(fleet_with_model, page):
    fleet = fleet_with_model
    (fleet.folder / "rows.csv").write_text("prompt\nOne.\nTwo.\n")
    run = fleet.cli("run", "rows.csv", "--name", "b", "--out", "out.csv")
    batch = fleet.client.batch("b")
    row = next(batch.results()).session_id
    shown = [
        run.stdout,
        *(
            fleet.command(*each).stdout
            for each in (("batch", "ls"), ("batch", "report", "b"), ("show", row))
        ),
    ]
    url = fleet.server("redraft", "serve")
    for path in ("/", "/batches", f"/batches/{batch.id}", f"/sessions/{row}"):
        page.goto(url + path)
        shown.append(page.locator("main").inner_text())
    assert [each for each in shown if "no price" not in each or "$0" in each] == []
    with (fleet.folder / "out.csv").open(encoding="utf-8-sig") as file:
        assert [line["cost"] for line in csv.DictReader(file)] == ["", ""]
