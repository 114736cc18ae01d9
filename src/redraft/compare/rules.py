"""Whether a draft is the known answer, and whether one candidate is really ahead of another."""

from __future__ import annotations

import math
from decimal import Decimal, InvalidOperation
from statistics import NormalDist
from typing import Any

from redraft.checks.choices import folded
from redraft.core.text import as_list, as_object, as_text, loose_name

SIGNIFICANCE = 0.05
_POWER, _EXACT_UP_TO = 0.8, 2000


def answer_in(draft: Any, column: str, gold: Any) -> Any:
    """The part of a draft to hold against the gold: of an object, the field like its column, or the only one."""
    value = as_object(draft)
    if not isinstance(value, dict) or isinstance(as_object(gold), dict):
        return draft
    named = [each for name, each in value.items() if loose_name(name) == loose_name(column)]
    fields = named or [*value.values()]
    return fields[0] if len(fields) == 1 else draft


def is_right(answer: Any, gold: Any) -> bool:
    """Case, space, quotes, a closing full stop, the spelling of a number and a list's order do not count."""
    if isinstance(as_object(answer), list):
        gold = as_list(gold)
    return answer is not None and _plain(answer) == _plain(gold)


def _plain(value: Any) -> Any:
    if isinstance(as_object(value), dict | list):
        value = as_object(value)
    if isinstance(value, dict):
        return {loose_name(name): _plain(each) for name, each in value.items()}
    if isinstance(value, list):
        return sorted(map(_plain, value), key=repr)
    text = folded(as_text(value))
    is_a_code = text.startswith("0") and text[1:2].isdigit()
    try:
        number = Decimal(text)
    except InvalidOperation:
        return text
    if number.is_finite() and abs(number.adjusted()) < 25 and not is_a_code:
        return number.normalize()
    return text


def p_value(wins: int, losses: int) -> float:
    """McNemar's two-sided test, from the rows on which just one of two candidates succeeded."""
    rows = wins + losses
    if rows > _EXACT_UP_TO:
        return min(1, 2 * NormalDist().cdf(-(abs(wins - losses) - 1) / math.sqrt(rows)))
    tail: float = sum(math.comb(rows, k) for k in range(min(wins, losses) + 1)) / 2**rows
    return min(1, 2 * tail)


def more_rows(wins: int, losses: int, rows: int) -> int | None:
    """How many more rows would show the present gap four times in five, by Connor's formula.

    None if there is no gap.
    """
    if wins == losses:
        return None
    differing, gap, normal = (wins + losses) / rows, abs(wins - losses) / rows, NormalDist()
    spread = normal.inv_cdf(1 - SIGNIFICANCE / 2) * math.sqrt(differing)
    spread += normal.inv_cdf(_POWER) * math.sqrt(max(0, differing - gap**2))
    needed = math.ceil((spread / gap) ** 2)
    # For a few rows the formula is too hopeful.
    while p_value(round(wins * needed / rows), round(losses * needed / rows)) >= SIGNIFICANCE:
        needed += max(1, needed // 20)
    return max(1, needed - rows)
