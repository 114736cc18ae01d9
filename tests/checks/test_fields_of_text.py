"""A value as fields that a person fills in."""

from enum import Enum
from typing import Literal

import pytest
from hypothesis import given, strategies as st
from pydantic import BaseModel, TypeAdapter

from redraft import InvalidInput
from redraft.checks.fields import Fields


class Colour(Enum):
    RED = "red"
    BLUE = "blue"


class Size(BaseModel):
    width: float
    unit: Literal["cm", "in"] | None = None


class Item(BaseModel):
    size: Size
    colours: list[Colour]
    parts: list[Size] = []
    inner: "Item | None" = None
    count: int = 1


def fields(kind, value=None):
    return Fields(TypeAdapter(kind).json_schema(), value)


JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.text(),
    lambda inner: (
        st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=3), inner, max_size=3)
    ),
    max_leaves=8,
)


@given(JSON, st.sampled_from([{}, Item.model_json_schema(), {"type": "string"}, {"type": "array"}]))
def test_texts_that_come_back_as_they_were_are_no_edit_whatever_the_value(value, schema):
    found = Fields(schema, value)
    assert (
        found.edited([each.text.replace("\r\n", "\n").replace("\n", "\r\n") for each in found])
        is None
    )


def test_a_nested_type_has_a_field_for_each_part_and_only_what_was_changed_changes():
    value = {
        "size": {"width": 1.0, "unit": "cm"},
        "colours": ["red"],
        "parts": [{"width": 2}],
        "inner": None,
        "count": 1,
    }
    found = fields(Item, value)
    assert [(each.name, each.kind) for each in found] == [
        ("size.width", "number"),
        ("size.unit", "choice"),
        ("colours", "choices"),
        ("parts.1.width", "number"),
        ("parts.1.unit", "choice"),
        ("inner", "json"),
        ("count", "integer"),
    ]
    edited = found.edited([".5", "", "red\nBlue", "2", "in", "", ""])
    assert edited == {
        "size": {"width": 0.5, "unit": None},
        "colours": ["red", "blue"],
        "parts": [{"width": 2, "unit": "in"}],
        "inner": None,
    }


@pytest.mark.parametrize(
    ("kind", "text", "meant"),
    [
        (bool, "No", False),
        (Literal[1, 2], "2", 2),
        (str, "42", "42"),
        (Literal["a", "b"] | str, "c", "c"),
        (tuple[int, str], '[1, "a"]', [1, "a"]),
        (int | None, " ", None),
        (list[str], "a, b\nc", ["a, b", "c"]),
        (list[int], "[1, 2]", [1, 2]),
        (dict[str, int], '{"a": 1}', {"a": 1}),
    ],
)
def test_an_answer_is_read_by_its_type(kind, text, meant):
    assert fields(kind).filled([text]) == meant


@pytest.mark.parametrize(
    ("texts", "says"),
    [(["1,5", ""], "'width' must be a number"), (["1", "m"], "'unit' must be one of cm, in")],
)
def test_a_text_that_means_nothing_names_its_field(texts, says):
    with pytest.raises(InvalidInput, match=says):
        fields(Size).filled(texts)


def test_an_answers_defaults_are_shown_and_stand_unless_they_are_changed():
    class Order(BaseModel):
        boxes: int | None = 5
        tags: list[str] = ["x"]

    found = fields(Order)
    assert [each.text for each in found] == ["5", "x"]
    assert (found.filled(["5", "x"]), found.filled(["", "x"])) == ({}, {"boxes": None})
