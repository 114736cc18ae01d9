"""The inbox goes to a spreadsheet and comes back, however that has sorted, filtered or saved it."""

import csv
from pathlib import Path

import pytest
import xlsxwriter

from redraft import InvalidInput, read_rows
from tests.support.listings import products

AWKWARD = ["=1+1 mug", "007", "- a\r\n- b", "Łódź 日本", "'quoted", "x" * 40_000, "TRUE", "a\x07b"]


def rows_of(path):
    return [dict(row.input) for row in read_rows(path)]


def save(rows, path, **options):
    """As a spreadsheet might: in another order, with a column and a sheet of the reviewer's own."""
    header = [*reversed(rows[0]), "mine"]
    table = [header, *([row.get(name, "") for name in header] for row in reversed(rows))]
    if path.endswith(".xlsx"):
        with xlsxwriter.Workbook(path, {"strings_to_formulas": False}) as book:
            book.add_worksheet("totals").write(0, 0, "3 done")
            sheet = book.add_worksheet("review")
            for number, cells in enumerate(table):
                sheet.write_row(number, 0, cells)
        return path
    with open(
        path, "w", newline="", errors="replace", encoding=options.pop("encoding", "utf-8")
    ) as file:
        csv.writer(file, **options).writerows(table)
    return path


@pytest.fixture
def sheet(shop):
    """Exports the inbox, and gives its rows by key."""

    def export(path="review.csv"):
        shop.client.export_inbox(path)
        return {row["key"]: row for row in rows_of(path)}

    return export


SAVED = [
    ("review.xlsx", "back.xlsx", {}),
    ("review.xlsx", "back.csv", {"delimiter": ";", "encoding": "cp1252"}),
    ("review.csv", "back.txt", {"delimiter": "\t", "encoding": "utf-16"}),
]


def apply_saved(shop, path, how, **options):
    """A code page is named: from one accent among random ids, its detection varies by run."""
    if how.get("encoding") == "cp1252":
        options["encoding"] = "cp1252"
    return shop.client.apply_inbox(path, **options)


@pytest.mark.parametrize(("out", "back", "how"), SAVED)
def test_each_decision_is_carried_out_once_and_a_row_that_changed_is_reported(
    shop, run, sheet, out, back, how
):
    before = run("blurb", products("a", "b", "c", "d", "e", "f", "g"))
    rows = sheet(out)
    assert (rows["a"]["output"], rows["a"]["why"]) == ("a, take 2.", "Say what it is for.")
    rows["a"]["decision"] = " Approve "
    rows["b"] |= {"decision": "approve", "output": "b, très bien\nand more"}
    rows["c"] |= {"decision": "retry", "note": "Shorter."}
    rows["d"]["decision"], rows["e"]["decision"] = "no", "yes"
    del rows["g"]
    shop.client.reject(before["e"].session_id, by="Bo")
    applied = apply_saved(shop, save([*rows.values()], back, **how), how, by="Ana")
    assert applied.done == {"approved": 1, "edited and approved": 1, "sent back": 1, "rejected": 1}
    assert (applied.undecided, applied.refused, [each.key for each in applied.changed]) == (
        1,
        [],
        ["e"],
    )
    assert "rejected by Bo" in applied.changed[0].why
    assert shop.client.get(before["b"].session_id).output == "b, très bien\nand more"
    shop.drain()
    again = apply_saved(shop, back, how, by="Ana")
    assert (again.done, again.already, len(again.changed)) == ({}, 4, 1)


@pytest.mark.parametrize(("out", "back", "how"), SAVED)
def test_what_a_spreadsheet_does_to_a_cell_is_not_an_edit(shop, run, sheet, out, back, how):
    shop.model.default = lambda request: AWKWARD[int(request.messages[0].content[0])]
    given = [
        {"id": n, "prompt": f"{n}", "contains": "cat", "guards": False} for n in range(len(AWKWARD))
    ]
    before = run("generate", given, policy={"max_attempts": 1, "review_below": 1})
    rows = [row | {"decision": "approve"} for row in sheet(out).values()]
    rows[1]["output"] = "7"
    assert apply_saved(shop, save(rows, back, **how), how).done == {"approved": len(AWKWARD)}
    assert [each.output for each in shop.client.batch("b").results()] == [
        r.output for r in before.values()
    ]


def test_a_typed_draft_is_edited_by_field_and_a_question_is_answered(shop, run, sheet):
    given = [each | {"title": "mine", "note": "theirs"} for each in products("a", "b", "c", "d")]
    before, asking = run("listing", given), shop.run("shipment", "glass", key="q")
    rows = sheet("review.xlsx")
    shown = [rows["a"][name] for name in ("input_title", "input_note", "title", "bullets", "note")]
    assert shown == ["mine", "theirs", "a, take 2", "Steel\nTwo litres", ""]
    assert "speed: one of today, this week" in rows["q"]["why"]
    rows["a"] |= {
        "decision": "approve",
        "bullets": "One\n\nTwo ",
        "tone": "Warm",
        "output_note": "n",
    }
    rows["b"] |= {"decision": "approve", "stars": "9"}
    rows["c"] |= {"decision": "approve", "title": "c, guaranteed"}
    rows["d"] |= {"decision": "overrule", "title": "d, guaranteed"}
    rows["q"] |= {"speed": "today", "boxes": "2", "fragile": "TRUE"}
    applied = shop.client.apply_inbox(save([*rows.values()], "back.xlsx"))
    refused = {each.key: each.why for each in applied.refused}
    assert "stars: 9" in refused.pop("b") and "write 'overrule'" in refused.pop("c") and not refused
    assert [each.key for each in applied.overruled] == ["d"]
    changed = {"bullets": ["One", "Two"], "tone": "warm", "note": "n"}
    assert shop.client.get(before["a"].session_id).output == before["a"].output | changed
    shop.drain()
    assert shop.client.get(asking.session_id).output == {
        "speed": "today",
        "boxes": 2,
        "fragile": True,
    }


@pytest.mark.parametrize(
    ("cells", "says"),
    [
        ({"decision": "aprove"}, "'aprove' is not approve"),
        ({"output": "日本 mug, mine"}, "was not saved as UTF-8"),
        ({"note": "Hm."}, "but no decision"),
        ({"decision": "approve", "output": ""}, "empty"),
        ({"decision": "approve", "output": "#NAME?"}, "took it for a formula"),
        ({"decision": "approve", "revision": ""}, "revision is empty"),
    ],
)
def test_a_row_that_cannot_be_meant_as_it_stands_is_left_with_the_cause(
    shop, run, sheet, cells, says
):
    run("blurb", [{"id": "a", "name": "日本 mug"}])
    applied = shop.client.apply_inbox(save([sheet()["a"] | cells], "back.csv", encoding="cp1252"))
    assert says in applied.refused[0].why and shop.client.inbox_counts().total == 1


@pytest.mark.parametrize(
    ("draft", "cell", "outcome"),
    [
        ("50%", "0.5", "approved"),
        ("$5.00", "5", "approved"),
        ("1,234", "1234", "approved"),
        ("1.5", "1,5", "approved"),
        ("12345678901234567890", "1.23456789012346E+019", "approved"),
        ("(5)", "-5", "approved"),
        ("3.1", "3.10", "edited and approved"),
        ("7", "007", "edited and approved"),
        ("1", "1,000", "edited and approved"),
        ("12345678901234567890", "12345678901234567891", "edited and approved"),
        ("$5.00", "$6.00", "edited and approved"),
        ("2026-01-05", "2026-01-06", "edited and approved"),
        ("3/4", "03/04/26", None),
        ("Jan 5", "2026-01-05", None),
        ("12:30", "12:30:00 PM", None),
    ],
)
def test_a_number_or_a_date_that_a_sheet_has_rewritten_is_never_published(
    shop, run, sheet, draft, cell, outcome
):
    shop.model.default = draft
    run("generate", [{"id": "a", "prompt": "p", "contains": "cat"}], policy={"review_below": 1})
    applied = shop.client.apply_inbox(
        save([sheet()["a"] | {"decision": "ok", "output": cell}], "back.csv")
    )
    assert (next(iter(applied.done), None), len(applied.refused)) == (outcome, int(not outcome))


def test_a_row_that_is_there_twice_with_two_decisions_gets_neither(shop, run, sheet):
    run("blurb", products("a"))
    rows = [sheet()["a"] | {"decision": each} for each in ("approve", "reject")]
    assert len(shop.client.apply_inbox(save(rows, "back.csv")).refused) == 2


def test_a_new_sheet_does_not_overwrite_work_that_has_not_been_applied(shop, run, sheet):
    run("blurb", products("a"))
    save([sheet()["a"] | {"decision": "approve"}], "review.csv")
    with pytest.raises(InvalidInput, match="have not been applied"):
        shop.client.export_inbox("review.csv")
    shop.client.apply_inbox("review.csv")
    assert shop.client.export_inbox("review.csv") == 0


def test_an_answer_or_an_edit_that_came_too_late_is_reported_and_its_file_is_kept(shop, run, sheet):
    id, asking = run("blurb", products("a"))["a"].session_id, shop.run("shipment", "glass", key="q")
    rows = sheet()
    rows["a"] |= {"decision": "retry", "output": "a, mine"}
    rows["q"] |= {"speed": "today", "boxes": "2", "fragile": "no"}
    shop.client.retry(id, by="Bo")
    shop.client.answer(
        asking.session_id, asking.question.id, {"speed": "today", "boxes": 3, "fragile": False}
    )
    shop.drain()
    assert len(shop.client.apply_inbox(save([*rows.values()], "review.csv"), by="Ana").changed) == 2
    with pytest.raises(InvalidInput, match="have not been applied"):
        shop.client.export_inbox("review.csv")
    assert shop.client.apply_inbox(save([rows["q"] | {"boxes": "3"}], "same.csv")).already == 1


def test_a_file_that_is_no_review_sheet_says_what_it_lacks(shop):
    Path("other.csv").write_text("id,decision\n1,approve\n")
    with pytest.raises(InvalidInput, match="no column named 'revision', 'session_id'"):
        shop.client.apply_inbox("other.csv")


def refusals(shop, rows):
    applied = shop.client.apply_inbox(save([*rows.values()], "back.xlsx"))
    return {each.key: each.why for each in applied.refused}, applied.done


@pytest.mark.parametrize(
    "sorted_apart", [["id", "name", "output"], ["key"], ["session_id", "revision"], ["output"]]
)
def test_no_text_is_approved_onto_another_row_after_a_partial_sort(shop, run, sheet, sorted_apart):
    run("blurb", products("a kettle of steel", "a teapot of china"))
    rows = sheet()
    first, second = rows.values()
    for column in sorted_apart:
        first[column], second[column] = second[column], first[column]
    first["decision"] = second["decision"] = "overrule"
    refused, done = refusals(shop, rows)
    assert (done, ["sorted" in why for why in refused.values()]) == ({}, [True, True])


def test_a_changed_input_cell_is_reported_with_or_without_a_decision(shop, run, sheet):
    run("blurb", products("a", "b", "007"))
    rows = sheet()
    rows["a"] |= {"name": "A large one", "decision": "approve"}
    rows["b"]["name"] = "bee"
    rows["007"] |= {"id": "7", "name": "7", "key": "7", "decision": "approve"}
    refused, done = refusals(shop, rows)
    assert (refused.keys(), done) == ({"a", "b"}, {"approved": 1})
    assert "cannot change the input" in refused["b"]


def test_an_edit_under_new_draft_is_the_one_that_is_published(shop, run, sheet):
    before = run("blurb", products("a", "b", "c", grades=(0.3, 0.5, 0.1)))
    for result in before.values():
        shop.client.retry(result.session_id)
    shop.drain()
    rows = sheet()
    rows["a"] |= {"new_draft": "a, take 3, mended.", "decision": "approve"}
    rows["b"] |= {"new_draft": "b, one way.", "output": "b, another.", "decision": "approve"}
    rows["c"]["new_draft"] = "c, with no decision."
    refused, done = refusals(shop, rows)
    assert (refused.keys(), done) == ({"b", "c"}, {"edited and approved": 1})
    assert shop.client.get(before["a"].session_id).output == "a, take 3, mended."
    assert shop.client.apply_inbox("back.xlsx").already == 1


@pytest.mark.parametrize(("job", "column"), [("blurb", "output"), ("listing", "title")])
def test_an_edit_in_a_renamed_column_is_reported(shop, run, sheet, job, column):
    run(job, products("a"))
    rows = sheet()
    del rows["a"][column]
    rows["a"] |= {"final text": "a, mended", "decision": "approve"}
    refused, done = refusals(shop, rows)
    assert (done, f"no column '{column}'" in refused["a"]) == ({}, True)


def test_a_typed_sheet_refuses_a_cleared_field_and_rejects_a_draft_with_a_bad_number(
    shop, run, sheet
):
    before = run("listing", products("a", "b", "c"))
    rows = sheet()
    assert "output" not in rows["a"]
    rows["a"] |= {"title": "", "bullets": "a", "decision": "approve"}
    rows["b"] |= {"title": " \n", "bullets": "b", "decision": "approve"}
    rows["c"] |= {"stars": "many", "decision": "reject"}
    refused, done = refusals(shop, rows)
    assert ["title: This field is empty" in why for why in refused.values()] == [True, True]
    assert done == {"rejected": 1}
    assert "stars: many" in shop.client.get(before["c"].session_id).interactions[-1].edit
    assert shop.client.apply_inbox("back.xlsx").already == 1


def test_an_export_keeps_a_copy_of_a_sheet_with_decisions_and_of_nothing_else(
    shop, run, sheet, caplog
):
    before = run("blurb", products("a", "b"))
    batch = shop.client.batch("b")
    batch.export("review.csv")
    shop.client.approve(before["a"].session_id)
    batch.export("review.csv")
    rows = sheet()
    assert [each.name for each in Path().iterdir()] == ["review.csv"]
    decided = Path(save([rows["b"] | {"decision": "reject"}], "review.csv")).read_bytes()
    batch.export("review.csv")
    (copy,) = Path().glob("review.changed-*.csv")
    assert (copy.read_bytes(), copy.name in caplog.text) == (decided, True)
