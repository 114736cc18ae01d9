"""Ready-made checks on a draft. Each is a gate with feedback that names what is wrong."""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from typing import Any

import regex as regex_module
from pydantic_core import to_jsonable_python

from redraft.builtin.judge import judge
from redraft.builtin.terms import count_words, occurs
from redraft.jobs.scorer import Scorer
from redraft.jobs.values import json_in
from redraft.session.checks import CheckSpec
from redraft.session.schemas import PATTERN_SECONDS, schema_problems
from redraft.session.score import Score
from redraft.session.text import as_text


class Checks(CheckSpec):
    """What a draft must satisfy. `rubric` and `requirements` add a model judge."""

    def scorers(self) -> list[Scorer]:
        """A gate for each check that is set, and the judge if there is a rubric or a requirement."""
        gates = {f"contains:{term}": _contains(term) for term in self.contains}
        gates |= {f"excludes:{term}": _excludes(term) for term in self.excludes}
        if self.min_words is not None:
            gates["min_words"] = _at_least(self.min_words)
        if self.max_words is not None:
            gates["max_words"] = _at_most(self.max_words)
        scorers = [_gate(name, check) for name, check in gates.items()]
        if self.regex is not None:
            scorers.append(_gate("regex", _matches(self.regex), slow=True))
        if self.json_schema is not None:
            scorers.append(_gate("json_schema", _fits(self.json_schema), slow=True))
        if self.rubric or self.requirements:
            scorers.append(Scorer("judge", judge(self.rubric, self.requirements)))
        return scorers


Check = Callable[[str], str | None]
"""Gives the feedback, or None if the text is fine."""


def _gate(name: str, check: Check, *, slow: bool = False) -> Scorer:
    async def gate(input: Any, draft: Any, ctx: Any) -> Score:
        text = as_text(to_jsonable_python(draft))
        if name != "json_schema" and not isinstance(draft, str):
            text = _prose(to_jsonable_python(draft))
        problem = await asyncio.to_thread(check, text) if slow else check(text)
        return Score(problem is None, problem)

    return Scorer(name, gate, gate=True, free=True)


def _prose(value: Any) -> str:
    """The text in a structured draft, without its field names."""
    if isinstance(value, dict | list):
        return "\n".join(map(_prose, value.values() if isinstance(value, dict) else value))
    return as_text(value)


def _contains(term: str) -> Check:
    return lambda text: None if occurs(term, text, whole=False) else f'Use the word "{term}".'


def _excludes(term: str) -> Check:
    return lambda text: f'Do not use "{term}".' if occurs(term, text, whole=True) else None


def _at_least(least: int) -> Check:
    def check(text: str) -> str | None:
        words = count_words(text)
        return f"Write at least {least} words; that was {words}." if words < least else None

    return check


def _at_most(most: int) -> Check:
    def check(text: str) -> str | None:
        words = count_words(text)
        return f"Write at most {most} words; that was {words}." if words > most else None

    return check


def _matches(pattern: str) -> Check:
    def check(text: str) -> str | None:
        try:
            found = regex_module.search(pattern, text, timeout=PATTERN_SECONDS, concurrent=True)
        except TimeoutError:
            return f"Matching the regular expression {pattern} took too long on this text."
        return None if found else f"The text must match the regular expression {pattern}"

    return check


def _fits(schema: dict[str, Any]) -> Check:
    def check(text: str) -> str | None:
        try:
            problems = schema_problems(json_in(text), schema)
        except ValueError as error:
            return f"Reply with JSON only. That was not valid JSON: {error}."
        return (
            f"The JSON does not fit its schema: {'; '.join(problems[:10])}." if problems else None
        )

    return check
