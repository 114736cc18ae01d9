import datetime
import json
import tracemalloc
from pathlib import Path

import pytest
import xlsxwriter
from pydantic import BaseModel

from redraft import InvalidInput, Job, read_rows

CLEAN = 'id,prompt,max_words\n007,"Café, s\'il vous plaît",1.50\n8,"two\nlines; ""quoted""",\n'
ROWS = [
    {"id": "007", "prompt": "Café, s'il vous plaît", "max_words": "1.50"},
    {"id": "8", "prompt": 'two\nlines; "quoted"', "max_words": ""},
]
SEMICOLONS = 'id;prompt;max_words\n007;Café, s\'il vous plaît;1.50\n8;"two\nlines; ""quoted""";\n'
LINES = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)


def read(content, name="in.csv", **options):
    Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return [
        f"{row.origin}: {row.error}" if row.error else row.input
        for row in read_rows(name, **options)
    ]


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        *(
            CLEAN.encode(encoding)
            for encoding in ("utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "cp1252")
        ),
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.rstrip(),
        f"```csv\n{CLEAN}```\n",
        SEMICOLONS,
        "sep=;\n" + SEMICOLONS,
        SEMICOLONS.replace(";", "\t").replace("lines\t", "lines;"),
        "Spring range\nExported today, by the shop\n\n" + CLEAN,
        "Spring range;;\n;;\n" + SEMICOLONS,
        "\n\n" + CLEAN.replace("1.50\n", "1.50\n\n,,\n") + " , ,\n",
        CLEAN.replace("id,prompt,max_words", " ID ,Prompt,Max Words"),
        CLEAN.replace("max_words\n", "max_words,,\n").replace("1.50", "1.50,,"),
        CLEAN.replace('""",\n', '"""\n'),
    ],
)
def test_a_table_reads_the_same_however_it_was_saved(content):
    assert read(content) == ROWS


@pytest.mark.parametrize("name", ["in.jsonl", "in.json", "in.txt"])
@pytest.mark.parametrize(
    "content",
    [
        LINES,
        LINES.encode("utf-16"),
        "\ufeff\n" + LINES.replace("}\n", "}\r\n\r\n"),
        json.dumps(ROWS),
        json.dumps(ROWS, indent=2),
        "\n".join(json.dumps(row, indent=2) for row in ROWS),
    ],
)
def test_json_reads_the_same_as_lines_or_an_array_under_any_name(content, name):
    assert read(content, name) == ROWS


def test_a_workbook_reads_as_its_cells_show():
    with xlsxwriter.Workbook("in.xlsx") as book:
        book.add_worksheet("Empty")
        sheet = book.add_worksheet("Data")
        sheet.write_row(1, 1, ["Spring range"])
        sheet.write_row(3, 1, ["ID", "Count", "Price", "On", "New", "Zip"])
        sheet.write_row(5, 1, ["007", 7, 0.1 + 0.2, None, True])
        sheet.write_datetime(
            5, 4, datetime.date(2030, 1, 2), book.add_format({"num_format": "yyyy-mm-dd"})
        )
        sheet.write_number(5, 6, 501, book.add_format({"num_format": "00000"}))
    (row,) = read_rows("in.xlsx")
    assert row.input == {
        "id": "007",
        "count": "7",
        "price": "0.3",
        "on": "2030-01-02",
        "new": "TRUE",
        "zip": "00501",
    }
    assert row.origin == "row 6"


def test_several_sheets_need_a_choice():
    with xlsxwriter.Workbook("in.xlsx") as book:
        for name in ("One", "Two"):
            book.add_worksheet(name).write_column(0, 0, ["prompt", name])
    with pytest.raises(InvalidInput, match=r"\(One, Two\).*--sheet"):
        list(read_rows("in.xlsx"))
    assert [row.input for row in read_rows("in.xlsx", sheet="Two")] == [{"prompt": "Two"}]


def test_one_column_of_prompts_may_hold_any_delimiter():
    assert read("prompt\nSay a; b\nSay c, d; e\n") == [
        {"prompt": "Say a; b"},
        {"prompt": "Say c, d; e"},
    ]


def test_a_bad_row_is_reported_with_its_line_and_the_others_are_read():
    assert read('a,b\n1,2,3\n"x"y,2\n4,5\n') == [
        "line 2: it has 3 cells and the header has 2. Put quotes around a cell that holds the separator.",
        'line 3: a quote inside a quoted cell must be doubled ("").',
        {"a": "4", "b": "5"},
    ]
    assert read('{"a": 1\n\n{"a": 1, "a": 2}\n{"a": "\u2028"}\n', "in.jsonl") == [
        "line 1: not valid JSON: Expecting ',' delimiter at column 8.",
        "line 3: a: this field is there twice.",
        {"a": "\u2028"},
    ]


@pytest.mark.parametrize(
    ("content", "name", "cause"),
    [
        ("a,b;c\n1,2;3\n", "in.csv", "--delimiter"),
        ("a,b\n", "in.csv", "has no rows"),
        ('a,b\n1,"never closed\n2,3\n', "in.csv", "line 2: a quote opens here"),
        ('[{"a": 1},\n{"a": }]', "in.json", "line 2: not valid JSON"),
        ('[{"a": 1}', "in.json", "not valid JSON"),
        (b"PK\x03\x04 not really", "in.xlsx", "not a workbook"),
        (bytes(range(8)) * 100, "in.csv", "not a text file"),
    ],
)
def test_what_is_ambiguous_or_broken_names_the_cause(content, name, cause):
    with pytest.raises(InvalidInput, match=cause):
        read(content, name)


def test_a_template_fills_from_columns_and_evaluates_nothing():
    rows = read(
        "Product Name,contains\n{id.__class__},\nmug,cup\n",
        prompt='Describe {product name} as {"a": {"b": 1}}',
        defaults={"contains": ["{Product Name}"]},
    )
    assert [(row["prompt"], row["contains"]) for row in rows] == [
        ('Describe {id.__class__} as {"a": {"b": 1}}', ["{id.__class__}"]),
        ('Describe mug as {"a": {"b": 1}}', "cup"),
    ]
    with pytest.raises(InvalidInput, match=r"no column named 'nam'\. Its columns are: name"):
        read("name\nx\n", prompt="{nam}")
    assert read('{"a": 1}\n', "in.jsonl", prompt="{b}") == [
        "line 1: b: the template needs this field."
    ]


def test_a_row_with_nothing_for_the_template_is_not_paid_for():
    assert read("name,price\n,12\nmug,3\n", prompt="Describe {name}")[:1] == [
        "line 2: name: empty, so there is nothing to ask about."
    ]


@pytest.mark.parametrize(
    ("content", "first"),
    [
        (
            ",name,kind\n0,kettle,steel\n1,mug,clay\n",
            {"column_1": "0", "name": "kettle", "kind": "steel"},
        ),
        (
            "Products,2024\nname,kind,note\nkettle,steel,\nmug,clay,\n",
            {"name": "kettle", "kind": "steel", "note": ""},
        ),
        (
            "Products,2024,\nname,kind,note\nkettle,steel,\nmug,clay,\n",
            {"name": "kettle", "kind": "steel", "note": ""},
        ),
        ("name,tags\n" + "kettle,a|b|c\n" * 30, {"name": "kettle", "tags": "a|b|c"}),
    ],
)
def test_the_header_and_delimiter_are_found_with_no_known_column_to_go_by(content, first):
    assert read(content)[0] == first


def test_a_default_yields_to_a_rows_own_value_and_a_cell_in_a_term_is_one_term():
    (row,) = read('MaxWords,tags\n5,"a, b"\n', defaults={"max_words": 60, "contains": "{tags}, c"})
    assert row == {"maxwords": "5", "tags": "a, b", "contains": ["a, b", "c"]}


class Typed(BaseModel):
    productName: str
    note: str
    count: int = 1
    tags: list[str]
    size: dict[str, int] | None = None


def test_a_row_of_text_fits_a_jobs_typed_input():
    def job(input: Typed): ...

    (row,) = read('Product Name,Note,Count,Tags,Size\n007,,,"a, b","{""w"": 2}"\n')
    assert Job(job).typed_input(row, row=True) == Typed(
        productName="007", note="", tags=["a", "b"], size={"w": 2}
    )


@pytest.mark.parametrize("name", ["in.csv", "in.jsonl", "in.json"])
def test_reading_streams(name):
    row = {"id": 12345, "prompt": "é" * 500}
    Path(name).write_text(
        {
            "in.csv": "id,prompt\n" + f"1,{'é' * 500}\n" * 5_000,
            "in.jsonl": (json.dumps(row) + "\n") * 5_000,
            "in.json": json.dumps([row] * 5_000),
        }[name]
    )
    next(iter(read_rows(name)))  # chardet loads its models once
    tracemalloc.start()
    rows = sum(each.input["prompt"] == row["prompt"] for each in read_rows(name))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert rows == 5_000
    assert peak < 2_000_000 < Path(name).stat().st_size / 2


@pytest.mark.parametrize(
    "prompt",
    [
        "Describe {{name}} for a shop.",
        "Describe {{ Name }} at {price}.",
        "{name} at {price:.2f}",
        "Describe {row['name']}.",
        "Describe %(name)s.",
        "Describe {name at a price.",
        "Describe [name].",
        "Describe $name.",
    ],
)
def test_a_placeholder_that_would_not_be_filled_stops_the_run(prompt):
    with pytest.raises(InvalidInput, match="looks like a column but would not be filled"):
        read("name,price\nKettle,9\n", prompt=prompt)


def test_braces_that_are_no_placeholder_are_left_alone():
    prompt = 'Put {name} as {"name": "x"} or {name: text}, <name>, {{other}}.'
    (row,) = read("name\nKettle\n", prompt=prompt, defaults={"rubric": "Has {name}, not {x}."})
    assert row["prompt"] == 'Put Kettle as {"name": "x"} or {name: text}, <name>, {other}.'
    assert row["rubric"] == "Has Kettle, not {x}."


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("in.jsonl", '{"spec": {"Colour": "red", "tags": ["a", "b"]}}'),
        ("in.csv", 'spec\n"{""colour"": ""red"", ""tags"": [""a"", ""b""]}"\n'),
        ("in.csv", 'spec.colour,spec.tags,spec.tags[1]\nred,"[""a"", ""b""]",b\n'),
    ],
)
def test_a_template_reaches_into_nested_fields(name, text):
    (row,) = read(
        text, name=name, prompt="{spec.colour} {spec.tags[1]}", defaults={"contains": "{spec.tags}"}
    )
    assert (row["prompt"], row["contains"]) == ("red b", ["a", "b"])
