"""The form on one session: what it shows, and what a person means by what they send back."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from starlette.datastructures import FormData

from redraft.checks.fields import Field, Fields
from redraft.checks.schemas import schema_problems
from redraft.checks.spec import CheckSpec
from redraft.core.errors import BrokenChecks
from redraft.core.ids import digest
from redraft.core.progress import Interaction, Question
from redraft.core.result import Result
from redraft.core.text import loose_name, unix_lines
from redraft.review.edits import DraftRules
from redraft.review.inbox import (
    KeptDraft,
    after_retry,
    as_in_inbox,
    best_attempt,
    draft_under_review,
    kept_drafts,
)
from redraft.web.problems import explained

_LENGTHS = {"min_words", "max_words", "min_chars", "max_chars"}
_IN_A_SCHEMA = {"max_chars": "maxLength", "min_items": "minItems", "max_items": "maxItems"}


@dataclass
class Refusal:
    """Why a form that was sent has come back, with all that was in it."""

    error: Exception
    sent: FormData

    @property
    def status(self) -> int:
        """The HTTP status of the page that shows it."""
        return explained(self.error)[0]

    @property
    def broken(self) -> Mapping[str, str]:
        """The checks that the edit breaks, which the reviewer may now overrule."""
        return self.error.faults if isinstance(self.error, BrokenChecks) else {}

    @property
    def typed(self) -> dict[str, str]:
        """What the person had written, by field. A draft that they left as it was is not theirs."""
        texts = _texts(self.sent) if _is_edited(self.sent) else {}
        return {name: text for name, text in (texts | {"note": note_in(self.sent)}).items() if text}


@dataclass
class ReviewForm:
    """A question's answer, or one of a session's kept drafts, as fields."""

    result: Result
    kept: list[KeptDraft]
    pick: int
    fields: Fields
    checks: Sequence[CheckSpec] = ()

    @classmethod
    def of(cls, result: Result, rules: DraftRules | None, pick: object) -> ReviewForm:
        """The form with the draft numbered `pick`: by default what a retry brought, else the best."""
        result = as_in_inbox(result)
        if result.question:
            answers = [e.answer for e in result.interactions if _is_for(e, result.question)]
            last_answer = answers[-1] if answers else None
            return cls(result, [], 0, Fields(result.question.json_schema, last_answer))
        kept = kept_drafts(result) or [KeptDraft("No draft", None)]
        number = _picked(result, kept, pick)
        if rules is None:  # this release cannot change the session, which a decision will say
            return cls(result, kept, number, Fields({}, kept[number].draft))
        return cls(result, kept, number, Fields(rules.schema, kept[number].draft), rules.checks)

    def limits(self, field: Field) -> dict[str, int]:
        """A field's limits on words, characters and items, such as {"max_words": 60}."""
        found = {name: field.schema.get(keyword) for name, keyword in _IN_A_SCHEMA.items()}
        for checks in self.checks:
            own: CheckSpec | None = checks
            for part in field.path:
                if own and isinstance(part, str):
                    own = {loose_name(k): v for k, v in own.fields.items()}.get(loose_name(part))
            # What limits a whole draft says nothing of one item of it.
            if own and not (field.path and own is checks):
                found |= own.model_dump(include=_LENGTHS, exclude_none=True)
                if own.item_range and field.kind == "lines":
                    found["min_items"], found["max_items"] = own.item_range
        is_text = field.kind in ("text", "lines")
        return {name: limit for name, limit in found.items() if limit and is_text}

    @property
    def names(self) -> list[str]:
        """The name of each field's control."""
        stem = "value" if self.result.question else "draft"
        return [f"{stem}.{n}.{f.name}" if f.path else stem for n, f in enumerate(self.fields)]

    @property
    def given(self) -> str:
        """A hash of the texts as they are shown, which later tells whether any was changed."""
        return _hash_of([each.text for each in self.fields])

    def texts(self, sent: FormData | None) -> list[str]:
        """Each field's text: as it was sent, or else as it stands."""
        return [_sent(sent, *each) for each in zip(self.names, self.fields, strict=True)]

    def approval(self, sent: FormData) -> dict[str, Any]:
        """The arguments of `approve` that say which draft is meant."""
        picked, edit = self.kept[self.pick], self.fields.edited(self.texts(sent))
        if picked.attempt is None:
            if edit is None and picked.draft != draft_under_review(self.result):
                edit = picked.draft
        elif picked.attempt is not best_attempt(self.result):
            return {"edit": edit, "attempt": picked.attempt.number}
        return {"edit": edit}


def _picked(result: Result, kept: list[KeptDraft], pick: object) -> int:
    for number in range(len(kept)):
        if pick == str(number):
            return number
    drafts = [each.draft for each in kept]
    retried = after_retry(result)
    if retried and retried.draft in drafts:
        return drafts.index(retried.draft)
    best = draft_under_review(result)
    return drafts.index(best) if best in drafts else 0


def _is_for(answer: Interaction, question: Question) -> bool:
    """A job that asks again often puts what was wrong before or after the same words."""
    is_alike = bool(answer.question) and str(answer.question) in question.text
    return (
        answer.kind == "answer"
        and is_alike
        and not schema_problems(answer.answer, question.json_schema)
    )


def note_in(sent: FormData) -> str:
    """The note in a form."""
    return _text(sent, "note").strip()


def is_resubmission(result: Result, schema: Mapping[str, Any], sent: FormData, by: str) -> bool:
    """Whether a stale form was sent twice, so that the decision which made it stale is its own."""
    action = str(sent.get("action", "answer"))
    kinds = ("approve", "edit") if action in ("approve", "overrule") else (action,)
    for each in result.interactions:
        if (each.seen, each.by, each.note or "") != (sent.get("seen"), by, note_in(sent)):
            continue
        if each.kind == "answer":
            kept = Fields({}, each.answer)
        elif each.kind in ("approve", "edit") and not result.plan:
            kept = Fields(schema, result.output)
        elif each.edit is not None:
            kept = Fields(schema, each.edit)
        else:
            return each.kind in kinds and (each.kind == "edit") == _is_edited(sent)
        kept_texts = [field.text for field in kept]
        return each.kind in kinds and _hash_of(kept_texts) == _hash_of(_texts(sent).values())
    return False


def _texts(sent: FormData) -> dict[str, str]:
    names = [name for name in sent if name.split(".")[0] in ("draft", "value")]
    return {name.split(".", 2)[-1]: _text(sent, name) for name in names}


def _is_edited(sent: FormData) -> bool:
    return _hash_of(_texts(sent).values()) != sent.get("given")


def _sent(sent: FormData | None, name: str, field: Field) -> str:
    if sent is None or (name not in sent and field.kind != "choices"):
        return field.text
    text = _text(sent, name)
    # Boxes come back in the form's order, which is no change to the list.
    is_same = field.kind == "choices" and {*text.split("\n")} == {*field.text.split("\n")}
    return field.text if is_same else text


def _text(sent: FormData, name: str) -> str:
    return unix_lines("\n".join(map(str, sent.getlist(name))))


def _hash_of(texts: Iterable[str]) -> str:
    return digest(repr([unix_lines(text).rstrip() for text in texts if text.strip()]), 6)
