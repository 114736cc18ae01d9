"""`SessionState`: one claimed session, as the functions of its job share it during a run."""

from __future__ import annotations

import os
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from functools import cached_property
from typing import Any

from pydantic import ValidationError

from redraft.checks.scorer import Scoring
from redraft.core.attempt import Attempt, Chosen, Usage
from redraft.core.change import Update
from redraft.core.errors import InvalidInput, explain
from redraft.core.interruptions import NamedFailure, RetryLater
from redraft.core.job_spec import stamp_of
from redraft.core.plan import Plan
from redraft.core.progress import Interaction
from redraft.core.record import Record
from redraft.core.result import output_and_score
from redraft.core.status import Reason, Status
from redraft.core.text import as_object, as_text
from redraft.core.validation import clip
from redraft.engine.call_reports import CallReports
from redraft.engine.checkpoints import Checkpoints, Scope
from redraft.engine.services import Services
from redraft.examples.rules import Example
from redraft.jobs.flow import Step, StepOutput, conversation
from redraft.jobs.functions import typed
from redraft.jobs.job import Job
from redraft.limits.meter import Meter
from redraft.llm.images import OpenedImage, is_url, open_image
from redraft.llm.request import Message, Request, message
from redraft.storage.redis.leases import RECENT_DRAFTS, Claim, Lease


class SessionState:
    """The record as it was claimed, and what the run has added.

    A damaged record raises `ValueError`, `KeyError` or `TypeError` as this is built.
    """

    def __init__(self, services: Services, job: Job[Any, Any], lease: Lease, claim: Claim) -> None:
        self.job, self.record = job, claim.record
        self.policy = self.record.policy_under(job.policy)
        self.checkpoints = Checkpoints(
            services.store.leases, lease, claim.checkpoints, services.settings.max_bytes
        )
        self.meter = Meter(services.store, services.prices, lease, self.policy, self.record)
        self.restart_timeout: Callable[[], None] = lambda: None
        """Gives the run its whole timeout again. An agent has that for each of its steps."""
        self._settings, self._claimed_at = services.settings, time.monotonic()
        progress = self.progress = self.record.progress.claimed(self.record.now)
        self.calls = CallReports(services, self.meter, self.checkpoints, self.policy, self.record)
        self.plan = self.record.plan
        self.input = self.record.input
        """A JSON value until `type_input` has succeeded, then of the job's own type."""
        self.unfit: str | None = None
        """Why the input is not of that type, if it is not."""
        self.findings: Any = None
        self.is_pausing = False
        self.chosen: Chosen | None = None
        self.examples: Sequence[Example] = ()
        """Those that were chosen for this attempt. Its drafts must copy none of them."""
        self.examples_to_send: Sequence[Example] = ()
        """The same, less any that have been withdrawn since, or that the model cannot take."""
        self.new_choices: list[str] = []
        """The keys under which this run has checkpointed its choice of model and of examples."""
        self.steps: dict[str, StepOutput] = {}
        self.messages: list[Message] = []
        """The first candidate's conversation, which is kept for the console."""
        if progress.total != self.record.attempt_count:
            raise ValueError("attempts are missing")

    @property
    def can_wait(self) -> bool:
        """Whether a call may take its time. Not once the verdict or a pause has been decided."""
        return not (self.is_pausing or self.record.in_post_steps)

    @property
    def unused_choice(self) -> list[str]:
        """The keys of choices that no call has acted on. After a wait, more will be known."""
        return [] if self.meter.has_admitted else self.new_choices

    @property
    def now(self) -> float:
        """Redis's clock, carried forward from the claim."""
        return self.record.now + time.monotonic() - self._claimed_at

    @property
    def usage(self) -> Usage:
        """The whole session's usage, up to now."""
        return self.record.usage + self.meter.used

    @cached_property
    def images(self) -> SessionImages:
        """What opens its images."""
        return SessionImages(self.record, self.checkpoints)

    @cached_property
    def scoring(self) -> Scoring:
        """The job's scorers and checks for this input."""
        return self.job.scoring_for(self.input)

    @property
    def commit_follows_draft(self) -> bool:
        """Whether nothing is paid for, or waited for, between a draft and the end of its attempt."""
        if self.policy.candidates > 1 or not self.scoring.is_free:
            return False
        return not any(each.unique for each in self.scoring.scorers)

    @property
    def runs_only_our_code(self) -> bool:
        """Whether that holds from the model's reply on, and no function of the user's runs meanwhile."""
        job = self.job
        if not job.is_built_in or job.completion_rule or self.plan:
            return False
        return self.commit_follows_draft

    @cached_property
    def kept_fields(self) -> Mapping[str, Any]:
        """The fields of the last usable draft that held their checks, when only others failed.

        A reviewer's note may be about any field, so after one nothing is kept.
        """
        progress, record = self.progress, self.record
        if not progress.best or not any(checks.fields for checks in self.scoring.checks):
            return {}
        recent = record.attempts(min(progress.attempts, RECENT_DRAFTS))
        if progress.stale == progress.total:  # a rerun has found new faults in the best draft
            recent = [
                record.attempt(progress.best.number).model_copy(update={"draft": record.best_draft})
            ]
        last = next((attempt for attempt in reversed(recent) if not attempt.flaw), None)
        if not last or not last.failed_fields or progress.feedback != recent[-1].feedback:
            return {}
        draft = as_object(last.draft)
        fields = draft.items() if isinstance(draft, dict) else ()
        return {name: value for name, value in fields if name not in last.failed_fields}

    def type_input(self) -> None:
        """Validate the input by the job's annotation, or else set `unfit`."""
        try:
            self.input = self.job.typed_input(self.input, row=self.record.batch is not None)
        except InvalidInput as error:
            self.unfit = str(error)
        except Exception as error:  # the job's validators may raise anything
            self.unfit = f"{type(error).__name__}: {error}"

    def input_for(self, step: Step) -> Any:
        """The input to give a step. A post step waits rather than get a type that it does not expect.

        Only after an input that was never valid does it get plain JSON, because no wait would help.
        """
        if step.phase != "post" or self.record.reason is Reason.INVALID_INPUT:
            return self.input
        if getattr(step.function.fn, "takes_json", False):
            return self.input
        if self.unfit:
            raise RetryLater(self.unfit)
        if self.record.status is Status.PASSED:
            output = output_and_score(self.record)[0]
            try:
                for draft in output if self.plan else [output]:
                    typed(self.job.generator.returns, draft)
            except ValidationError as error:
                raise RetryLater(
                    f"The output does not fit the job '{self.job.name}' any more: {explain(error)}."
                ) from None
        return self.input

    def within(self, scope: Scope) -> AbstractContextManager[None]:
        """Run a user's function in its scope, which blames checkpoints for an error in it."""
        return scope.running(self.checkpoints, self.progress.errors, self.policy.max_errors)

    def note_default(self, taken: Interaction) -> None:
        """Close the open question, because its default has stood in for an answer."""
        interactions = (*self.progress.interactions, taken)
        self.progress = self.progress.replace(
            question=None, answer_key=None, interactions=interactions
        )

    @contextmanager
    def back_at(self, attempt: Attempt, position: int | None) -> Iterator[None]:
        """Show a function the session as it stood at an earlier attempt, at this step of its plan."""
        progress, plan = self.progress, self.plan
        before = sum(
            each.step == attempt.step for each in self.record.attempts()[: attempt.number - 1]
        )
        self.progress = progress.replace(attempts=before)
        self.plan = plan.replace(position=position) if plan else None
        try:
            yield
        finally:
            self.progress, self.plan = progress, plan

    async def save_plan(self, plan: Plan, *, looked_again: bool = False) -> None:
        """Store the plan, and stand at its current step."""
        self.plan = plan
        await self.checkpoints.save(
            Update(plan=plan, looked_again=looked_again), self.spec_update()
        )

    def opening_messages(self, seen: frozenset[str] | None = None) -> list[Message]:
        """The conversation that the flow's steps have built: all of them, or those in `seen`."""
        steps = self.job.flow.steps
        return conversation(steps.values(), self.steps, steps if seen is None else seen)

    def spec_update(self) -> Update:
        """What a session's first run fixes, and for a row what it has been made with so far."""
        record, made, policy = self.record, self.record.made, self.policy
        notes_made_with = record.batch and not (record.rescore or record.in_post_steps)
        if record.policy and not (notes_made_with and made):
            return Update()
        if not notes_made_with:
            return Update(policy=policy, job_version=self.job.version)
        spec = self.job.spec(self._settings)
        judge = spec.judge_under(policy)
        rules = None
        if "scoring" in vars(self):  # else the run has not come that far
            rules = self.scoring.rule_ids(judge)
        if not record.policy or made is None:
            return Update(
                policy=policy,
                job_version=self.job.version,
                stamp=stamp_of(spec.version, policy, spec.model, spec.judge_model),
                made=spec.made(policy, rules or ()),
            )
        if rules is None or made.rules in (None, rules):
            return Update()
        if not record.attempt_count:
            return Update(
                made=made.model_copy(update={"checks": spec.checks, "judge": judge, "rules": rules})
            )
        # A deploy came between two attempts, so a rerun can count only on the rules that both had.
        shared = tuple(rule for rule in rules if rule in (made.rules or ()))
        return Update(made=made.model_copy(update={"checks": "", "rules": shared}))

    def event(self, type: str, name: str, **more: Any) -> dict[str, Any]:
        """An entry for the event log, with the number of the attempt that it belongs to."""
        number = None if self.record.in_post_steps else self.progress.total + 1
        return {"type": type, "name": name, "attempt": number, **more}


class SessionImages:
    """Opens each image once, and stores its hash, by which a rerun tells that it has changed."""

    def __init__(self, record: Record, checkpoints: Checkpoints) -> None:
        self.shown = record.shown
        """The images that the generator sent for its latest draft."""
        self._record, self._checkpoints = record, checkpoints
        self._hashes = dict(record.images)
        self._open: dict[str, OpenedImage] = {}

    async def filled_in(self, request: Request) -> Request:
        """The request with each image's bytes in place of its name."""
        messages, sizes = [], [*request.image_sizes]
        for turn in request.messages:
            images = [await self.open(each) for each in turn.images]
            messages.append(message(turn.role, turn.content, [each.url for each in images]))
            sizes += [each.size for each in images]
        return replace(request, messages=messages, image_sizes=sizes)

    async def open(self, reference: str) -> OpenedImage:
        """The image. One that cannot be used fails the session."""
        if reference not in self._open:
            self.check_source(reference)
            try:
                image = self._open[reference] = await open_image(reference)
            except InvalidInput as error:
                raise NamedFailure(Reason.INVALID_INPUT, str(error)) from None
            if not reference.startswith("data:"):
                await self._note(reference, image)
        return self._open[reference]

    def check_source(self, reference: str) -> None:
        """Refuse a path or a URL that a stranger may have chosen.

        Nothing tells what a job has built from a text. So that is any at all if the input is not
        trusted, and after later text that is not, any that is not in the input or opened already.
        """
        if reference.startswith("data:"):
            return
        record = self._record
        is_new = record.tainted and not (
            _name_of(reference) in self._hashes
            or as_text([reference])[1:-1] in as_text([record.input])
        )
        if is_new or not record.trusted:
            raise NamedFailure(
                Reason.INVALID_INPUT,
                f"The picture {clip(reference, 200)} was not opened: a worker opens no path or URL "
                "that may have come over HTTP. Send the picture itself, as a data URL.",
            )

    def note_shown(self, references: tuple[str, ...]) -> Update | None:
        """Keep a draft's images for its judge. Gives what to store, for a judge in a later run."""
        self.shown = references
        fits = sum(map(len, references)) <= self._checkpoints.max_bytes
        stored = references if fits else ()
        return None if stored == self._record.shown else Update(shown=stored)

    async def _note(self, reference: str, image: OpenedImage) -> None:
        """The first hash stays, or a change between two attempts would go unnoticed."""
        if (name := _name_of(reference)) not in self._hashes:
            self._hashes[name] = image.hash
            await self._checkpoints.save(Update(images=self._hashes))


def _name_of(reference: str) -> str:
    return reference if is_url(reference) else os.path.abspath(os.path.expanduser(reference))
