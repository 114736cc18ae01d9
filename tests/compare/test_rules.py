import random

import pytest

from redraft.compare.rules import answer_in, is_right, more_rows, p_value


@pytest.mark.parametrize(
    ("draft", "gold", "expected"),
    [
        ("Billing.", " billing ", True),
        ('"Straße"', "STRASSE", True),
        ("20.0", 20, True),
        (True, "TRUE", True),
        ('["b", "a"]', "a, b", True),
        ({"Label": "bug", "why": "it crashes"}, "bug", True),
        ({"kind": "bug"}, "bug", True),
        ('{"a": 1, "b": "X"}', '{"b": "x", "a": 1.0}', True),
        ("007", "7", False),
        ("not billing", "billing", False),
        ("1e999999999", "nan", False),
        (None, "", False),
    ],
)
def test_a_known_answer_is_matched_however_it_was_typed(draft, gold, expected):
    assert is_right(answer_in(draft, "label", gold), gold) is expected


def test_the_paired_test_is_exact_and_agrees_with_its_approximation():
    assert p_value(0, 0) == 1
    assert p_value(6, 0) == p_value(0, 6) == 2 / 64
    assert p_value(9, 1) == 22 / 1024
    assert p_value(1050, 950) == pytest.approx(p_value(1050, 951), abs=0.003)


@pytest.mark.parametrize(("wins", "losses", "rows"), [(8, 3, 50), (3, 0, 20), (30, 20, 100)])
def test_the_rows_that_it_asks_for_mostly_show_a_real_gap(wins, losses, rows):
    luck, total, shown = random.Random(1), rows + more_rows(wins, losses, rows), 0
    for _ in range(200):
        drawn = luck.choices("wl-", [wins, losses, rows - wins - losses], k=total)
        shown += p_value(drawn.count("w"), drawn.count("l")) < 0.05
    assert 130 < shown < 185
