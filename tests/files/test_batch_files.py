"""A file's cells on their way to a job, and an export on its way back in."""

import csv
import datetime
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from pydantic import BaseModel
from python_calamine import CalamineWorkbook

from redraft import InvalidInput, Job, read_rows
from redraft.files.replacing import replacing
from tests.support.sheets import Formula, Shown, write_sheet

TABLES = ["out.csv", "out.tsv", "out.xlsx"]


class Offer(BaseModel):
    zip: str
    discount: float
    until: datetime.date


async def offer(input: Offer):
    return f"{input.zip} {input.discount} {input.until}"


async def echo(row):
    return row["text"]


def run(harness, job, rows):
    harness.include(job := Job(job))
    batch = harness.client.submit_batch(job, rows, name="b")
    harness.drain()
    return batch


def test_a_field_that_is_not_text_gets_its_cells_value_and_only_a_field_that_is_read_can_fail(
    harness,
):
    error, date = Formula("=1/0", "#N/A"), Shown(47485, "dd/mm/yyyy")
    write_sheet(
        "in.xlsx",
        [
            ["Zip", "Discount", "Until", "Other"],
            [Shown(501, "00000"), Shown(0.255, "0%"), date, error],
            [error, 0.5, date],
        ],
    )
    good, bad = run(harness, offer, read_rows("in.xlsx")).results()
    assert good.output == "00501 0.255 2030-01-02"
    assert (bad.reason, bad.error) == ("invalid_input", "row 3: zip: the cell is the error #N/A.")


def test_a_submit_passes_on_what_its_reader_skipped(harness):
    Path("in.csv").write_bytes("Spring\ntext,price\ncrème brûlée,1\nTotal,1\n".encode("cp1252"))
    encoding, title, totals = run(harness, echo, read_rows("in.csv")).submitted.notes
    assert ("--encoding" in encoding, "line 1" in title, "line 4" in totals) == (True,) * 3


@pytest.mark.parametrize("name", TABLES)
def test_an_export_reads_back_as_it_was_written(harness, name):
    texts = ["- Boils fast\n- Pours well", "=1+1", "'=1+1", "'tis", "@home", "+44 20", "-5", "007"]
    texts += ["a\tb", '"quoted"', "Total", "é" * 70_000, "😀" * 20_000, "1e5", "0.50"]
    run(harness, echo, [{"id": n, "text": text} for n, text in enumerate(texts)]).export(name)
    rows = [row.input for row in read_rows(name)]
    assert [row["output"] for row in rows] == [row["text"] for row in rows] == texts


@pytest.mark.parametrize("name", TABLES)
def test_an_export_keeps_numbers_as_numbers_and_codes_as_text(harness, name):
    Path("in.csv").write_text("id,text,price,off,zip\n1,a,1.50,25%,00501\n2,b,-3,5%,10115\n")
    run(harness, echo, read_rows("in.csv")).export(name)
    if name.endswith("xlsx"):
        header, first, _ = CalamineWorkbook.from_path(name).get_sheet_by_index(0).to_python()
        assert first[:5] == [1, "a", 1.5, 0.25, "00501"]
        assert first[header.index("attempts")] == 1
    else:
        with open(name, encoding="utf-8-sig", newline="") as file:
            _, first, second = csv.reader(file, delimiter="," if "csv" in name else "\t")
        assert (first[:5], second[2]) == (["1", "a", "1.50", "25%", "00501"], "-3")
    back = [[*row.input.values()][:5] for row in read_rows(name)]
    assert back == [[*row.input.values()] for row in read_rows("in.csv")]


def test_a_killed_export_leaves_the_old_file_and_nothing_else():
    Path("out.csv").write_text("old")
    code = """
import os, pathlib, signal
from redraft.files.replacing import replacing
with replacing(pathlib.Path("out.csv")) as file:
    file.write(b"new" * 100_000)
    os.kill(os.getpid(), signal.SIGKILL)
"""
    assert subprocess.run([sys.executable, "-c", code]).returncode == -signal.SIGKILL
    assert (os.listdir(), Path("out.csv").read_text()) == (["out.csv"], "old")


def test_an_export_is_whole_if_the_old_file_is_moved_away_meanwhile(monkeypatch):
    copymode = shutil.copymode

    def after_a_move(old, new):
        os.rename(old, "moved.csv")
        copymode(old, new)

    Path("out.csv").write_text("old")
    monkeypatch.setattr(shutil, "copymode", after_a_move)
    with replacing(Path("out.csv")) as file:
        file.write(b"new")
    assert {name: Path(name).read_text() for name in os.listdir()} == {
        "out.csv": "new",
        "moved.csv": "old",
    }


def test_a_job_that_reads_a_column_whose_name_is_there_twice_is_refused(harness):
    Path("in.csv").write_text("zip,discount,until,Zip\n1,0.5,2030-01-02,2\n")
    with pytest.raises(InvalidInput, match="2 columns are named 'zip'"):
        run(harness, offer, read_rows("in.csv"))


def test_an_iterator_that_fails_leaves_its_batch_as_it_was(harness):
    def rows():
        yield from ({"id": n, "text": "b"} for n in range(600))
        raise ConnectionError("The database went away.")

    batch = run(harness, echo, [{"id": 1, "text": "a"}])
    before = batch.status(), batch.page()
    with pytest.raises(ConnectionError):
        run(harness, echo, rows())
    assert (batch.status(), batch.page()) == before
