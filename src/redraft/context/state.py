"""`SessionState`: one claimed session, as the functions of its job share it during a pass."""

from __future__ import annotations

import time
from collections.abc import Mapping
from functools import cached_property
from typing import Any

from redraft.context.conversation import StepOutput, conversation
from redraft.context.journal import Journal
from redraft.context.meter import Meter
from redraft.context.services import Services
from redraft.jobs.job import Job
from redraft.jobs.scorer import ReadyMade, Scorer
from redraft.llm.request import Message
from redraft.session.attempt import Usage
from redraft.session.change import Update
from redraft.session.plan import Plan
from redraft.session.progress import Interaction, Progress
from redraft.session.text import as_object
from redraft.store.leases import RECENT_DRAFTS, Claim, Lease


class SessionState:
    """The record as it was claimed, and what the pass has added. Only its own methods change it.

    A damaged record raises `ValueError`, `KeyError` or `TypeError` as this is built.
    """

    def __init__(self, services: Services, job: Job[Any, Any], lease: Lease, claim: Claim) -> None:
        self.job, self.record = job, claim.record
        self.policy = self.record.policy or job.policy.merged(self.record.overrides)
        self.journal = Journal(
            services.store.leases, lease, claim.journal, services.settings.max_bytes
        )
        self.meter = Meter(services, lease, self.policy)
        self._settings, self._claimed_at = services.settings, time.monotonic()
        progress = self.record.progress
        self._progress = (
            progress.replace(unknown_since=None) if progress.unknown_since else progress
        )
        self._input, self._plan = self.record.input, self.record.plan
        self._findings: Any = None
        self._steps: dict[str, StepOutput] = {}
        self._messages: list[Message] = []
        if progress.total != self.record.attempt_count:
            raise ValueError("attempts are missing")

    @property
    def input(self) -> Any:
        """The input: a JSON value until `type_input` has succeeded, then of the job's own type."""
        return self._input

    @property
    def progress(self) -> Progress:
        """The progress before this pass's attempt."""
        return self._progress

    @property
    def plan(self) -> Plan | None:
        """The plan, once there is one."""
        return self._plan

    @property
    def findings(self) -> Any:
        """What the job's inspector returned, in the pass that makes the plan."""
        return self._findings

    @property
    def steps(self) -> Mapping[str, StepOutput]:
        """The outputs of the flow's steps that have ended, by name."""
        return self._steps

    @property
    def messages(self) -> list[Message]:
        """The generator's conversation, which is kept for the console."""
        return self._messages

    @property
    def now(self) -> float:
        """Redis's clock, carried forward from the claim."""
        return self.record.now + time.monotonic() - self._claimed_at

    @property
    def usage(self) -> Usage:
        """The whole session's usage, up to now."""
        return self.record.usage + self.meter.used

    @cached_property
    def scoring(self) -> list[Scorer | ReadyMade]:
        """The job's scorers and checks for this input."""
        return self.job.scoring_for(self._input)

    @property
    def checks(self) -> list[ReadyMade]:
        """The job's checks for this input."""
        return [entry for entry in self.scoring if not isinstance(entry, Scorer)]

    @cached_property
    def kept_fields(self) -> Mapping[str, Any]:
        """The fields of the last usable draft that held their checks, when only others failed.

        A reviewer's note may be about any field, so after one nothing is kept.
        """
        if not self._progress.attempts or not any(checks.fields for checks in self.checks):
            return {}
        recent = self.record.attempts(min(self._progress.attempts, RECENT_DRAFTS))
        last = next((attempt for attempt in reversed(recent) if not attempt.flaw), None)
        if not last or not last.failed_fields or self._progress.feedback != recent[-1].feedback:
            return {}
        draft = as_object(last.draft)
        fields = draft.items() if isinstance(draft, dict) else ()
        return {name: value for name, value in fields if name not in last.failed_fields}

    def type_input(self) -> None:
        """Validate the input by the job's annotation. The job's validators may raise anything."""
        self._input = self.job.typed_input(self._input, row=self.record.batch is not None)

    def note_default(self, taken: Interaction) -> None:
        """Close the open question, because its default has stood in for an answer."""
        interactions = (*self._progress.interactions, taken)
        self._progress = self._progress.replace(
            question=None, answer_key=None, interactions=interactions
        )

    def note_findings(self, findings: Any) -> None:
        """Keep the inspector's findings for the planner and the progress check."""
        self._findings = findings

    def note_step(self, name: str, output: StepOutput) -> None:
        """Keep a flow step's output for those that come after it."""
        self._steps[name] = output

    def note_messages(self, messages: list[Message]) -> None:
        """Keep a generator's conversation. Of several candidates, the first to end is kept."""
        self._messages = self._messages or messages

    async def start_plan(self, plan: Plan) -> None:
        """Store a new plan, and stand at its current step."""
        self._plan = plan
        await self.journal.save(Update(plan=plan), self.first_pass_update())

    def opening_messages(self, seen: frozenset[str] | None = None) -> list[Message]:
        """The conversation that the flow's steps have built: all of them, or those in `seen`."""
        steps = self.job.flow.steps
        return conversation(steps.values(), self._steps, steps if seen is None else seen)

    def first_pass_update(self) -> Update:
        """What a session's first pass fixes: its policy, the job's version and a row's stamp."""
        if self.record.policy:
            return Update()
        stamp = self.record.batch and self.job.recipe(self._settings).stamp(self.record.overrides)
        return Update(policy=self.policy, job_version=self.job.version, stamp=stamp)

    def event(self, type: str, name: str, **more: Any) -> dict[str, Any]:
        """An entry for the event log, with the number of the attempt that it belongs to."""
        number = None if self.record.status.final else self._progress.total + 1
        return {"type": type, "name": name, "attempt": number, **more}
