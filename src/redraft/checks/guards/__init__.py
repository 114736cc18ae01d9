"""The guards: a draft must be the text that was asked for, and nothing else.

`remarks` removes what is certainly not the text, and `suspects` turns away what may not be. Both
hold the draft against its `task`, in the `wording` of each language, so they cost no call.
benchmarks/guards.py measures them on real replies.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from redraft.checks.guards import suspects
from redraft.checks.guards.remarks import trimmed
from redraft.checks.guards.task import Task
from redraft.checks.prose import has_no_text
from redraft.checks.spec import CheckSpec
from redraft.core.attempt import Flaw
from redraft.core.text import as_text
from redraft.llm.replies import FEEDBACK, UnusableReply
from redraft.llm.request import Message


class Guards:
    """The guards for one draft: its checks, their `rules` in words, and what the model was `asked`."""

    def __init__(self, checks: CheckSpec, rules: Sequence[str], asked: Sequence[Message]) -> None:
        self._task = Task(asked, checks, rules)

    def answer_in(self, draft: str) -> str:
        """A draft of text without what surrounds it. Raises `UnusableReply` if it is no answer."""
        text = trimmed(draft, self._task)
        if has_no_text(text):
            raise _unusable("empty", draft)
        if suspects.is_recital(text, self._task):
            raise _unusable("recited", draft)
        if suspects.is_untranslated(text, self._task):
            raise _unusable("untranslated", draft)
        self._check(text, draft, in_field=False)
        return text

    def answer_in_fields(self, draft: Any) -> Any:
        """The same for each text in a structured draft."""
        whole = as_text(draft)
        texts: list[str] = []

        def checked(value: Any) -> Any:
            if isinstance(value, dict):
                return {name: checked(each) for name, each in value.items()}
            if isinstance(value, list):
                return [checked(each) for each in value]
            if not isinstance(value, str):
                return value
            if suspects.is_recited_field(value, self._task):
                raise _unusable("recited", whole)
            texts.append(value)
            if value in self._task.text:  # extracted from the material, so it stays to the letter
                return value
            text = trimmed(value, self._task)
            if not text:  # among other fields, "Of course!" may be all that is meant
                return value
            self._check(text, whole, in_field=True)
            return value if text == value.strip() else text

        answer = checked(draft)
        # One field may rightly hold the source, beside its translation.
        longer = [text for text in texts if len(text) > 20]
        if longer and all(suspects.is_untranslated(text, self._task) for text in longer):
            raise _unusable("untranslated", whole)
        return answer

    def _check(self, text: str, whole: str, *, in_field: bool) -> None:
        suspicion = suspects.suspicion_of(text, self._task, in_field=in_field)
        if suspicion:
            raise UnusableReply(suspicion.flaw, suspicion.feedback, whole)


def _unusable(flaw: Flaw, text: str) -> UnusableReply:
    return UnusableReply(flaw, FEEDBACK[flaw], text)
