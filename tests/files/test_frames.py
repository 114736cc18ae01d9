"""One table gives the same rows from pandas, Polars, Arrow, a dataset and Parquet."""

import datetime
import decimal
import io
import json

import pytest
from pydantic import BaseModel

from redraft import InvalidInput, Job, read_rows
from redraft.core.validation import encode
from tests.support.pictures import picture

ROWS = [
    {"id": 1, "name": "Thé", "size": 1.5, "tags": ["a", "b"], "spec": {"watts": 900}, "new": True},
    {"id": 2**53 - 1, "name": None, "size": None, "tags": [], "spec": None, "new": None},
    {"id": None, "name": "007", "size": 2, "tags": None, "spec": {"watts": None}, "new": False},
]


@pytest.fixture(scope="module")
def pd():
    import pandas

    return pandas


@pytest.fixture(scope="module")
def pa():
    import pyarrow.parquet

    return pyarrow


def stored(source, **options):
    return [encode(row.input, "The row") for row in read_rows(source, **options)]


def test_every_kind_of_table_gives_the_same_rows(pd, pa, tmp_path):
    import datasets
    import polars

    table = pa.Table.from_pylist(ROWS)
    pa.parquet.write_table(table, tmp_path / "arrow.parquet", row_group_size=2)
    pd.DataFrame(ROWS, index=[7, 3, 5]).to_parquet(tmp_path / "no-suffix")
    dataset = datasets.Dataset.from_list(ROWS)
    sources = {
        "pandas": pd.DataFrame(ROWS),
        "pandas with NA": pd.DataFrame(ROWS).convert_dtypes(),
        "pandas with arrays": table.to_pandas(),
        "pandas on Arrow": table.to_pandas(types_mapper=pd.ArrowDtype),
        "pandas with an index": pd.DataFrame(ROWS).set_index("id"),
        "polars": polars.DataFrame(ROWS),
        "lazy polars": polars.LazyFrame(ROWS),
        "arrow": table,
        "dataset": dataset,
        "dataset as numpy": dataset.with_format("numpy"),
        "dataset with a transform": dataset.with_transform(lambda batch: batch),
        "streamed dataset": dataset.to_iterable_dataset(),
        "parquet": tmp_path / "arrow.parquet",
        "parquet from pandas": tmp_path / "no-suffix",
    }
    expected = [encode(row, "The row") for row in ROWS]
    assert {name: stored(each) for name, each in sources.items()} == dict.fromkeys(
        sources, expected
    )


def test_a_datasets_picture_arrives_as_its_bytes():
    import datasets

    red = picture("red")
    dataset = datasets.Dataset.from_dict({"photo": [{"bytes": red, "path": "red.png"}, None]})
    rows = read_rows(dataset.cast_column("photo", datasets.Image()))
    assert [row.input for row in rows] == [{"photo": red}, {"photo": None}]


def test_times_decimals_categories_and_odd_names_become_json(pd):
    frame = pd.DataFrame(
        {
            "at": pd.to_datetime(["2026-01-02 03:04", None]),
            "day": [datetime.date(2026, 1, 2), None],
            "price": [decimal.Decimal("1.10"), None],
            0: pd.Categorical(["x", None]),
        }
    )
    assert [*map(json.loads, stored(frame))] == [
        {"at": "2026-01-02T03:04:00", "day": "2026-01-02", "price": "1.10", "0": "x"},
        {"at": None, "day": None, "price": None, "0": None},
    ]
    assert stored(pd.Series(["a", None], name="text")) == ['"a"', "null"]


def test_cells_that_json_has_no_form_for_do_not_fail_their_row(pd, tmp_path):
    frame = pd.DataFrame(
        {
            "times": [pd.to_datetime(["2020-01-01"]).as_unit("ns").to_numpy()],
            "band": pd.cut([1], [0, 2]),
            "month": pd.period_range("2020-01", periods=1, freq="M"),
            "ratio": [float("inf")],
            "price": [decimal.Decimal("nan")],
        }
    )
    assert [*json.loads(*stored(frame)).values()] == [
        ["2020-01-01T00:00:00"],
        "(0, 2]",
        "2020-01",
        "inf",
        None,
    ]
    counted = pd.DataFrame({"name": ["a", "b"]}, index=pd.RangeIndex(5, 9, 2, name="id"))
    counted.to_parquet(tmp_path / "counted.parquet")
    assert stored(tmp_path / "counted.parquet") == stored(counted)


def test_a_template_is_filled_from_a_frame(pd):
    frame = pd.DataFrame({"Name": ["mug", None], "Count": [3, None]})
    first, second = read_rows(frame, prompt="Describe {count} of {name}.")
    assert first.input["prompt"] == "Describe 3 of mug." and "nothing to ask" in second.error
    with pytest.raises(InvalidInput, match="no column named 'colour'"):
        list(read_rows(frame, prompt="Describe {colour}."))


def test_what_cannot_be_read_says_why(pd, pa, tmp_path):
    with pytest.raises(InvalidInput, match="more than one column named 'a'"):
        read_rows(pd.DataFrame([[1, 2]], columns=["a", "a"]))
    pa.parquet.write_table(pa.Table.from_pylist(ROWS), whole := io.BytesIO())
    for content in (whole.getvalue()[:-20], b"", b"id,name\n1,mug\n"):
        (tmp_path / "cut.parquet").write_bytes(content)
        with pytest.raises(InvalidInput, match="not a Parquet file that can be read"):
            stored(tmp_path / "cut.parquet")
    (tmp_path / "golf.csv").write_text("PAR1,PAR2\n3,4\n")
    assert len(stored(tmp_path / "golf.csv")) == 1


class Item(BaseModel):
    name: str = "nameless"
    tags: list[str] = []
    size: float | None = 9


def test_a_frame_goes_in_and_comes_out_with_its_types(redraft, pd, pa):
    def echo(item: Item) -> Item:
        return item

    redraft.include(job := Job(echo))
    frame = pd.DataFrame(ROWS).convert_dtypes().assign(mixed=[1, "one", {}])
    batch = redraft.client.submit_batch(job, frame, name="items")
    redraft.drain()
    assert [(each.key, each.output) for each in batch.results()] == [
        ("1", {"name": "Thé", "tags": ["a", "b"], "size": 1.5}),
        (str(2**53 - 1), {"name": "nameless", "tags": [], "size": None}),
        (None, {"name": "007", "tags": [], "size": 2}),
    ]
    back = batch.to_pandas()
    assert [*back.columns[:9]] == [*frame.columns, "output", "status"]
    assert back["id"].equals(frame["id"]) and [*back["redraft_tags"]] == [["a", "b"], [], []]

    assert batch.export("out.parquet") == 3
    written = pa.parquet.read_table("out.parquet")
    assert written.select([*ROWS[0]]).to_pylist() == ROWS
    assert written["mixed"].to_pylist() == ["1", "one", "{}"]
    assert written.schema.field("error").type == pa.string()
    assert written["output"][0].as_py()["tags"] == ["a", "b"]

    again = redraft.client.submit_batch(job, frame.astype(object), name="items").submitted
    assert (again.kept, again.started) == (3, 0)
