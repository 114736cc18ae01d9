"""Holds a reviewer's edit to its job's type and checks, with no worker and no model call."""

from __future__ import annotations

from contextlib import suppress
from typing import Any

from pydantic import ValidationError

from redraft.builtin.jobs import BUILT_IN
from redraft.checks.checks import Checks
from redraft.checks.draft_schema import DraftSchema
from redraft.checks.fields import Fields
from redraft.checks.scorer import Scorer, Scoring
from redraft.core.errors import InvalidInput, explain
from redraft.core.record import Record
from redraft.core.result import result_of
from redraft.jobs.functions import UserFunction, plain, typed
from redraft.jobs.job import Job
from redraft.review.inbox import best_attempt, draft_under_review
from redraft.storage.connection import Connection


class DraftRules:
    """What one session's draft must be.

    With the job's code at hand that is its own type and every gate that takes no `ctx`. Without, it
    is what a worker has described: the type's JSON Schema, and the checks that all inputs share.
    """

    def __init__(
        self,
        record: Record,
        job: Job[Any, Any] | None,
        described: DraftSchema | None,
        attempt: int | None,
    ) -> None:
        result = result_of(record)
        self._draft = draft_under_review(result)
        best = best_attempt(result)
        self._edited = None if best and best.flaw else self._draft
        """The usable draft that an edit starts from."""
        for each in result.attempts:
            if each.number == attempt and each.draft is not None and not each.flaw:
                self._edited = each.draft
        self._is_list = bool(record.plan and record.plan.finished)
        self._job = job
        self._input = record.input if job else None
        scoring: Scoring | None = None
        if job:
            with suppress(Exception):  # if the job has changed since, its fixed checks must do
                input = job.typed_input(record.input, row=record.batch is not None)
                self._input = input
                self._draft_schema = job.draft_schema(input)
                scoring = job.scoring_for(input)
        if scoring is None:
            self._draft_schema = job.draft_schema() if job else (described or DraftSchema())
            scoring = Scoring([Checks(**dict(each)) for each in self._draft_schema.checks])
        self.checks = self._draft_schema.checks
        self.gates = [each for each in scoring.scorers if _can_run_here(each)]

    @classmethod
    async def of(
        cls, connection: Connection, record: Record, attempt: int | None = None
    ) -> DraftRules:
        """The rules for a session, from the best source that the client has."""
        job = connection.jobs.get(record.job)
        if job is None and (described := await connection.store.fleet.draft_schema(record.job)):
            return cls(record, None, DraftSchema.model_validate_json(described), attempt)
        return cls(record, job or BUILT_IN.get(record.job), None, attempt)

    @property
    def schema(self) -> dict[str, Any]:
        """The JSON Schema of an edit. A finished plan's is a list, with a draft for each step."""
        schema = self._draft_schema.edit_schema
        if not self._is_list:
            return schema
        steps = {"type": "array", "prefixItems": [schema] * len(self._draft)}
        if "$defs" in schema:
            steps["$defs"] = schema["$defs"]
        return steps

    def fitted(self, edit: Any) -> Any:
        """An edit, given as JSON values, in the form in which it is stored. Raises `InvalidInput`."""
        if not self._is_list:
            return self._fitted(edit, self._draft)
        edit = DraftSchema(returns={"type": "array"}).fitted(edit, self._draft)
        if len(edit) != len(self._draft):
            raise InvalidInput(
                f"The edit must be a list of {len(self._draft)} drafts, one for each step."
            )
        return [*map(self._fitted, edit, self._draft)]

    async def broken_by(self, edit: Any) -> dict[str, str]:
        """What each gate says against a fitted edit, by the gate's name."""
        broken: dict[str, str] = {}
        for new, old in self._with_drafts(edit):
            broken |= await self._faults(new) | self._emptied(new, old)
        return broken

    async def newly_broken_by(self, edit: Any) -> dict[str, str]:
        """The same, without the gates that the draft failed already."""
        broken: dict[str, str] = {}
        for new, old in self._with_drafts(edit):
            failed = {} if old is None else await self._faults(old)
            faults = await self._faults(new) | self._emptied(new, old)
            broken |= {name: fault for name, fault in faults.items() if name not in failed}
        return broken

    def _with_drafts(self, edit: Any) -> list[tuple[Any, Any]]:
        if self._is_list:
            return [*zip(edit, self._draft, strict=True)]
        return [(edit, self._edited)]

    async def _faults(self, draft: Any) -> dict[str, str]:
        faults = {}
        for gate in self.gates:
            try:
                value = self._job.typed_draft(draft) if self._job else draft
                score = await gate.score(self._input, value, None)
            except Exception as error:
                faults[gate.name] = f"The check '{gate.name}' could not run: {error}"
                continue
            if score.value < 1:
                faults[gate.name] = score.feedback or f"The check '{gate.name}' failed."
        return faults

    def _emptied(self, edit: Any, draft: Any) -> dict[str, str]:
        """A type lets a text be empty, but a required one that is cleared is most likely a mistake."""
        schema = self._draft_schema.edit_schema
        was_empty = {field.path for field in Fields(schema, draft) if field.is_missing}
        return {
            f"{field.name}.filled": f"{field.name}: This field is empty."
            for field in Fields(schema, edit)
            if field.path
            and field.is_missing
            and field.kind in ("text", "lines")
            and (draft is None or field.path not in was_empty)
        }

    def _fitted(self, edit: Any, draft: Any) -> Any:
        edit = self._draft_schema.fitted(edit, draft)
        if self._job is None:
            return edit
        returns = self._job.generator.returns
        try:
            return plain(returns, typed(returns, edit))
        except ValidationError as error:
            raise InvalidInput(f"The edit does not fit the job's type: {explain(error)}.") from None


def _can_run_here(scorer: Scorer) -> bool:
    function = scorer.function
    return scorer.gate and (
        scorer.free or (isinstance(function, UserFunction) and function.arity < 3)
    )
