import json

import pytest

from redraft.examples.copying import check_not_copied
from redraft.examples.rules import Example
from redraft.llm.replies import UnusableReply
from redraft.llm.request import Message

LAMP = "Describe this product.\nName: Fjallbo lamp\nSpecs: Brass, 45 cm, 3 bulbs, model X200"
POT = "Describe this product.\nName: Kessa pot\nSpecs: Steel, 2 litres"
TEXT = "Fjallbo is a warm brass lamp that stands 45 cm tall. Perfect for long evenings at home."
LABELS = {"sentiment": "negative", "topic": "billing", "urgency": "high", "team": "accounts"}
PATH = "Home > Kitchen > Pots and Pans"
LONG = " ".join(f"word{letter}{other}" for letter in "abcde" for other in "abcdefgh")


def fault(draft, own=POT, asked=LAMP, answer=TEXT):
    example = Example(id="s1", asked=(Message("user", asked),), answer=answer)
    try:
        check_not_copied(draft, own, [example])
    except UnusableReply as unusable:
        assert unusable.flaw == "copied"
        return str(unusable)
    return None


@pytest.mark.parametrize(
    ("draft", "given"),
    [
        (TEXT, {}),
        (TEXT.upper().replace(".", "!"), {}),
        (f"{LONG} indeed", {"answer": LONG}),
        (
            {"title": "Warm light for long evenings"},
            {"answer": '{"title": "Warm light for long evenings"}'},
        ),
        ("brass lamp", {"answer": "Brass lamp"}),
        (
            "Why did the hen cross?",
            {"own": "A joke", "asked": "A joke", "answer": "Why did the hen cross?"},
        ),
        ("这是一盏温暖的黄铜灯", {"answer": "这是一盏温暖的黄铜灯。"}),
    ],
)
def test_a_copy_is_turned_away(draft, given):
    assert "copy" in fault(draft, **given)


@pytest.mark.parametrize(
    ("draft", "taken"),
    [
        ("Fjallbo is a steel pot for 2 litres of soup.", "Fjallbo"),
        ("Like the Fjallbo's, its steel is bright.", "Fjallbo"),
        ("Kessa is a steel pot that is 45 cm wide.", "45"),
        ("Kessa is a steel pot, and comes with 3 bulbs.", "3"),
        ("The X200 by Kessa is a steel pot.", "X200"),
        ({"title": "Kessa", "tags": ["pot", "by Fjallbo"]}, "Fjallbo"),
        ("Der Fjallbo ist ein Topf aus Stahl und fasst 2 Liter.", "Fjallbo"),
    ],
)
def test_a_name_or_a_number_of_the_other_row_is_named(draft, taken):
    assert f'"{taken}"' in fault(draft)


@pytest.mark.parametrize("taken", ["ann@example.org", "https://example.org/lamp", "2024-03-12"])
def test_so_is_its_address_its_link_or_its_date(taken):
    assert f'"{taken}"' in fault(f"For the pot, see {taken}.", asked=f"{LAMP}\nsee {taken}")


@pytest.mark.parametrize(
    ("draft", "given"),
    [
        ("Kessa is a warm steel pot that holds 2 litres. Perfect for long evenings at home.", {}),
        ("Kessa feeds 3 people, and lasts 10 years.", {}),
        ("Brass would dull, but Kessa is of steel.", {}),
        ("Kessa is a pot by Norvik.", {"answer": "Fjallbo is a lamp by Norvik."}),
        ("Fjallbo and Kessa are 45 cm wide.", {"own": POT + ", 45 cm, like FJALLBO"}),
        (f"Kessa {LONG}", {"answer": f"Fjallbo {LONG}"}),
        ("very positive", {"own": "negative or very positive? Great!", "answer": "very positive"}),
        (LABELS, {"asked": "My billing is wrong", "answer": json.dumps(LABELS)}),
        (PATH, {"asked": "File this frying pan for the kitchen", "answer": PATH}),
        ("It is due on 2024-03-05.", {"own": "Due March 5, 2024", "asked": "Due 2024-03-12"}),
        ("45", {"own": "9 times 5?", "asked": "40 plus 5?", "answer": "45"}),
        ("40", {"own": "8 times 5?", "asked": "40 plus 5?", "answer": "45"}),
        (
            "Löschen",
            {"own": "In German: Remove", "asked": "In German: Delete", "answer": "Löschen"},
        ),
        (
            f"{LONG} Ordner",
            {"own": "In German: x folder", "asked": "In German: x file", "answer": f"{LONG} Datei"},
        ),
        (
            "Der Topf ist ideal für die Küche.",
            {"asked": "Beschreibe eine Lampe für die Küche", "answer": "Ein Licht für die Küche."},
        ),
        (
            "Please restart the router.",
            {"asked": "Ticket: Please help me with my bill", "answer": "Please look at page two."},
        ),
    ],
)
def test_a_shared_build_a_label_and_a_chance_likeness_are_no_copy(draft, given):
    assert fault(draft, **given) is None
