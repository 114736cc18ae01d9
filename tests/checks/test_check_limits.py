"""No pattern or schema can stall a check, or use up the memory."""

import re

import jsonschema
import pytest

from redraft import Checks
from redraft.checks import schemas as schema_limits
from redraft.checks.patterns import TooSlow, search
from redraft.checks.schemas import check_schema, schema_problems
from tests.support.capped import run_capped

BACKTRACKS, TRAP = r"^(\w+\s?)+$", "a" * 60 + "!"
HUGE = "(?:(?:a{1000}){1000}){1000}"
DRAFT_2019 = "https://json-schema.org/draft/2019-09/schema"


def doubling(step, depth=60):
    refs = [{"$ref": f"#/$defs/{n + 1}"} for n in range(depth)]
    defs = {str(n): {"allOf": [step(ref), step(ref)]} for n, ref in enumerate(refs)}
    return {"$ref": "#/$defs/0", "$defs": defs | {str(depth): {}}}


@pytest.mark.parametrize(
    "checks",
    [
        {"regex": HUGE},
        {"regex": "(?x)#[\n(?:a{1 000 000}){1 000}#]"},
        {"regex": "(?:" * 40 + "a" + ")+" * 40},
        {"json_schema": {"properties": {"a": {"pattern": HUGE}}}},
        {"json_schema": {"patternProperties": {HUGE: {}}}},
    ],
)
def test_a_pattern_that_would_fill_the_memory_is_refused(checks):
    with pytest.raises(ValueError, match="more than 64 MB or 2 s to compile"):
        Checks(**checks)


def test_such_a_pattern_is_refused_under_a_cap_on_memory_too():
    checks = f"redraft.Checks.model_validate({{'regex': {HUGE!r}}})"
    assert "64 MB" in run_capped(checks, megabytes=1000)


def test_many_counts_that_are_not_nested_are_fine():
    pattern = r"^[\da-f]{8}(-[\da-f]{4}){3}-[\da-f]{12} \d{4}-\d{2}-\d{2} .{200,5000}$"
    assert search(
        Checks(regex=pattern).regex, f"{'a' * 8}{'-bbbb' * 3}-{'c' * 12} 2030-01-02 {'x' * 200}"
    )


@pytest.mark.parametrize("pattern", ["^(a|aa)+$", "(?R)?b|(?R)c"])
def test_a_match_that_would_never_end_is_given_up(pattern):
    with pytest.raises(TooSlow):
        search(pattern, TRAP)


@pytest.mark.parametrize(
    "rest",
    [
        {"additionalProperties": False},
        {"unevaluatedProperties": False},
        {"$schema": DRAFT_2019, "unevaluatedProperties": False},
    ],
)
def test_a_pattern_for_names_cannot_freeze_a_check(rest):
    schema = check_schema(rest | {"patternProperties": {BACKTRACKS: {"type": "string"}}})
    assert schema_problems({"two words": "a"}, schema) == []
    assert schema_problems({"two words": 1}, schema)[0].endswith("1 is not of type 'string'")
    assert TRAP in schema_problems({TRAP: "a"}, schema)[0]


@pytest.mark.parametrize(
    "schema", [doubling(lambda ref: ref), {"$ref": "#"}, {"anyOf": [{"not": {"$ref": "#"}}]}]
)
def test_references_that_double_or_circle_are_refused(schema):
    with pytest.raises(ValueError, match="more than 20,000 schemas to one value, or leads back"):
        check_schema(schema)


@pytest.mark.parametrize("dialect", [{}, {"$schema": DRAFT_2019}])
def test_a_schema_that_doubles_with_the_values_depth_runs_out_of_time(monkeypatch, dialect):
    monkeypatch.setattr(schema_limits, "SCHEMA_SECONDS", 0.2)
    schema = check_schema(dialect | {"allOf": [{"items": {"$ref": "#"}}] * 2})
    value = []
    for _ in range(50):
        value = [value]
    assert schema_problems(value, schema) == ["checking it against the schema took more than 0.2 s"]
    assert schema_problems([[[]]], schema) == []


@pytest.mark.parametrize(
    ("items", "unique"),
    [
        ([{"n": n} for n in range(50_000)], True),
        ([1, True, [0], [False], {}, []], True),
        ([1, 1.0], False),
        ([{"a": 1, "b": [2]}, {"b": [2], "a": 1}], False),
    ],
)
def test_unique_items_are_told_without_comparing_every_pair(items, unique):
    assert (not schema_problems(items, {"uniqueItems": True})) == unique


def test_other_users_of_jsonschema_still_get_pythons_own_patterns():
    assert schema_problems("é", {"pattern": r"\p{L}"}) == []
    with pytest.raises(re.error):
        jsonschema.Draft202012Validator({"pattern": r"\p{L}"}).is_valid("é")
