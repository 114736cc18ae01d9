"""Reads a judge's verdict, however untidy, and refuses one whose meaning is in doubt."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Any

from redraft.llm.json_text import json_in
from redraft.llm.replies import UnusableReply
from redraft.session.limits import MAX_TEXT
from redraft.session.score import Score
from redraft.session.text import as_text

GRADES = {
    "unusable": (0.0, 0.0, 0.2),
    "poor": (0.1, 0.3, 0.5),
    "fair": (0.4, 0.6, 0.79),
    "good": (0.7, 0.8, 0.95),
    "excellent": (0.85, 1.0, 1.0),
}
"""Each grade with its lowest, its usual and its highest score.

A word cannot be mistaken for a number on a rubric's own scale, so it overrules a score that
is too high for it.
"""
_OWN_SCALE = re.compile(
    r"\b(?:[01]|one|zero)\b.{1,60}?\b(?:[3-9]|10|100|three|four|five|seven|ten)\b"
    r"|(?:out of|/) ?\d|\b(?:\d{1,3}|five|ten)[- ](?:point|star)|\bscale\b",
    re.IGNORECASE | re.DOTALL,
)
_SECOND_THOUGHTS = re.compile(
    r"\b(?:wait|withdraw|actually|correction|second thought|scratch that|final)\b", re.IGNORECASE
)
_FRACTION = re.compile(r"(\d+(?:[.,]\d+)?)\s*(?:(%)|(?:/|out of)\s*([1-9]\d*))?")
_YES_NO = {"true": True, "yes": True, "met": True, "pass": True, "1": True}
_YES_NO |= {
    "false": False,
    "no": False,
    "not met": False,
    "unmet": False,
    "fail": False,
    "0": False,
}
_NO_ISSUE = {"", "none", "n/a", "no issues"}


class _Unclear(ValueError):
    """The message tells the judge what was wrong."""


def verdict_schema(requirements: int) -> dict[str, Any]:
    """The JSON Schema of a verdict on this many requirements."""

    def record(**properties: Any) -> dict[str, Any]:
        return {
            "type": "object",
            "properties": properties,
            "required": [*properties],
            "additionalProperties": False,
        }

    each = record(number={"type": "integer"}, met={"type": "boolean"})
    return record(
        issues={"type": "array", "items": {"type": "string"}},
        **({"requirements": {"type": "array", "items": each}} if requirements else {}),
        grade={"type": "string", "enum": [*GRADES]},
        score={"type": "number", "minimum": 0, "maximum": 1},
    )


def read_verdict(reply: str, requirements: Sequence[str], rubric: str) -> Score:
    """The score in a judge's reply. Raises `UnusableReply`, which says what to tell the judge."""
    try:
        verdict = _fields(reply)
        issues = _issues(verdict.get("issues"))
        met = _met(verdict.get("requirements"), requirements)
        score = _score(verdict, issues, rubric)
        if requirements and not met and issues and score >= GRADES["good"][1]:
            raise _Unclear("It lists issues, but does not say whether each requirement is met.")
    except _Unclear as unclear:
        raise UnusableReply("malformed", str(unclear), reply) from None
    missed = [f"This requirement is not met: {each}" for each, held in met.items() if not held]
    if missed:
        score = min(score, (1 - len(missed) / len(met)) / 2)
    details = {"issues": issues} | ({"requirements": met} if met else {})
    return Score(score, "\n".join([*missed, *issues]) or None, details)


def _fields(reply: str) -> dict[str, Any]:
    if not reply:
        raise _Unclear("It was empty.")
    try:
        value = json_in(reply)
    except ValueError as error:
        raise _Unclear(f"It is not valid JSON: {error}.") from None
    if "}" in reply and _SECOND_THOUGHTS.search(reply.rpartition("}")[2]):
        raise _Unclear("The text after it seems to take it back.")
    while isinstance(value, dict | list) and len(value) == 1:  # such as {"verdict": {...}}
        (inner,) = value.values() if isinstance(value, dict) else value
        if not isinstance(inner, dict):
            break
        value = inner
    if not isinstance(value, dict):
        raise _Unclear("It must be one JSON object.")
    return {name.strip().lower(): each for name, each in value.items()}


def _issues(given: Any) -> list[str]:
    items = given if isinstance(given, list) else [given]
    texts = (
        " ".join(map(as_text, each.values())) if isinstance(each, dict) else as_text(each)
        for each in items
    )
    return [text.strip() for text in texts if text.strip(" .").lower() not in _NO_ISSUE]


def _met(given: Any, requirements: Sequence[str]) -> dict[str, bool]:
    """Whether each requirement is met. Nothing, if the judge spoke of none."""
    if not requirements or not given:
        return {}
    answers: dict[str, bool | None] = {}
    entries = (
        given.items()
        if isinstance(given, dict)
        else enumerate(given if isinstance(given, list) else [], 1)
    )
    for which, answer in entries:
        if isinstance(answer, dict):
            which, answer = (
                answer.get("number", answer.get("requirement", which)),
                answer.get("met"),
            )
        answers[str(which)] = _YES_NO.get(str(answer).strip().lower())
    first = 0 if "0" in answers else 1
    met = {}
    for number, requirement in enumerate(requirements, first):
        if (held := answers.get(str(number), answers.get(requirement))) is None:
            raise _Unclear(f"It does not say whether requirement {number + 1 - first} is met.")
        met[requirement] = held
    return met


def _score(verdict: dict[str, Any], issues: Sequence[str], rubric: str) -> float:
    score, has_scale = _number(verdict.get("score"))
    grade = as_text(verdict.get("grade")).strip(" .*_").lower()
    ask = f"Give a grade ({', '.join(GRADES)}) and a score from 0 to 1."
    if grade in GRADES:
        lowest, usual, highest = GRADES[grade]
        if score is not None and score < lowest:
            raise _Unclear(f"The score {score:g} is too low for the grade '{grade}'. {ask}")
        return score if score is not None and score <= highest else usual
    if grade:
        raise _Unclear(f"'{grade[:40]}' is not one of the grades. {ask}")
    if score is None:
        raise _Unclear(f"It has no grade and no score. {ask}")
    if not 0 <= score <= 1:
        raise _Unclear(f"The score {score:g} is not from 0 to 1. {ask}")
    if score == 1 and not has_scale and (issues or _OWN_SCALE.search(rubric[:MAX_TEXT])):
        raise _Unclear(
            f"A score of 1 means that nothing is left to change, whatever the rubric says. {ask}"
        )
    return score


def _number(given: Any) -> tuple[float | None, bool]:
    """A score, and whether it came with its scale, as "4/5" or "80%" does."""
    if type(given) in (int, float):
        return given, False
    if not isinstance(given, str) or not (found := _FRACTION.fullmatch(given.strip())):
        return None, False
    scale = 100 if found[2] else int(found[3] or 0)
    return float(found[1].replace(",", ".")) / (scale or 1), bool(scale)
