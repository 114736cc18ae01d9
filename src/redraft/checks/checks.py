"""`Checks`: ready-made scorers for a draft and for its fields, with feedback that names the fault."""

from __future__ import annotations

import asyncio
import json
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, Self

import regex
from pydantic import model_validator
from pydantic_core import to_jsonable_python

from redraft.checks.choices import chosen
from redraft.checks.gates import Gate, gates_of, prose
from redraft.checks.judge import judge, judge_rule, requirements_of
from redraft.checks.prose import list_items, list_marks_removed
from redraft.checks.schemas import problems_by_field
from redraft.checks.scorer import UNIQUE, Scorer, Uniqueness
from redraft.checks.similarity import hashing_id
from redraft.checks.spec import CheckSpec
from redraft.core.score import FieldsScore, Score
from redraft.core.text import as_text, loose_name
from redraft.llm.json_replies import json_in, schema_rule
from redraft.llm.replies import UnusableReply
from redraft.llm.request import Message

_NOT_JSON = "Reply with JSON only. That was not valid JSON: {}."
_BE_UNIQUE = "Be specific, and avoid stock phrases."
_EACH_ITEM = " (each item)"
Path = tuple[str, ...]
"""The names that lead to a field. The draft itself has none."""
Faults = list[tuple[str | None, str]]
"""Lines of feedback, each with the top-level field that is to blame, if one is."""


class Checks(CheckSpec):
    """What a draft must satisfy. `rubric` and `requirements` add a model judge.

    `fields` gives each field of a typed draft checks of its own. `guards` removes what a model
    says around the text, and turns away a reply that is no answer, such as a refusal.
    """

    @model_validator(mode="after")
    def _is_filled_in(self) -> Self:
        for _, checks in _each(self):
            if checks.numbers_from and regex.fullmatch(r"\{[\w .]+\}", checks.numbers_from):
                raise ValueError(
                    "numbers_from takes the text itself, not a placeholder. In Python, write "
                    "job.check(lambda input: Checks(numbers_from=input.specs))"
                )
        return self

    def scorers(self) -> list[Scorer]:
        """A gate for each check that is set, and a judge for each rubric or list of requirements."""
        scorers = []
        for path, checks in _each(self):
            prefix = "".join(f"{name}." for name in path)
            for gate in gates_of(checks):
                rule, tester = _rule(gate, path, checks), self._tester(gate, path)
                scorer = self._gate(prefix + gate.name, rule, tester, slow=gate.slow)
                scorers.append(replace(scorer, secret=gate.secret))
            if checks.json_schema is not None:
                rule = schema_rule(checks.json_schema)
                tester = self._schema_tester(checks.json_schema, path)
                scorers.append(self._gate(f"{prefix}json_schema", rule, tester, slow=True))
            if checks.unique is not None:
                scorers.append(self._unique(prefix + UNIQUE, checks.unique, path))
            if checks.rubric or checks.requirements:
                rule = judge_rule(checks.rubric, checks.requirements)
                asks = self._judge(checks, path)
                scorers.append(
                    Scorer(f"{prefix}judge", asks, rule=rule, judge_model="", secret=rule)
                )
        return scorers

    def rules(self) -> list[str]:
        """What the checks ask of a draft, in sentences for a prompt."""
        rules = []
        for path, checks in _each(self):
            rules += [_rule(gate, path, checks) for gate in gates_of(checks)]
            if checks.json_schema is not None:
                rules.append(_about(path, schema_rule(checks.json_schema)))
            if checks.unique is not None:
                rules.append(_about(path, _BE_UNIQUE))
            rules += [_about(path, each) for each in requirements_of(checks.requirements)]
            if checks.rubric:
                rules.append(_about(path, f"It will be judged by this: {checks.rubric}"))
        return rules

    def tidy(self, draft: Any, asked: Sequence[Message]) -> Any:
        """The draft as it should be checked and published. Raises `UnusableReply` if it is none."""
        # A choice such as "None" or "Sorry" is an answer, whatever the guards would make of it.
        if self.choices and (choice := chosen(draft, self.choices)) in self.choices:
            return choice
        draft = self._guarded(draft, asked)
        if not any(checks.choices for _, checks in _each(self)):
            return draft
        value = self._value(draft)
        exact = _with_choices(self, value)
        if exact == value:
            return draft
        return as_text(exact) if isinstance(draft, str) else exact

    def _guarded(self, draft: Any, asked: Sequence[Message]) -> Any:
        # Its patterns take a while to compile, and a worker's first calls need not wait for that.
        from redraft.checks.guards import Guards

        value, not_json = draft, None
        if isinstance(draft, str) and self._expects_json:
            try:
                value = json_in(draft)
                draft = draft if _parses_to(draft, value) else json.dumps(value, ensure_ascii=False)
            except ValueError as error:
                not_json = _NOT_JSON.format(error)
        if self.guards and isinstance(draft, str) and (not_json or not self._expects_json):
            draft = Guards(self, self.rules(), asked).answer_in(draft)
        elif self.guards:
            answer = Guards(self, self.rules(), asked).answer_in_fields(value)
            if answer != value:
                draft = json.dumps(answer, ensure_ascii=False) if isinstance(draft, str) else answer
        if not_json and self.fields:  # it has no fields to keep or to blame
            raise UnusableReply("malformed", not_json, draft)
        return draft

    @property
    def tidying(self) -> str:
        """The settings that `tidy` goes by. Empty if it changes nothing."""
        choices = "".join(f"{path}{each.choices}" for path, each in _each(self) if each.choices)
        guards = "guards " if self.guards else ""
        as_json = "json " if self._expects_json else ""
        return guards + as_json + choices

    @property
    def _expects_json(self) -> bool:
        return self.json_schema is not None or bool(self.fields)

    def _value(self, draft: Any) -> Any:
        """The draft as JSON values. Text that should hold JSON is decoded, if it can be."""
        if isinstance(draft, str) and self._expects_json:
            with suppress(ValueError):
                return json_in(draft)
        return to_jsonable_python(draft)

    def _gate(self, name: str, rule: str, tester: Callable[[Any], Faults], *, slow: bool) -> Scorer:
        async def gate(input: Any, draft: Any, ctx: Any) -> Score:
            faults = await asyncio.to_thread(tester, draft) if slow else tester(draft)
            feedback = "\n".join(dict.fromkeys(line for _, line in faults)) or None
            blamed = tuple(field for field, _ in faults if field)
            if not self.fields or len(blamed) < len(faults):
                blamed = ()
            return FieldsScore(not faults, feedback, fields=blamed)

        return Scorer(name, gate, gate=True, free=True, rule=rule)

    def _unique(self, name: str, limit: float, path: Path) -> Scorer:
        def text_of(draft: Any) -> str:
            return prose(_at(self._value(draft), path)[1] or [])

        def against(twin: str) -> Score:
            line = f'That is too like a text that exists already: "{twin}"\nWrite a clearly different one.'
            return FieldsScore(0, _about(path, line), fields=path[:1])

        alone = self._gate(name, f"{limit} {hashing_id()}", lambda draft: [], slow=False)
        return replace(alone, unique=Uniqueness(limit, text_of, against))

    def _tester(self, gate: Gate, path: Path) -> Callable[[Any], Faults]:
        def test(draft: Any) -> Faults:
            as_written = gate.name == "regex" and not path and isinstance(draft, str)
            value = draft if as_written else self._value(draft)
            if not path and self.fields and gate.reads == "anywhere" and isinstance(value, dict):
                found = ((name, gate.test(each)) for name, each in value.items())
                return [(name, _about((name,), fault)) for name, fault in found if fault]
            field, parts = _at(value, path)
            if parts is None:
                return [(field, _about(path, "This field is missing."))]
            for part in parts:
                items, note = [part], ""
                if path and gate.reads == "length" and isinstance(part, list):
                    items, note = part, _EACH_ITEM
                for item in items:
                    if fault := gate.test(item):
                        return [(field, _about(path, fault, note))]
            return []

        return test

    def _schema_tester(self, schema: dict[str, Any], path: Path) -> Callable[[Any], Faults]:
        def test(draft: Any) -> Faults:
            try:
                value = json_in(draft) if isinstance(draft, str) else to_jsonable_python(draft)
            except ValueError as error:
                return [(None, _NOT_JSON.format(error))]
            field, parts = _at(value, path)
            problems = [
                each for part in parts or [None] for each in problems_by_field(part, schema)
            ]
            listed = "; ".join(problem for _, problem in problems[:10])
            line = _about(path, f"The JSON does not fit its schema: {listed}.")
            return [(field or inner, line) for inner, _ in problems]

        return test

    def _judge(self, checks: CheckSpec, path: Path) -> Callable[..., Any]:
        whole = judge(checks.rubric, checks.requirements)

        async def of_field(input: Any, draft: Any, ctx: Any) -> Score:
            _, parts = _at(self._value(draft), path)
            name = ".".join(path)
            value = parts[0] if parts and len(parts) == 1 else parts
            score = await whole(input, {name: value}, ctx)
            feedback = "\n".join(_about(path, line) for line in (score.feedback or "").splitlines())
            return Score(score.value, feedback or None, {name: score.details})

        return of_field if path else whole


def _rule(gate: Gate, path: Path, checks: CheckSpec) -> str:
    if gate.reads == "length" and checks.items is not None:
        return _about(path, gate.rule, _EACH_ITEM)
    return _about(path, gate.rule)


def _each(checks: CheckSpec, path: Path = ()) -> Iterator[tuple[Path, CheckSpec]]:
    yield path, checks
    for name, inner in checks.fields.items():
        yield from _each(inner, (*path, name))


def _with_choices(checks: CheckSpec, value: Any) -> Any:
    """The value, with each choice in it spelt as it was given."""
    if checks.fields and isinstance(value, list):
        return [_with_choices(checks, each) for each in value]
    if checks.fields and isinstance(value, dict):
        inner = {loose_name(name): each for name, each in checks.fields.items()}
        exact = dict(value)
        for name, each in value.items():
            if loose_name(name) in inner:
                exact[name] = _with_choices(inner[loose_name(name)], each)
        return exact
    if checks.choices and checks.items is not None and isinstance(value, str):
        items = [list_marks_removed(each) for each in list_items(value)]
        return "\n".join(chosen(items, checks.choices))
    return chosen(value, checks.choices) if checks.choices else value


def _at(value: Any, path: Path) -> tuple[str | None, list[Any] | None]:
    """The top-level field that a path starts with, and the values that it leads to, if any.

    A path through a list of objects leads to one value for each.
    """
    field = path[0] if path else None
    values = [value]
    for depth, name in enumerate(path):
        holders = [each for part in values for each in (part if isinstance(part, list) else [part])]
        values = []
        for holder in holders:
            key = _key_for(name, holder)
            if key is None:
                return field, None
            if depth == 0:
                field = key
            values.append(holder[key])
    return field, values


def _key_for(name: str, holder: Any) -> str | None:
    """The key under which an object has this field, however it spells it."""
    if not isinstance(holder, dict):
        return None
    if name in holder:
        return name
    return next((key for key in holder if loose_name(key) == loose_name(name)), None)


def _about(path: Path, line: str, note: str = "") -> str:
    return f"{'.'.join(path)}{note}: {line}" if path else line


def _parses_to(text: str, value: Any) -> bool:
    try:
        return bool(json.loads(text) == value)
    except ValueError:
        return False
