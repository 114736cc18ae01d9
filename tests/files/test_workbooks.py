import zipfile

import pytest

from redraft import read_rows
from redraft.files.number_formats import shown
from tests.support.capped import run_capped
from tests.support.sheets import Formula, Shown, write_sheet

FORMATS = [
    (0.25, "0%", "25%"),
    (0.12345, "0.0%", "12.3%"),
    (19.989, "0.00", "19.99"),
    (2.675, "0.00", "2.68"),
    (2.5, "0", "3"),
    (-0.001, "0.00", "0.00"),
    (1234.5, '#,##0.00 "€"', "1,234.50 €"),
    (1234.5, "[$£-809]#,##0.00", "£1,234.50"),
    (-1234.5, "#,##0.00;(#,##0.00)", "(1,234.50)"),
    (-5, "0;[Red]-0", "-5"),
    (0, '0;-0;"none"', "none"),
    (1234.5, '_("$"* #,##0.00_);_("$"* \\(#,##0.00\\);_("$"* "-"??_);_(@_)', "$1,234.50"),
    (501, "00000", "00501"),
    (5551234567, "(000) 000-0000", "(555) 123-4567"),
    (1500000, '0.0,,"M"', "1.5M"),
    (12345.678, "0.00E+00", "1.23E+04"),
    (1.5, "# ?/?", "1 1/2"),
    (3, '0 "m"', "3 m"),
    (0.00005, "General", "0.00005"),
    (4006381333931, "General", "4006381333931"),
    (47485, "dd/mm/yyyy", "02/01/2030"),
    (47485, "d mmmm yyyy", "2 January 2030"),
    (47485, "ddd, mmm d", "Wed, Jan 2"),
    (47485.75, "yyyy-mm-dd hh:mm", "2030-01-02 18:00"),
    (0.5625, "h:mm AM/PM", "1:30 PM"),
    (1.5, "[h]:mm", "36:00"),
]


def read(path, **options):
    return [row.error or row.input.get("prompt", row.input) for row in read_rows(path, **options)]


@pytest.mark.parametrize(("number", "code", "text"), FORMATS)
def test_a_number_is_shown_under_its_format(number, code, text):
    assert shown(float(number), code) == text


def test_a_cell_reaches_the_prompt_as_the_sheet_shows_it():
    cells = [*FORMATS, (0.25, 9, "25%"), (47485, 14, "2030-01-02")]
    path = write_sheet("in.xlsx", [["cell"], *([Shown(number, code)] for number, code, _ in cells)])
    assert read(path, prompt="{cell}") == [text for *_, text in cells]


def test_every_row_of_a_merged_cell_has_its_value_and_a_merged_heading_is_no_row():
    rows = [["brand", "name"], ["Kitchen"], ["Acme", "kettle"], ["", "mug"], ["", "pan"]]
    table = read_rows(write_sheet("in.xlsx", rows, ["A2:B2", "A3:A4"]), prompt="{brand}/{name}")
    assert [row.input["prompt"] for row in table] == ["Acme/kettle", "Acme/mug", "/pan"]
    assert table.notes[0] == "in.xlsx: skipped row 2 ('Kitchen'), as a heading across the table."


def test_an_error_cell_or_an_uncalculated_formula_fails_its_row_only_if_it_is_used():
    prices = [
        Formula("=1/0", "#DIV/0!"),
        Formula("=2*3", ""),
        Formula("=2*3", 0),
        Formula("=2*3", 6),
    ]
    path = write_sheet("in.xlsx", [["name", "price"], *(["kettle", each] for each in prices)])
    not_calculated = (
        "price: the cell is a formula that has not been calculated. Open the workbook, and save it."
    )
    assert read(path, prompt="{name} at {price}") == [
        "price: the cell is the error #DIV/0!.",
        not_calculated,
        not_calculated,
        "kettle at 6",
    ]
    assert read(path, prompt="{name}") == ["kettle"] * 4


def test_a_stray_cell_in_the_far_corner_is_refused_and_crashes_nothing():
    write_sheet("in.xlsx", [["name"], ["kettle"], ["far"]])
    _rewrite_sheet(
        lambda xml: [xml.replace(b'r="3"', b'r="1048576"').replace(b"A3", b"XFD1048576")]
    )
    assert "Delete any stray cell" in run_capped("[*redraft.read_rows('in.xlsx')]")


@pytest.mark.long
def test_a_small_workbook_that_unpacks_to_gigabytes_is_refused():
    write_sheet("in.xlsx", [["name"], ["kettle"]])
    _rewrite_sheet(lambda xml: [xml[:-12], *[b" " * 2**20] * 2200, xml[-12:]])
    assert "unpacks to 2,200 MB" in run_capped("[*redraft.read_rows('in.xlsx')]")


def _rewrite_sheet(change):
    with zipfile.ZipFile("in.xlsx") as book:
        parts = {name: book.read(name) for name in book.namelist()}
    with zipfile.ZipFile("in.xlsx", "w", zipfile.ZIP_DEFLATED) as book:
        for name, xml in parts.items():
            with book.open(name, "w", force_zip64=True) as part:
                for chunk in change(xml) if name.endswith("sheet1.xml") else [xml]:
                    part.write(chunk)
