"""A person's edit outlasts every second run."""

import pytest


def test_an_edit_outlasts_every_rerun_that_does_not_concern_it(shop):
    shop.checks = {"max_words": 8}
    shop.edit("Mine, which is longer than the old limit would ever allow.")
    before = shop.shown[3]
    shop.rows[3]["notes"], shop.checks["excludes"] = "changed", ["cheap"]
    shop.policy |= {"threshold": 0.85, "models": ["other"]}
    shop.run()
    assert (shop.shown[3], shop.batch.submitted.edits) == (before, int(shop.at_hand))


@pytest.mark.parametrize("change", ["input", "rule"])
@pytest.mark.parametrize("then", ["undo", "approve", "retry"])
def test_an_edit_that_a_change_concerns_goes_to_the_inbox_with_the_reason(shop, change, then):
    shop.edit("My very own words.")
    before, id = shop.shown[3], shop.results[3].session_id
    if change == "input":
        shop.rows[3]["name"] = "other3"
    else:
        shop.checks["excludes"] = ["very"]
    for _ in range(2):
        assert shop.run() == (0, 0)
        held = next(each for each in shop.client.inbox() if each.session_id == id)
        assert held.output == "My very own words."
        assert ("input has changed" if change == "input" else 'Do not use "very"') in held.error
    if then == "undo":
        shop.rows[3]["name"] = "thing3"
        shop.checks.pop("excludes", None)
    else:
        getattr(shop.client, then)(id, seen=held.revision)
    assert shop.run() == ((1, 1) if then == "retry" else (0, 0))
    if then == "undo":
        assert shop.shown[3] == before
    else:
        assert (shop.results[3].output == "My very own words.") == (then == "approve")
        assert shop.results[3].passed or shop.results[3].outdated_output == "My very own words."


def test_reprocess_does_not_overwrite_a_held_edit_that_was_cancelled(shop):
    shop.rows = shop.rows[:4]
    shop.edit("My very own words.")
    shop.checks["excludes"] = ["very"]
    shop.run()
    shop.batch.cancel()
    assert shop.batch.reprocess(status="cancelled") == 0
    shop.run()
    assert (shop.results[3].reason, shop.results[3].output) == ("review", "My very own words.")


def test_a_row_without_a_key_keeps_its_edit_when_the_template_and_its_cells_change_together(shop):
    shop.rows = [{"name": row["name"], "notes": "none"} for row in shop.rows[:5]]
    shop.edit("My own.")
    shop.rows = [row | {"colour": "red", "notes": "changed"} for row in shop.rows]
    shop.prompt = "Describe {name} in {colour}."
    assert (shop.submit().to_review, shop.results[3].output) == (1, "My own.")
    shop.rows = shop.rows[:2]
    said = shop.submit(dry_run=True)
    assert (said.retired, said.retired_edits) == (3, 1)
