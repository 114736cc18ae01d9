"""The drafts that a row has stored, and what they score under new checks."""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from redraft.session.record import Record
from redraft.session.score import Assessment, Mark
from redraft.session.status import Status


class StoredDraft(NamedTuple):
    """A draft that a row's result shows, with the number of its attempt."""

    number: int | None
    json: str
    decided: bool
    """A person approved it, and perhaps wrote it."""
    position: int | None = None
    """Its step's place in the plan."""


@dataclass(frozen=True, slots=True)
class Rescored:
    """A stored draft under the present checks."""

    json: str
    assessment: Assessment
    flaw: str | None = None
    new_faults: Mapping[str, str] = field(default_factory=dict)
    """What each gate says against it, of those that it had not failed before."""
    new_marks: tuple[Mark, ...] = ()
    """The scores of the other scorers that are new, unless it had fallen short of them before."""

    def broken_rules(self, bar: float) -> tuple[str, ...]:
        """What it fails that it was not asked for before."""
        low = [
            mark
            for mark in self.new_marks
            if mark.score.value < bar and self.assessment.score < bar
        ]
        said = (
            mark.score.feedback or f"'{mark.name}' gives it {mark.score.value:g}." for mark in low
        )
        return (*self.new_faults.values(), *said)


Scores = Mapping[int | None, Rescored]
"""New scores by the number of the attempt. A draft that is not there keeps its own."""


def stored_drafts(record: Record) -> list[StoredDraft]:
    """The drafts that a change of the checks concerns: the best one, and that of each step."""
    plan, best, decision = record.plan, record.progress.best, record.decision
    if decision == "reject" or (record.rescore and record.rescore.was.status is Status.REJECTED):
        return []
    drafts = [
        StoredDraft(
            step.attempt,
            json.dumps(step.output),
            step.state == "approved" or bool(step.held),
            position,
        )
        for position, step in enumerate(plan.steps if plan else ())
        if step.attempt
    ]
    if record.best_json and (plan is None or plan.is_open):
        decided = bool(plan.current.held if plan else decision)
        drafts.append(
            StoredDraft(
                best.number if best else None,
                record.best_json,
                decided,
                plan.position if plan else None,
            )
        )
    refusal_of = record.progress.refusal_of  # no new score may pass a text that a person sent back
    return [each for each in drafts if each.decided or not refusal_of(json.loads(each.json))]
