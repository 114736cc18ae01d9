"""Counts what a submit does with its rows, and estimates what that will use."""

from __future__ import annotations

import json
import math
from collections import Counter
from functools import lru_cache
from typing import Any

from redraft.batches.models import Submitted
from redraft.core.attempt import Usage, no_usage
from redraft.core.change import Change, NewInput, Queue
from redraft.core.images import PROMPT_IMAGES
from redraft.core.record import Record
from redraft.core.status import Reason, Status
from redraft.reruns.rules import RowUpdate

_CHARACTERS_A_TOKEN = 4
_USUAL_OUTPUT, _USUAL_VERDICT, _JUDGE_INSTRUCTIONS = 150, 60, 350
_USUAL_ATTEMPTS = 1.3
_MOST_PROBLEMS = 100


def has_work_left(record: Record | None, revision: RowUpdate | None) -> bool:
    """Whether a worker has to see the row once the revision is written."""
    if record is None or revision is None:
        return True
    if isinstance(revision.update, Change):
        return isinstance(revision.update.to, Queue)
    if record.status is Status.PAUSED:
        return record.reason is Reason.MAX_STEPS
    return not record.status.final


class Forecast:
    """A tally of one submit's rows. One that has run before is expected to use what it used then."""

    def __init__(self) -> None:
        self.passed = 0
        """Rows that have passed, and will stay so."""
        self.to_run = 0
        """Rows that a worker has to see."""
        self.found: Counter[str] = Counter()
        """Rows that take over earlier work, by the id of the batch that has it."""
        self.has_run_before = False
        self.by_other_code = 0
        """Rows that keep drafts from before their generator was edited."""
        self._actions: Counter[str] = Counter()
        self._problems: list[str] = []
        self._attempted = self._touched = 0
        self._unfinished = self._edits = self._retired = self._retired_edits = 0
        self._used, self._rows_seen = Usage(), 0
        self._priced, self._unpriced = Usage(), Usage()
        self._guessed, self._rows_guessed, self._other_maker = Usage(), 0, False

    @property
    def rows(self) -> int:
        """How many rows have been counted."""
        return self._actions.total()

    @property
    def unchanged(self) -> float:
        """The share of the rows with attempts whose drafts and verdicts no change has touched."""
        return 1 - self._touched / self._attempted if self._attempted else 1

    def add(
        self, row: NewInput, error: str, record: Record | None, revision: RowUpdate | None
    ) -> None:
        """Count one row. One that is there already comes with its `record` and its `revision`."""
        if error:
            self._actions["bad"] += 1
            if len(self._problems) < _MOST_PROBLEMS:
                self._problems.append(error)
            return
        action = revision.action if revision else "new"
        self._actions[action] += 1
        self.has_run_before |= bool(record and record.stamp)
        if record and revision and record.attempt_count:
            self._attempted += 1
            if revision.other_outcome:
                self._touched += 1
        usage = _usage_of_a_round(record) if record else None
        if usage:
            self._used += usage
            self._rows_seen += 1
        if record and revision and not has_work_left(record, revision):
            if revision.status_of(record) is Status.PASSED:
                self.passed += 1
                if action == "kept" and record.decision == "edit":
                    self._edits += 1
            return
        self.to_run += 1
        if action == "kept":
            self._unfinished += 1
        self._other_maker |= bool(revision and revision.other_maker)
        if action == "checked":
            usage = _verdict_on(record, json.loads(row.json))
        if usage is None:
            self._guessed += _guess(json.loads(row.json))
            self._rows_guessed += 1
        elif usage.cost and not self._other_maker:
            self._priced += usage
        else:
            self._unpriced += usage

    def add_retired(self, record: Record) -> None:
        """Count a stored row that the input no longer has."""
        self._retired += 1
        if record.attempt_count:
            self._attempted += 1
            self._touched += 1
        if record.decision == "edit":
            self._retired_edits += 1

    @property
    def unpriced(self) -> Usage | None:
        """The part of the estimate whose cost no earlier charge tells. None if there is no estimate."""
        new = self._of_new_rows()
        if new is None:
            return None
        if new.cost and not self._other_maker:
            return self._unpriced
        return self._unpriced + new

    def submitted(self, unpriced_cost: float | None, **more: Any) -> Submitted:
        """The counts and the estimate. `unpriced_cost` is the cost of `unpriced` at today's prices."""
        actions, new, unpriced = self._actions, self._of_new_rows(), self.unpriced
        total = self._priced + self._unpriced + new if new else None
        cost = None
        if total and unpriced:
            if unpriced_cost is not None:
                cost = total.cost - unpriced.cost + unpriced_cost
            elif total.cost or not total.calls:
                cost = total.cost
        return Submitted(
            started=actions["new"] + actions["continued"] + actions["redone"],
            changed=actions["redone"],
            kept=actions["kept"] + actions["decided"] + actions["checked"] + actions["held"],
            unfinished=self._unfinished,
            edits=self._edits,
            retired=self._retired,
            retired_edits=self._retired_edits,
            decided=actions["decided"],
            to_check=actions["checked"],
            to_review=actions["held"],
            tokens=total.tokens if total else None,
            cost=cost and round(cost, 6),
            bad=actions["bad"],
            problems=self._problems,
            **more,
        )

    def _of_new_rows(self) -> Usage | None:
        if self._rows_guessed and self._rows_seen:
            return _scaled(self._used, self._rows_guessed / self._rows_seen)
        return self._guessed if self._guessed.calls or not self._rows_guessed else None


def _usage_of_a_round(record: Record) -> Usage | None:
    snapshots = [record] if record.attempt_count else record.earlier
    ran = next((each for each in snapshots if each.attempt_count), None)
    if ran is None:
        return None
    share = 1 if ran.plan else max(1, ran.progress.attempts) / ran.attempt_count
    return _scaled(ran.usage, share)


def _scaled(usage: Usage, factor: float) -> Usage:
    if factor == 1 and not (usage.lost_calls or usage.overruns):
        return usage
    return Usage(
        input_tokens=round(usage.input_tokens * factor),
        output_tokens=round(usage.output_tokens * factor),
        cost=usage.cost * factor,
        calls=max(round(usage.calls * factor), min(usage.calls, 1)),
        unpriced_calls=math.ceil(usage.unpriced_calls * factor),
    )


def _guess(input: Any) -> Usage:
    """For a row with a prompt, in a batch that has not run yet."""
    if not isinstance(input, dict) or not isinstance(input.get("prompt"), str):
        return Usage()
    if input.get(PROMPT_IMAGES):  # models count from 85 to over 25,000 tokens for one image
        return Usage()
    asked = sum(len(str(input.get(name) or "")) for name in ("prompt", "system", "json_schema"))
    words = str(input.get("max_words"))
    output = round(int(words) * 1.2) if words.isdecimal() and len(words) < 7 else _USUAL_OUTPUT
    return _usual(asked // _CHARACTERS_A_TOKEN + 20, output, _verdict(input, output))


@lru_cache(1024)
def _usual(input_tokens: int, output_tokens: int, verdict: Usage) -> Usage:
    draft = Usage(input_tokens=input_tokens, output_tokens=output_tokens, calls=1)
    return _scaled(draft + verdict, _USUAL_ATTEMPTS)


def _verdict_on(before: Record | None, input: Any) -> Usage:
    """A row with no judge in its input may have one in its job, and then made more calls than attempts."""
    if before is None:
        return Usage()
    judged = _verdict(input, len(before.best_json or "") // _CHARACTERS_A_TOKEN)
    if judged.calls or not before.attempt_count:
        return judged
    calls, attempts = before.usage.calls, before.attempt_count
    if calls <= attempts:
        return Usage()
    return _scaled(before.usage, (calls - attempts) / calls / attempts)


def _verdict(input: Any, draft_tokens: int) -> Usage:
    if not isinstance(input, dict) or not (input.get("rubric") or input.get("requirements")):
        return no_usage()
    brief = sum(len(str(input.get(name) or "")) for name in ("prompt", "rubric", "requirements"))
    asked = _JUDGE_INSTRUCTIONS + brief // _CHARACTERS_A_TOKEN + draft_tokens
    return Usage(input_tokens=asked, output_tokens=_USUAL_VERDICT, calls=1)
