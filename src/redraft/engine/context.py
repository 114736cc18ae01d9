"""`Context`: what a job's functions can see and do."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Awaitable, Callable, Coroutine, Iterable, Mapping
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, TypeVar, cast, overload

from redraft.core.attempt import Attempt
from redraft.core.errors import Conflict, InvalidInput
from redraft.core.ids import digest
from redraft.core.images import references, with_bytes
from redraft.core.interruptions import NamedFailure
from redraft.core.plan import Frame, Move, Plan, PlanStep, push
from redraft.core.post_steps import PostEvent
from redraft.core.result import Result, result_of
from redraft.core.status import Reason
from redraft.engine import chat, questions
from redraft.engine.checkpoints import Checkpoint, Scope
from redraft.engine.feedback import feedback_style, told, with_feedback
from redraft.engine.invocation import Invocation
from redraft.engine.own_calls import billed_from, check_tokens
from redraft.examples.rules import turns_of
from redraft.jobs.code_hashes import call_site
from redraft.jobs.functions import (
    adapter,
    call,
    parse_reply,
    plain_with_images,
    return_adapter,
    typed,
)
from redraft.llm import json_replies
from redraft.llm.request import NO_MODEL, Message, Request, message

if TYPE_CHECKING:
    from pydantic_ai import Agent, AgentRunResult

    from redraft.core.settings import Settings

T = TypeVar("T")
Method = TypeVar("Method", bound=Callable[..., Coroutine[Any, Any, Any]])


_site: ContextVar[str] = ContextVar("site")
"""Where in the job's code the method that is running was called from."""


class PlanView:
    """`ctx.plan`: the session's plan, and the moves that a job can make on it.

    A move takes effect when this attempt is committed, in place of the retry or the advance.

    One that is not possible raises `Conflict` at once.
    """

    def __init__(self, plan: Plan, moves: list[Move] | None) -> None:
        self._plan = self._after = plan
        self._moves = moves

    @property
    def current_step_text(self) -> str:
        """The text of the step that this attempt is for."""
        return self._plan.current.text

    @property
    def position(self) -> int:
        """The current step's place among all the steps, from 0."""
        return self._plan.position

    @property
    def steps(self) -> list[PlanStep]:
        """Every step of the plan, in order."""
        return list(self._plan.steps)

    @property
    def frames(self) -> list[Frame]:
        """The stack of workflows. The last is the current one."""
        return self._plan.frames

    @property
    def context(self) -> Any:
        """The current workflow's context."""
        return self._plan.workflows[self._plan.current.path[-1]].context

    @property
    def outputs(self) -> list[Any]:
        """The best draft of each earlier step that ran, as JSON values."""
        return [step.output for step in self._plan.scored(stop=self._plan.position)]

    def advance(self) -> None:
        """Go to the next step, whatever this draft scores."""
        self._move(Move(kind="advance"))

    def back(self) -> None:
        """Run the previous step again, and then this one."""
        self._move(Move(kind="back"))

    def push(self, name: str, steps: Iterable[str], context: Any = None) -> None:
        """Run a nested workflow next. If this step does not pass, it runs again afterwards."""
        self._move(push(name, steps, context))

    def break_out(self) -> None:
        """Skip the rest of the current workflow."""
        self._move(Move(kind="break_out"))

    def restart(self) -> None:
        """Run the plan again from its first step, as the planner made it."""
        self._move(Move(kind="restart"))

    def _move(self, move: Move) -> None:
        if self._moves is None:
            raise Conflict("Only a job's generator and its scorers can move its plan.")
        self._after = self._after.moved(move)
        self._moves.append(move)


async def _from(site: str, method: Awaitable[T]) -> T:
    _site.set(site)
    return await method


def _also_from_threads(method: Method) -> Method:
    """In a plain `def`, the method blocks and gives its value, with no `await`."""

    @functools.wraps(method)
    def either(self: Context, *args: Any, **kwargs: Any) -> Any:
        site = call_site(inspect.currentframe().f_back)  # type: ignore[union-attr]
        return self._invocation.on_loop(_from(site, method(self, *args, **kwargs)))

    return cast(Method, either)


class Context:
    """The last argument of every function of a job.

    `step`, `chat`, `run_agent`, `ask`, `reserve` and `charge` are awaited in an `async def`, and
    called directly in a plain `def`.
    """

    def __init__(self, invocation: Invocation, messages: list[Message] | None = None) -> None:
        self.messages: list[Message] = [] if messages is None else messages
        """This attempt's conversation so far. `chat` sends it."""
        self.candidate = invocation.scope.candidate
        """Which of the policy's `candidates` this is, from 0."""
        self._invocation, self._session = invocation, invocation.session

    @property
    def session_id(self) -> str:
        """The id of the session."""
        return self._session.record.id

    @property
    def settings(self) -> Settings:
        """The settings of the worker."""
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
        return self._session.scoring.rules if self._session.policy.tell_checks else ""

    @property
    def kept_fields(self) -> dict[str, Any]:
        """The fields of the last draft that held their checks. They replace the next draft's."""
        return dict(self._session.kept_fields)

    @property
    def images(self) -> list[str]:
        """In a scorer, the images that the generator sent for this draft. `chat` takes them as they are."""
        return [*self._session.images.shown]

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
        return self._with_draft(record.attempt(progress.best.number), record.best_draft)

    @property
    def model(self) -> str | None:
        """The model that `chat` calls by default: the ladder's rung, the judge's, or the setting."""
        settings, policy = self.settings, self._session.policy
        if self._invocation.caller == "scorer":
            # One judge for all attempts, or scores would not compare.
            return settings.judge_model or settings.model or policy.model(1)
        if chosen := self._session.chosen:
            return chosen.choice.model or None
        return policy.model(self.attempt) or settings.model

    @property
    def outputs(self) -> dict[str, Any]:
        """What the flow's steps returned, by name. A step sees those that it waits for."""
        steps, sees = self._session.job.flow.steps, self._invocation.sees
        outputs = {}
        for name, output in self._session.steps.items():
            if sees is None or name in sees:
                value = output.value
                outputs[name] = (
                    None if value is None else typed(steps[name].function.returns, value)
                )
        return outputs

    @functools.cached_property
    def plan(self) -> PlanView:
        """Where the session stands in its plan. Raises `Conflict` if it has none."""
        if self._session.plan is None:
            raise Conflict(f"The job '{self._session.job.name}' has no plan at this point.")
        moves = None if self._invocation.caller == "step" else self._invocation.moves
        return PlanView(self._session.plan, moves)

    @property
    def findings(self) -> Any:
        """What the job's inspector returned, for the planner and the progress check."""
        return self._session.findings

    @property
    def result(self) -> Result:
        """The session as a caller sees it. In a post step, this has the verdict."""
        return self._session.job.typed_result(result_of(self._session.record))

    @property
    def event(self) -> PostEvent | None:
        """In a post step, what it is called for: "result", "review" or "undo"."""
        record = self._session.record
        if not record.in_post_steps:
            return None
        return self._session.job.flow.steps[self._invocation.plain_name].hears(record.post_events)

    def _with_draft(self, attempt: Attempt, draft: Any) -> Attempt:
        job = self._session.job
        draft = job.text_as_draft(draft) if attempt.flaw else draft
        feedback = told(self._session, attempt.feedback)
        return attempt.model_copy(update={"draft": job.typed_draft(draft), "feedback": feedback})

    @overload
    async def step(
        self,
        name: str,
        fn: Callable[..., Awaitable[T]],
        /,
        *args: Any,
        once: bool = False,
        **kwargs: Any,
    ) -> T: ...
    @overload
    async def step(
        self, name: str, fn: Callable[..., T], /, *args: Any, once: bool = False, **kwargs: Any
    ) -> T: ...
    @_also_from_threads
    async def step(
        self, name: str, fn: Callable[..., Any], /, *args: Any, once: bool = False, **kwargs: Any
    ) -> Any:
        """Run `fn(*args, **kwargs)` and checkpoint its value, typed by its return annotation.

        A replay of this attempt gets the stored value. With `once`, so does every later attempt.
        """
        session = self._session
        scope = self._invocation.scope.innermost()
        returns = return_adapter(fn)
        key = self._key(f"step:{name}", (args, kwargs), once=once, shared=True)

        async def run() -> Checkpoint:
            with session.within(Scope(key, self.candidate, scope)):
                value = plain_with_images(returns, await call(fn, *args, **kwargs))
            return Checkpoint(value, event=session.event("step", name, state="finished"))

        try:
            stored = await session.checkpoints.once(key, f"The output of step '{name}'", run)
        except Exception as error:
            scope.step_failed(error)
            raise
        scope.passed(key, reply=False)
        return with_bytes(typed(returns, stored))

    @overload
    async def chat(self, prompt: str | None = None, *, output: type[T], **options: Any) -> T: ...
    @overload
    async def chat(self, prompt: str | None = None, **options: Any) -> str: ...
    @_also_from_threads  # type: ignore[misc]
    async def chat(
        self,
        prompt: str | None = None,
        *,
        output: Any = str,
        json_schema: Mapping[str, Any] | None = None,
        system: str | None = None,
        model: str | None = None,
        max_tokens: int | None = None,
        temperature: float | None = None,
        stream: bool = False,
        history: bool = True,
        once: bool = False,
        settings: Mapping[str, Any] | None = None,
        images: Any = (),
    ) -> Any:
        """Send `messages` and `prompt` to a model. Gives text, or a value of the type `output`.

        The call is budgeted, counted and checkpointed. In a generator it carries the last feedback
        and any examples, and joins `messages`; `history=False` makes it a call apart, with none of that.
        `stream` logs the text as events. `settings` are more of pydantic-ai's model settings.
        `images` are paths, URLs or bytes, and go with the prompt.

        With `json_schema`, a server that can do so holds the text to that schema; the prompt should
        ask for it too. A reply that is cut off, broken off, filtered or refused raises `ValueError`,
        which in a generator spends the attempt. An empty reply gives "", but cannot make a draft.
        """
        session, scope = self._session, self._invocation.scope.innermost()
        images = references(images)
        key = self._key("chat", (prompt, system, model, *images), once=once)
        converses = history and self._invocation.caller == "generator"
        turns = [] if prompt is None else [Message("user", prompt)]
        if converses and self._invocation.model_used is None:
            turns = with_feedback(session, prompt)
        if images:
            asked = "" if prompt is None else turns.pop(0).content
            turns.insert(0, message("user", asked, images))
            self._invocation.images |= dict.fromkeys(images)
        shape = None if output is str else adapter(output)
        schema = json_replies.reply_schema(shape.json_schema()) if shape else None
        opening = [Message("system", system)] if system else []
        if schema:
            opening.append(json_replies.schema_message(schema))
        sent = adapter(list[Message]).validate_python([*(self.messages if history else ()), *turns])
        if not sent:
            raise InvalidInput("ctx.chat needs a prompt, or messages from the flow's steps.")
        if sent[-1].role == "assistant":
            sent.append(Message("user", "Now give the final answer."))
        request = Request(
            self._chosen(model),
            [*opening, *sent],
            check_tokens(max_tokens or self.settings.max_output_tokens, "max_tokens"),
            session.policy.time_limit,
            schema or json_replies.native_schema(json_schema),
            self._sampling(settings, temperature),
            main_model=session.policy.model(1),
            is_apart=not converses,
        )
        if converses and session.examples_to_send:
            request = request.with_examples(turns_of(session.examples_to_send))
            self._invocation.has_sent_examples = True
        own_limit = bool(max_tokens) or self.settings.fixes_output_limit
        reply = await chat.reply_to(
            self._invocation, key, request, stream=stream, own_limit=own_limit
        )
        scope.passed(key, reply=True)
        if converses and scope is self._invocation.scope:
            self._note_asked(system, prompt)
            self.messages += [*turns, Message("assistant", reply.text)]
            self._invocation.model_used = reply.model or request.model
        self._invocation.replies_with_text.append(reply.flaw != "empty")
        self._invocation.last_reply = reply
        if reply.flaw == "empty" and not shape:
            return ""  # it may be what the job asked for, as in "list any mistakes"
        text = reply.usable_text(request.max_tokens)
        answer: Any = text
        if shape:
            answer = parse_reply(shape, text)
        elif json_schema:
            answer = json_replies.unwrapped(text, json_schema)
        if converses:
            self._invocation.answer = answer
        return answer

    @_also_from_threads
    async def run_agent(
        self,
        agent: Agent[Any, T],
        prompt: Any = None,
        *,
        images: Any = (),
        feedback: bool = True,
        **options: Any,
    ) -> AgentRunResult[T]:
        """Run a pydantic-ai agent, with `options` as for its `run`. Gives pydantic-ai's own result.

        Each request is budgeted, counted and checkpointed as in `chat`, each tool call is
        checkpointed, and one that needs approval pauses for a person. An agent with no model uses
        `model`. In a generator the prompt carries the last `feedback`.
        """
        images = references(images)
        key = self._key("agent", (agent.name, prompt, *images), once=False)
        result: AgentRunResult[T] = await self._invocation.services.run_agent(
            self._invocation, key, agent, prompt, images, self.model, feedback, options
        )
        return result

    @overload
    async def ask(self, question: str, answer: type[T], **options: Any) -> T: ...
    @overload
    async def ask(self, question: str, **options: Any) -> str: ...
    @_also_from_threads  # type: ignore[misc]
    async def ask(
        self,
        question: str,
        answer: Any = str,
        *,
        timeout: float | None = None,
        default: Any = questions.NO_DEFAULT,
        once: bool = False,
    ) -> Any:
        """Pause the session until a person gives a value of the type `answer`.

        After `timeout` seconds the `default` stands in; without one the session expires.
        """
        if self._session.record.in_post_steps:
            raise Conflict("A post step cannot ask a question.")
        scope = self._invocation.scope.innermost()
        # By its text, so that a later attempt on another branch does not take this answer.
        key = self._key(f"ask~{digest(question, 8)}" if once else "ask", question, once=once)
        value = await questions.answer_to(
            self._session, key, question, adapter(answer), timeout, default
        )
        scope.answered()
        return value

    @_also_from_threads
    async def reserve(
        self,
        input_tokens: int = 0,
        output_tokens: int = 0,
        *,
        cost: float | None = None,
        model: str | None = None,
    ) -> None:
        """Hold the most that your own model call can use, under the budgets and rate limits.

        If it does not fit, the session waits or stops here. Follow the call with `charge`: a reservation
        that is never charged counts as fully spent.
        """
        scope = self._invocation.scope.innermost()
        chosen = model or self.model or ""
        await self._invocation.own_calls.reserve(scope, chosen, input_tokens, output_tokens, cost)

    @_also_from_threads
    async def charge(
        self,
        usage: Any = None,
        *,
        input_tokens: int = 0,
        output_tokens: int = 0,
        cost: float | None = None,
        model: str | None = None,
    ) -> None:
        """Count what your own model call used, and release its `reserve`.

        `usage` is a usage object or dict of pydantic-ai or of a provider's SDK, whose cached and
        reasoning tokens count too. Without `cost`, the cost in it or the model's price decides.
        """
        billed = billed_from(usage, input_tokens, output_tokens, cost)
        await self._invocation.own_calls.charge(
            billed, usage, model, self.model or "", priced=cost is not None
        )

    def _note_asked(self, system: str | None, prompt: str | None) -> None:
        asked = self._invocation.asked
        if not asked:
            asked += self.messages
        if system:
            asked.append(Message("system", system))
        if prompt:
            asked.append(Message("user", prompt))

    def _key(self, name: str, arguments: Any, *, once: bool, shared: bool = False) -> str:
        site = f"{self._session.job.version}:{_site.get()}"
        scope = self._invocation.scope.innermost()
        return scope.key(self._session.checkpoints, name, arguments, site, once=once, shared=shared)

    def _chosen(self, model: str | None) -> str:
        if chosen := model or self.model:
            return chosen
        raise NamedFailure(Reason.BAD_MODEL, NO_MODEL)

    def _sampling(
        self, settings: Mapping[str, Any] | None, temperature: float | None
    ) -> dict[str, Any]:
        sampling = dict(settings or {})
        if temperature is not None:
            sampling["temperature"] = temperature
        if self._invocation.caller != "generator":
            return sampling
        if self._session.policy.temperature is not None:
            sampling.setdefault("temperature", self._session.policy.temperature)
        if self._session.progress.repeated:
            sampling.pop("seed", None)
            sampling["temperature"] = max(1.0, sampling.get("temperature", 0))
        return sampling
