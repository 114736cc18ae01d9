"""The console rewrites messages by their text, so each is provoked here and read as the console shows it."""

import re
from pathlib import Path

import pytest
import xlsxwriter

from redraft import RedraftError, read_rows
from redraft.web.console.wording import _IN_THE_CONSOLE, plain

ROWS = [{"id": n, "prompt": f"Row {n}."} for n in range(20)]


def refusal(call, *arguments, **options):
    with pytest.raises(RedraftError) as raised:
        call(*arguments, **options)
    return str(raised.value)


def file_with(content, name="list.csv"):
    Path(name).write_bytes(content)
    return name


def of_files():
    yield refusal(list, read_rows(file_with(b"a,b;c\n1,2;3\n")))
    yield refusal(list, read_rows(file_with(b"id,name\n1,\xe8\xf8\n")))
    table = read_rows(file_with("id,name\n1,mug\n".encode("utf-16")))
    list(table)
    yield from table.notes
    [row] = read_rows(file_with(b'[{"name": "\xff"}]', "list.json"), encoding="utf-8")
    yield row.error
    with xlsxwriter.Workbook("list.xlsx") as book:
        for name in ("Mugs", "Jugs"):
            book.add_worksheet(name).write_column(0, 0, ["prompt", name])
    yield refusal(list, read_rows("list.xlsx"))


def of_submits(harness):
    submit = harness.client.submit_batch
    yield from submit("generate", read_rows(file_with(b"sku,prompt\n1,Hi.\n"))).submitted.notes
    unfilled = read_rows(file_with(b"id,name,prompt\n1,mug,Describe {name}.\n", "unfilled.csv"))
    yield refusal(submit, "generate", unfilled)
    misread = read_rows(file_with(b"id,prompt\n\xff,Hi.\n", "misread.csv"), encoding="utf-8")
    yield from submit("generate", misread).submitted.problems
    submit("generate", ROWS, name="shrinks")
    yield refusal(submit, "generate", ROWS[:2], name="shrinks")


def of_the_breaker(harness):
    rows = [{"id": n, "prompt": f"Row {n}.", "contains": "cat"} for n in range(200)]
    batch = harness.client.submit_batch("generate", rows, name="b", policy={"max_attempts": 1})
    harness.drain()
    yield batch.status().message


def of_drafts(harness):
    schema = {"type": "object", "required": ["title"], "properties": {"text": {"minLength": 1}}}
    input = {"prompt": "Write.", "json_schema": schema}
    result = harness.run("generate", input, replies=[{"text": ""}], policy={"max_attempts": 1})
    yield result.attempts[0].feedback
    batch = harness.client.submit_batch("generate", [{"id": 1, "prompt": " "}])
    harness.drain()
    yield from (each.error for each in batch.results())


def test_no_message_for_an_editor_names_a_flag_and_every_rewording_is_in_use(harness):
    harness.model.default = "a dog"
    messages = [*of_files(), *of_submits(harness), *of_the_breaker(harness), *of_drafts(harness)]
    assert [each for each in map(plain, messages) if re.search(r"--\w", each)] == []
    assert [text for text in _IN_THE_CONSOLE if not any(text in each for each in messages)] == []
