"""The half of `Context` that only reads: where the session stands, and what it has done."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING, Any

from redraft.context.feedback import feedback_style, told
from redraft.context.invocation import Invocation
from redraft.context.plan_view import PlanView
from redraft.errors import Conflict
from redraft.jobs.values import typed
from redraft.llm.request import Message
from redraft.session.attempt import Attempt
from redraft.session.result import Result, result_of

if TYPE_CHECKING:
    from redraft.settings import Settings


class SessionView:
    """What a job's function can see of its session."""

    def __init__(self, invocation: Invocation, messages: list[Message] | None = None) -> None:
        self.messages: list[Message] = [] if messages is None else messages
        """This attempt's conversation so far. `chat` sends it."""
        self.candidate = invocation.scope.candidate
        """Which of the policy's `candidates` this is, from 0."""
        self._invocation, self._session = invocation, invocation.session

    @property
    def session_id(self) -> str:
        """The id of the session that this pass runs."""
        return self._session.record.id

    @property
    def settings(self) -> Settings:
        """The settings of the worker that runs this pass."""
        return self._invocation.services.settings

    @property
    def attempt(self) -> int:
        """Counts from 1, and from 1 again at each step of a plan."""
        return self._session.progress.attempts + 1

    @property
    def feedback(self) -> str | None:
        """The last score's feedback, or a reviewer's note. None if a fresh sample was chosen."""
        session = self._session
        is_fresh = session.policy.feedback == "learned" and feedback_style(session) == "none"
        return None if is_fresh else told(session, session.progress.feedback)

    @property
    def rules(self) -> str:
        """The job's checks in words, one to a line, to put in a prompt. Empty without `tell_checks`."""
        if not self._session.policy.tell_checks:
            return ""
        lines = (line for checks in self._session.checks for line in checks.rules())
        return "\n".join(dict.fromkeys(lines))

    @property
    def kept_fields(self) -> dict[str, Any]:
        """The fields of the last draft that held their checks. They replace the next draft's."""
        return dict(self._session.kept_fields)

    @property
    def images(self) -> list[str]:
        """In a scorer, the pictures that the generator sent for this draft. `chat` takes them as they are."""
        return [*self._session.pictures.shown]

    @property
    def history(self) -> list[Attempt]:
        """The earlier attempts (at this step of a plan). The last five carry their `draft`."""
        earlier = self._session.record.attempts(self._session.progress.attempts)
        return [self._with_draft(attempt, attempt.draft) for attempt in earlier]

    @property
    def best(self) -> Attempt | None:
        """The best attempt so far, with its `draft`."""
        progress, record = self._session.progress, self._session.record
        if progress.best is None:
            return None
        attempt = record.attempts(progress.total - progress.best.number + 1)[0]
        return self._with_draft(attempt, record.best_draft)

    @property
    def model(self) -> str | None:
        """The model that `chat` calls by default: the ladder's rung, the judge's, or the setting."""
        settings, policy = self.settings, self._session.policy
        if (
            self._invocation.caller == "scorer"
        ):  # one judge for all attempts, or scores would not compare
            return settings.judge_model or settings.model or policy.model(1)
        if chosen := self._session.chosen:
            return chosen.choice.model or None
        return policy.model(self.attempt) or settings.model

    @property
    def outputs(self) -> dict[str, Any]:
        """What the flow's steps returned, by name. A step sees those that it waits for."""
        steps = self._session.job.flow.steps
        return {
            name: None
            if output.value is None
            else typed(steps[name].function.returns, output.value)
            for name, output in self._session.steps.items()
            if self._invocation.sees is None or name in self._invocation.sees
        }

    @functools.cached_property
    def plan(self) -> PlanView:
        """Where the session stands in its plan. Raises `Conflict` if it has none."""
        if self._session.plan is None:
            raise Conflict(f"The job '{self._session.job.name}' has no plan at this point.")
        return PlanView(
            self._session.plan,
            None if self._invocation.caller == "step" else self._invocation.moves,
        )

    @property
    def findings(self) -> Any:
        """What the job's inspector returned, for the planner and the progress check."""
        return self._session.findings

    @property
    def result(self) -> Result:
        """The session as a caller sees it. In a post step, this has the verdict."""
        return self._session.job.typed_result(result_of(self._session.record))

    def _with_draft(self, attempt: Attempt, draft: Any) -> Attempt:
        job = self._session.job
        draft = job.text_as_draft(draft) if attempt.flaw else draft
        feedback = told(self._session, attempt.feedback)
        return attempt.model_copy(update={"draft": job.typed_draft(draft), "feedback": feedback})
