"""A file reaches the prompt as its owner means it, or the run stops before it pays."""

import json
from decimal import Decimal
from pathlib import Path

import pandas
import polars
import pyarrow
import pytest
import xlsxwriter
from pyarrow import parquet

from redraft import Checks, InvalidInput, Job, read_rows
from tests.support.model_server import own_words

FOLDER = Path(__file__).parents[1] / "fixtures/cases"
CASES = {
    case["kind"]: case
    for case in map(json.loads, (FOLDER / "cases.jsonl").open(encoding="utf-8"))
    if "file" in case
}
PROMPTS = {
    "parquet-typed-column": "Describe Bell at 19.90 euros.",
    "parquet-unused-bytes": "Describe Bell.",
    "one-byte-encoding-paid": "Describe Звонок латунный.",
    "placeholder-with-punctuation": "Describe Gravel shoe in size 44. runs small",
    "json-by-columns": "Describe Pedal of alloy.",
}


def submitted(harness, kind):
    case = CASES[kind]
    harness.model.default = case["replies"][0]
    rows = read_rows(FOLDER / case["file"], prompt=case["flags"][1])
    batch = harness.client.submit_batch("generate", rows)
    harness.drain()
    return batch


def prompts(source, prompt, **options):
    if isinstance(source, str) and "\n" in source:
        Path("in.csv").write_text(source)
        source = "in.csv"
    return [row.error or row.input["prompt"] for row in read_rows(source, prompt=prompt, **options)]


@pytest.mark.parametrize("kind", PROMPTS)
def test_a_known_case_is_read_rightly(harness, kind):
    results = [*submitted(harness, kind).results()]
    assert all(each.passed for each in results)
    assert PROMPTS[kind] in [
        own_words(each.messages[-1].content) for each in harness.model.requests
    ]


def test_a_blank_cell_is_counted_and_the_models_request_for_it_does_not_pass(harness):
    with pytest.raises(InvalidInput, match="'text', which is blank in every row"):
        submitted(harness, "blank-cell-in-prompt")
    case = CASES["blank-cell-in-prompt"]
    Path("in.csv").write_text((FOLDER / case["file"]).read_text() + "2,German,Hello\n")
    harness.model.default = lambda request: (
        "Hallo" if "Hello" in request.messages[0].content else case["replies"][0]
    )
    batch = harness.client.submit_batch("generate", read_rows("in.csv", prompt=case["flags"][1]))
    harness.drain()
    assert [each.attempts[-1].flaw for each in batch.results()] == ["no_material", None]
    assert batch.submitted.notes == [
        "in.csv: 'text' is blank in 1 of 2 rows (the first is line 2)."
    ]


@pytest.mark.parametrize("rows", [1, 3, 2000])
def test_a_column_that_is_blank_throughout_stops_the_run_before_any_row_is_in(harness, rows):
    Path("in.csv").write_text("name,specs\n" + "kettle, \n" * rows)
    with pytest.raises(InvalidInput, match="uses 'specs', which is blank in every row"):
        harness.client.submit_batch("generate", read_rows("in.csv", prompt="{name}: {specs}"))
    assert not harness.client.batches()


def test_a_column_that_is_filled_late_stops_nothing():
    rows = "".join(f"k{n},\n" for n in range(2000))
    found = prompts(f"name,specs\n{rows}mug,blue\njug,\n", "{name}:{specs}")
    assert found == [*(f"k{n}:" for n in range(2000)), "mug:blue", "jug:"]


@pytest.mark.parametrize(
    ("encoding", "text"),
    [
        ("cp1251", "Стальной чайник быстро кипятит воду"),
        ("cp1250", "Czajnik stalowy, łatwy w czyszczeniu"),
        ("cp1250", "Čajová konvice z nerezové oceli"),
        ("cp1253", "Βραστήρας από ατσάλι"),
        ("cp1254", "Çelik çaydanlık hızlı ısınır"),
        ("cp1252", "El niño pequeño comió"),
    ],
)
@pytest.mark.parametrize("plain_rows", [0, 5000])
def test_a_windows_encoding_is_told_however_late_it_shows(encoding, text, plain_rows):
    Path("in.csv").write_bytes(
        ("id;name\n" + "1;plain\n" * plain_rows + f"2;{text}\n").encode(encoding)
    )
    assert prompts("in.csv", "{name}")[-1] == text


@pytest.mark.parametrize(("encoding", "text"), [("cp1250", "Łódź"), ("cp850", "Größe für Männer")])
def test_an_unclear_encoding_stops_the_run_with_a_line_and_the_flag(encoding, text):
    Path("in.csv").write_bytes(f"id,name\n1,{text}\n".encode(encoding))
    with pytest.raises(InvalidInput, match=r"it reads '1,.*--encoding"):
        prompts("in.csv", "{name}")
    assert prompts("in.csv", "{name}", encoding=encoding) == [text]


def test_a_float_of_32_bits_has_its_own_digits_in_a_file_and_in_a_frame():
    kind = pyarrow.float32()
    table = pyarrow.table(
        {"a": pyarrow.array([1.1], kind), "b": pyarrow.array([[0.3]], pyarrow.list_(kind))}
    )
    parquet.write_table(table, "in.parquet")
    for source in ("in.parquet", polars.from_arrow(table)):
        assert prompts(source, "{a} {b}") == ["1.1 [0.3]"]
    assert prompts(table.to_pandas(), "{a}") == ["1.1"]


def test_dates_and_decimals_reach_the_prompt_as_text_and_bytes_fail_only_where_they_are_used():
    when = pandas.Timestamp("2030-01-02 10:30")
    frame = pandas.DataFrame(
        {"d": [when.date()], "t": [when], "p": [Decimal("9.90")], "b": [b"\xff"]}
    )
    frame.to_parquet("in.parquet")
    for source in ("in.parquet", frame):
        assert prompts(source, "{d} {t} {p}") == ["2030-01-02 2030-01-02T10:30:00 9.90"]
        assert prompts(source, "{b}") == [
            "b: the cell holds bytes that are neither text nor a picture."
        ]


def test_true_among_numbers_stays_true_in_a_parquet_export(harness):
    async def same(value):
        return value

    harness.include(job := Job(same))
    batch = harness.client.submit_batch(job, [1.5, True])
    harness.drain()
    batch.export("out.parquet")
    assert parquet.read_table("out.parquet")["output"].to_pylist() == ["1.5", "true"]


def test_json_by_columns_is_read_as_pandas_and_polars_write_it():
    pandas.DataFrame({"name": ["jug", "mug"], "size": [2, 1]}, index=[7, 3]).to_json("in.json")
    assert prompts("in.json", "{name} {size}") == ["jug 2", "mug 1"]
    Path("in.json").write_text('{"name": ["jug", "mug"], "size": [2]}')
    with pytest.raises(InvalidInput, match="'name' has 2 cells and 'size' has 1"):
        prompts("in.json", "{name} {size}")


def test_any_header_can_be_a_placeholder_and_a_slip_in_one_is_refused():
    text = 'name,#,"15"" screen",Size: men,Size\nLaptop,4,yes,9,8\n'
    assert prompts(text, '{#} {15" screen} {Size: men} {"size": 1}') == ['4 yes 9 {"size": 1}']
    with pytest.raises(InvalidInput, match="would not be filled"):
        prompts(text, '{name} {15" screens}')


def test_doubled_braces_are_a_literal_brace_even_around_a_columns_name():
    Path("in.csv").write_text("name,text\nAl,Hello\n")
    checks = {"contains": ["{{name}}"], "system": "Keep {{name}}, {name}."}
    (row,) = read_rows("in.csv", prompt="Keep {{name}} in: {text}", defaults=checks)
    assert [row.input[each] for each in ("prompt", "contains", "system")] == [
        "Keep {name} in: Hello",
        ["{name}"],
        "Keep {name}, Al.",
    ]


def test_of_several_sheets_the_one_with_the_prompts_columns_is_read():
    with xlsxwriter.Workbook("in.xlsx") as book:
        book.add_worksheet("Read me").write_column(0, 0, ["The columns are:", "name", "size"])
        products = book.add_worksheet("Products")
        products.write_row(0, 0, ["Name", "Size"])
        products.write_row(1, 0, ["jug", "L"])
    assert prompts("in.xlsx", "{name} {size}") == ["jug L"]
    with pytest.raises(InvalidInput, match=r"\(Read me, Products\). Pick one with --sheet"):
        prompts("in.xlsx", "{name}")


def wide(columns):
    return ",".join(f"c{n}" for n in range(columns)) + "\n" + ",".join("x" * columns) + "\n"


def test_past_a_limit_comes_a_refusal_that_names_it(harness):
    with pytest.raises(InvalidInput, match="line 1: it has more than 16,384 cells"):
        prompts(wide(16_385), "{c0}")
    with pytest.raises(ValueError, match="more than 20,000 subschemas"):
        Checks(json_schema={"properties": {f"p{n}": {} for n in range(20_001)}})
    Path("in.csv").write_text(wide(16_380))
    batch = harness.client.submit_batch("generate", read_rows("in.csv", prompt="{c0}"))
    batch.cancel()
    with pytest.raises(InvalidInput, match="holds 16,384 columns"):
        batch.export("out.xlsx")
