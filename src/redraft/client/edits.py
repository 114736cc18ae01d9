"""Holds a reviewer's edit to its job's type and checks, with no worker and no model call."""

from __future__ import annotations

from contextlib import suppress
from typing import Any

from pydantic import ValidationError

from redraft.builtin.checks import Checks
from redraft.builtin.jobs import BUILT_IN
from redraft.client.connection import Connection
from redraft.errors import InvalidInput, explain
from redraft.jobs.functions import UserFunction
from redraft.jobs.job import Job
from redraft.jobs.scorer import Scorer, named_scorers
from redraft.jobs.values import plain, typed
from redraft.session.inbox import draft_under_review
from redraft.session.record import Record
from redraft.session.result import result_of
from redraft.session.shape import Shape


class DraftRules:
    """What one session's draft must be.

    With the job's code at hand that is its own type and every gate that takes no `ctx`. Without, it
    is what a worker has described: the type's JSON Schema, and the checks that all inputs share.
    """

    def __init__(self, record: Record, job: Job[Any, Any] | None, described: Shape | None) -> None:
        self._draft = draft_under_review(result_of(record))
        self._is_list = bool(record.plan and record.plan.finished)
        self._job, self._input = job, record.input if job else None
        scoring: list[Any] | None = None
        if job:
            with suppress(Exception):  # if the job has changed since, its fixed checks must do
                input = job.typed_input(record.input, row=record.batch is not None)
                self._input, self._shape, scoring = input, job.shape(input), job.scoring_for(input)
        if scoring is None:
            self._shape = job.shape() if job else described or Shape()
            scoring = [Checks(**dict(each)) for each in self._shape.checks]
        self._gates = [each for each in named_scorers(scoring) if _can_run_here(each)]

    @classmethod
    async def of(cls, connection: Connection, record: Record) -> DraftRules:
        """The rules for a session, from the best source that the client has."""
        job = connection.jobs.get(record.job)
        described = None if job else await connection.store.fleet.shape(record.job)
        return cls(record, job or (None if described else BUILT_IN.get(record.job)), described)

    @property
    def schema(self) -> dict[str, Any]:
        """The JSON Schema of an edit. A finished plan's is a list, with a draft for each step."""
        schema = self._shape.draft_schema
        if not self._is_list:
            return schema
        steps = {"type": "array", "prefixItems": [schema] * len(self._draft)}
        return steps | ({"$defs": schema["$defs"]} if "$defs" in schema else {})

    def fitted(self, edit: Any) -> Any:
        """An edit, given as JSON values, in the form in which it is stored. Raises `InvalidInput`."""
        if not self._is_list:
            return self._fitted(edit, self._draft)
        edit = Shape(returns={"type": "array"}).fitted(edit, self._draft)
        if len(edit) != len(self._draft):
            raise InvalidInput(
                f"The edit must be a list of {len(self._draft)} drafts, one for each step."
            )
        return [*map(self._fitted, edit, self._draft)]

    async def broken_by(self, edit: Any) -> dict[str, str]:
        """What each gate says against a fitted edit, by the gate's name."""
        broken = {}
        for draft in edit if self._is_list else [edit]:
            value = self._job.typed_draft(draft) if self._job else draft
            for gate in self._gates:
                try:
                    score = await gate.score(self._input, value, None)
                except Exception as error:
                    broken[gate.name] = f"The check '{gate.name}' could not run: {error}"
                    continue
                if score.value < 1:
                    broken[gate.name] = score.feedback or f"The check '{gate.name}' failed."
        return broken

    def _fitted(self, edit: Any, draft: Any) -> Any:
        edit = self._shape.fitted(edit, draft)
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
