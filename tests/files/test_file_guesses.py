"""What a reader guesses, skips or refuses, and how it says so."""

import json
import re
from pathlib import Path

import pytest

from redraft import InvalidInput, Settings, read_rows
from redraft.files.rows import LONGEST_ROW
from tests.support.capped import run_capped


def read(content, name="in.csv", **options):
    Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
    table = read_rows(name, **options)
    return [f"{r.origin}: {r.error}" if r.error else r.input for r in table], table.notes


@pytest.mark.parametrize("word", ["id", "prompt", "contains", "text"])
def test_a_cell_that_reads_like_a_header_does_not_make_its_row_the_header(word):
    rows, notes = read(f"text,lang\nhello,en\nbonjour,fr\nhalo,{word}\nhola,es\n")
    assert ([row["text"] for row in rows], notes) == (["hello", "bonjour", "halo", "hola"], [])


def test_a_line_as_wide_as_the_table_is_a_title_if_it_lacks_a_column_that_is_needed():
    rows, notes = read("Shop,Spring\nname,kind\nkettle,steel\n", prompt="{name}")
    assert [row["prompt"] for row in rows] == ["kettle"]
    assert notes == ["in.csv: skipped line 1 ('Shop'), above the header in line 2."]


def test_a_stray_cell_in_every_row_does_not_make_the_header_a_title():
    rows, notes = read("id,text\n1,a,stray\n2,b,stray\n")
    assert ([row[:22] for row in rows], notes) == (
        [f"line {n}: it has 3 cells" for n in (2, 3)],
        [],
    )


def test_every_line_that_is_no_row_is_named():
    rows, notes = read(
        "Spring range\n\nname,price\nkettle,10\nSubtotal,10\nname,price\nTotal,5\nmug,5\nTotal:,€20\n"
    )
    assert [row["name"] for row in rows] == ["kettle", "Total", "mug"]
    assert notes == [
        "in.csv: skipped line 1 ('Spring range'), above the header in line 3.",
        "in.csv: skipped line 5 ('Subtotal'), line 9 ('Total:'), as a line of totals.",
        "in.csv: skipped line 6 ('name'), as a repeat of the header.",
    ]


@pytest.mark.parametrize("last", ["Total,A French oil company", "Total,", "Total Recall,12"])
def test_a_last_row_that_only_starts_like_totals_is_a_row(last):
    rows, notes = read(f"name,about\nShell,1\n{last}\n")
    assert (len(rows), notes) == (2, [])


def test_two_columns_of_one_name_matter_only_if_that_name_is_used():
    text = "name,Note,note \nkettle,a,b\n"
    assert read(text, prompt="{name}")[0] == [
        {"name": "kettle", "note": "a", "note_2": "b", "prompt": "kettle"}
    ]
    with pytest.raises(InvalidInput, match="line 1: 2 columns are named 'note'"):
        read(text, prompt="{name} {note}")


@pytest.mark.parametrize(
    ("encoding", "text", "plain_rows"),
    [
        ("cp1252", "Crème brûlée à 5 €", 0),
        ("cp1252", "Crème brûlée à 5 €", 30_000),
        ("utf-16", "Čajová konvice", 0),
        ("cp932", "ステンレスのやかんは、お湯がすぐに沸きます。", 0),
        ("gb18030", "这个不锈钢水壶烧水很快，而且容易清洗。", 0),
    ],
)
def test_a_run_says_which_encoding_it_took(encoding, text, plain_rows):
    rows, (note,) = read(("id,name\n" + "1,plain\n" * plain_rows + f"2,{text}\n").encode(encoding))
    assert rows[-1]["name"] == text
    assert re.fullmatch(r"in.csv is read as \S+\. If it .* --encoding\.", note)


@pytest.mark.parametrize(("encoding", "text"), [("cp1250", "Čajová střední"), ("cp1251", "Чайник")])
def test_an_encoding_that_cannot_be_told_is_noted_and_can_be_named(encoding, text):
    content = f"id,name\n1,{text}\n".encode(encoding)
    assert "--encoding" in read(content)[1][0]
    assert read(content, encoding=encoding) == ([{"id": "1", "name": text}], [])


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
@pytest.mark.parametrize("padding", range(4080, 4092))
def test_utf_8_needs_no_note_wherever_its_first_accent_falls(encoding, padding):
    name = "a" * padding + "é€" * 2000
    assert read(f"name\n{name}\n".encode(encoding)) == ([{"name": name}], [])


def test_a_bare_quote_does_not_swallow_rows_in_silence():
    text = 'id\tname\n1\t"Big kettle\n2\tTeapot\n3\tPan 12"\n4\tMug\n'
    with pytest.raises(InvalidInput, match="line 2: a quote opens here and closes in line 4"):
        read(text, "in.tsv")
    assert "closes in line 4" in read(text.replace("\t", ","))[1][0]


@pytest.mark.parametrize("indent", [None, 2])
def test_the_rows_of_a_json_object_are_its_one_list_of_objects(indent):
    rows = [{"name": "kettle"}, {"name": "mug"}]
    content = json.dumps({"count": 2, "tags": ["a"], "products": rows}, indent=indent)
    found, (note,) = read(content, "in.json", prompt="{name}")
    assert [row["prompt"] for row in found] == ["kettle", "mug"]
    assert "under 'products'" in note
    assert len(read(content, "in.json", prompt="{count}")[0]) == 1


@pytest.mark.parametrize(
    ("value", "cause"),
    [
        ({"name": {"A": "Kettle", "B": "Teapot"}, "size": {"A": 2, "B": 1}}, "orient='records'"),
        ({"0": {"name": "Kettle"}, "1": {"name": "Teapot"}}, "orient='records'"),
        ({"a": [{"name": "x"}], "b": [{"name": "y"}]}, r"more than one list .*\(a, b\)"),
    ],
)
def test_json_of_another_shape_is_refused_with_its_cause(value, cause):
    with pytest.raises(InvalidInput, match=cause):
        read(json.dumps(value), "in.json", prompt="{name}")


def test_what_python_writes_into_json_spoils_no_other_row():
    rows = [{"a": float("nan")}, {"a": "NaN \ud83d"}, {"a": 2**70}, {"a": 0.1}, {"a": "😀"}]
    found, _ = read(json.dumps(rows), "in.json")
    assert found[:1] + found[2:] == [{"a": None}, *rows[2:]]
    assert "not text" in found[1]


@pytest.mark.long
@pytest.mark.parametrize(
    ("name", "before", "after"),
    [
        ("in.csv", "a,b\n1,2\n3,", "\n5,6\n"),
        ("in.csv", 'a,b\n1,2\n3,"x\n', '\ny"\n5,6\n'),
        ("in.jsonl", '{"a": "1"}\n{"a": "', '"}\n{"a": "5"}\n'),
        ("in.json", '[{"a": "1"}, {"a": "', '"}, {"a": "5"}]'),
    ],
)
def test_a_row_of_300_mb_fails_alone_and_in_little_memory(name, before, after):
    with open(name, "w") as file:
        file.writelines([before, *["x" * 1_000_000] * 300, after])
    code = f"[r.error or r.input['a'] for r in redraft.read_rows({name!r})]"
    limit = f"it is longer than the limit of {LONGEST_ROW:,} characters."
    assert run_capped(code, megabytes=600) == ["1", limit, "5"]
    Path(name).unlink()


def test_a_row_past_the_limit_fails_alone():
    rows, _ = read(f"a,b\n1,{'x' * LONGEST_ROW}\n{',' * 20_000}x\n5,6\n")
    assert rows == [
        f"line 2: it is longer than the limit of {LONGEST_ROW:,} characters.",
        "line 3: it has more than 16,384 cells.",
        {"a": "5", "b": "6"},
    ]


def test_a_dotenv_file_may_have_a_byte_order_mark_and_is_named_if_it_is_not_utf_8():
    Path(".env").write_text("REDRAFT_NAMESPACE=shop\r\n", "utf-8-sig")
    assert Settings.load().namespace == "shop"
    Path(".env").write_text("REDRAFT_NAMESPACE=shop\r\n", "utf-16")
    with pytest.raises(InvalidInput, match=r"Cannot read \.env: it must be saved as UTF-8"):
        Settings.load()
