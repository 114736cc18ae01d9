import asyncio

import pytest
from hypothesis import given, strategies as st
from pydantic import BaseModel, ValidationError

from redraft import Checks
from redraft.checks.prose import count_words, occurs, words_of


def feedback(draft, **checks):
    scores = [asyncio.run(scorer.score(None, draft, None)) for scorer in Checks(**checks).scorers()]
    assert all((score.value == 1) == (score.feedback is None) for score in scores)
    return " ".join(score.feedback for score in scores if score.feedback)


@pytest.mark.parametrize(
    ("draft", "checks", "holds"),
    [
        ("<p>risk&nbsp;<i>free</i></p>", {"excludes": ["risk free"]}, False),
        ("<p>ch<b>eap</b></p>", {"excludes": ["cheap"]}, False),
        ('<img src="a.png" alt="cheap bell">', {"excludes": ["cheap"]}, False),
        ("<p>Loud</p><script>go()</script>", {"excludes": ["<script"]}, False),
        ("<strong>Loud</strong>", {"excludes": ["strong"]}, True),
        ("<strong>Loud</strong>", {"contains": ["strong"]}, False),
        ("<p>Loud</p><!-- USB -->", {"contains": ["USB"]}, False),
        ("Black &amp; Decker", {"contains": ["Black & Decker"], "max_words": 2}, True),
        ('<a href="https://a.example/x">Shop</a>', {"contains": ["https://a.example/x"]}, True),
        ('<p class="a b c">One</p><p>two</p>', {"min_words": 2, "max_words": 2}, True),
        ("<h2>It&#8217;s 5 kg</h2>", {"numbers_from": "5 kg", "max_chars": 9}, True),
        ("It weighs 2 kg.", {"numbers_from": "<h2>5 kg</h2>"}, False),
        ("<h2>Pros</h2><ul><li><b>a</b></li><li>b</li></ul>", {"items": 2}, True),
        ("<p>Loud</p>", {"regex": "^<p>"}, True),
        ("Use List<b> if a < b and c > d", {"min_words": 8}, True),
        ("1 200,50 €", {"numbers_from": "$1,200.50"}, True),
        ("1\u202f200\u202f000 W", {"numbers_from": "1200000"}, True),
        ("1,200 W", {"numbers_from": "1 200 W"}, True),
        ("2 1 200 W motors", {"numbers_from": "2 of 1200 W"}, True),
        ("1 300 W", {"numbers_from": "1,200 W"}, False),
        ("1\u00a0200 W", {"numbers_from": "1 year, 200 W"}, False),
        ("   ", {"min_chars": 1}, False),
    ],
)
def test_checks_read_what_a_reader_sees(draft, checks, holds):
    assert (feedback(draft, **checks) == "") is holds


@pytest.mark.parametrize(
    ("term", "text", "starts_a_word", "is_a_word"),
    [
        ("throw", "He throws it.", True, False),
        ("throw", "They overthrow it.", False, False),
        ("cat", "_CAT_, he said", True, True),
        ("café", "CAFE\u0301!", True, True),
        ("cafe", "café", False, False),
        ("straße", "STRASSE", True, True),
        ("ice cream", "Ice\ncream", True, True),
        ("don't", "Don’t", True, True),
        (",", "a,b", True, True),
        ("c++", "in C++17", True, True),
        ("a.b", "axb", False, False),
        ("猫", "我的猫很好", True, True),
        ("python", "我用Python写", True, True),
        ("แมว", "ฉันรักแมวมาก", True, True),
        ("कम", "कमी", True, False),
        ("best-in-class", "A best‑in‑class kettle.", True, True),
        ("eco-friendly", "Eco friendly", True, True),
        ("eco-friendly", "ecofriendly", True, True),
        ("eco friendly", "eco-friendly", True, True),
        ("risk free", "A **risk** free kettle.", True, True),
        ("risk free", "_risk_ `free`", True, True),
        ("risk free", "no risk\n- free returns", False, False),
        ("unbeatable", "un\u00adbeat**able**", True, True),
        ("Brewo", "Any Brewo™ kettle.", True, True),
        ("Brewo®", "Any Brewo kettle.", False, False),
        ("™", "Brewo™", True, True),
        ("**", "plain", False, False),
        ("indirim", "İndirim bugün başladı.", True, True),
        ("ılık", "ILIK su", True, True),
        ("sık", "sik", False, False),
        ("In", "it is in", True, True),
        ("50", "It holds 500 ml.", False, False),
        ("50", "50.5 or 1,50", False, False),
        ("50", "It costs 50.00.", True, True),
        ("5", "Sizes 4,5,6", True, True),
        ("20", "10*20 cm", True, True),
        ("cheap", "Very*cheap*kettle", True, True),
        ("299", "1,299", False, False),
        ("350 ml", "350ml", True, True),
        ("350ml", "350 ml", True, True),
        ("1-2", "12 or 1 2", False, False),
    ],
)
def test_terms_ignore_case_and_form_and_respect_word_starts(term, text, starts_a_word, is_a_word):
    assert feedback(text, contains=[term]) == ("" if starts_a_word else f'Use the word "{term}".')
    assert feedback(text, excludes=[term]) == (f'Do not use "{term}".' if is_a_word else "")


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("", 0),
        ("It's a well-known fact - really.", 5),
        ("one—two", 2),
        ("我爱 you", 3),
        ("# 3.5 *", 1),
    ],
)
def test_words_are_counted_as_a_reader_would(text, words):
    assert count_words(text) == words


def test_word_limits_are_inclusive_and_say_the_count():
    assert feedback("a b c", min_words=3, max_words=3) == ""
    assert feedback("a b c", max_words=2) == "Write at most 2 words; that was 3."
    assert feedback("a b c", min_words=4) == "Write at least 4 words; that was 3."


@pytest.mark.parametrize(
    ("cell", "terms"), [("a, b", ["a", "b"]), ('["a, b", 7]', ["a, b", "7"]), ("", []), (None, [])]
)
def test_a_list_in_a_cell_is_comma_separated_or_json(cell, terms):
    assert Checks(contains=cell).contains == terms


def test_a_pattern_matches_anywhere_and_in_bounded_time():
    assert feedback("code 42", regex=r"\d+") == ""
    assert "must match" in feedback("none", regex=r"\d+")
    assert "took too long" in feedback("a" * 60 + "!", regex=r"^(a|a)+\1$")
    assert "took too long" in feedback(f'"{"a" * 60}!"', json_schema={"pattern": r"^(a|a)+\1$"})


def test_json_must_fit_its_schema_and_the_feedback_says_where():
    schema = {
        "properties": {"n": {"$ref": "#/$defs/n"}},
        "required": ["n"],
        "$defs": {"n": {"type": "integer"}},
    }
    assert feedback('```json\n{"n": 1}\n```', json_schema=schema) == ""
    assert "$.n: 'x' is not of type 'integer'" in feedback('{"n": "x"}', json_schema=schema)
    assert "not valid JSON" in feedback('{"n": NaN}', json_schema=schema)
    assert "not valid JSON" in feedback("anything", json_schema={})


def test_checks_on_a_typed_draft_read_its_text_and_not_its_field_names():
    class Post(BaseModel):
        title: str

    assert (
        feedback(
            Post(title="a cat"),
            contains=["cat"],
            excludes=["title"],
            max_words=2,
            json_schema={"required": ["title"]},
        )
        == ""
    )


@pytest.mark.parametrize(
    ("checks", "cause"),
    [
        ({"regex": "("}, "regular expression"),
        ({"json_schema": {"type": "text"}}, "not a valid JSON Schema"),
        ({"json_schema": {"$schema": 7}}, "not a valid JSON Schema"),
        ({"json_schema": {"items": {"$ref": "other.json"}}}, "remote reference"),
        ({"json_schema": {"$ref": "#/$defs/missing"}}, "points at nothing"),
        ({"min_words": 5, "max_words": 4}, "no draft can pass"),
        ({"contains": [" "]}, "contains"),
        ({"contain": ["a"]}, "contain"),
    ],
)
def test_checks_that_cannot_work_are_refused(checks, cause):
    with pytest.raises(ValidationError, match=cause):
        Checks(**checks)


@pytest.mark.parametrize(
    ("format", "right", "wrong"),
    [
        ("date-time", "2030-01-31T06:00:00Z", "next week"),
        ("date", "2030-01-31", "soon"),
        ("uri", "https://example.com/a", "our shop"),
        ("iri", "https://example.com/é", "our shop"),
        ("duration", "P3D", "three days"),
        ("hostname", "example.com", "no host"),
    ],
)
def test_a_schemas_formats_are_checked(format, right, wrong):
    schema = {"properties": {"at": {"type": "string", "format": format}}}
    assert feedback(f'{{"at": "{right}"}}', json_schema=schema) == ""
    assert f"is not a '{format}'" in feedback(f'{{"at": "{wrong}"}}', json_schema=schema)


def test_with_a_schema_terms_read_the_decoded_values():
    draft = '{"title": "Kettle.\\nCheap caf\\u00e9"}'
    checks = {"contains": "café", "excludes": "cheap, title", "json_schema": {}}
    assert feedback(draft, **checks) == 'Do not use "cheap".'


@pytest.mark.parametrize(
    ("draft", "invented"),
    [
        ("1,200 W, 1.7 l and 40 cm²", ""),
        ("1200W and 1,7 l", ""),
        ("1. Strong\n2. Big", ""),
        ("120 W for 2 years", "120, 2"),
        ("7 l", "7"),
    ],
)
def test_each_number_must_come_from_the_source(draft, invented):
    said = feedback(draft, numbers_from="1,200 W; 1.70 litres; 40cm")
    assert said.partition(". Use")[0].removeprefix("Leave out ") == invented


def test_characters_and_items_are_counted_as_a_reader_would():
    assert feedback("cafe\u0301", min_chars=4, max_chars=4) == ""
    assert feedback("Three things:\n- a\n- b\n\n- c", items=3) == ""
    assert feedback("a\nb", items=3) == "Give a list of exactly 3 items; that was 2."


@given(st.text(st.sampled_from("aI1 ,.*_-\n\t\x1c") | st.characters(max_codepoint=127)))
def test_ascii_text_is_read_as_any_other_is(text):
    other = f"{text} …"
    assert (count_words(text), words_of(text)) == (count_words(other), words_of(other))
    for term in ("a", "i", "1", "a-i"):
        assert occurs(term, text, whole=True) == occurs(term, other, whole=True)
