"""`Context`: what a job's functions can see and do."""

from __future__ import annotations

import asyncio
import functools
from collections.abc import Awaitable, Callable, Coroutine, Mapping
from typing import TYPE_CHECKING, Any, Literal, TypeVar, cast, overload

from redraft.context import chat, questions
from redraft.context.feedback import with_feedback
from redraft.context.own_calls import OwnCalls, check_tokens, usage_from
from redraft.context.plan_view import PlanView
from redraft.context.scope import Scope
from redraft.errors import Conflict, InvalidInput
from redraft.jobs.functions import adapter, call, event_loop, return_adapter
from redraft.jobs.values import plain, typed
from redraft.llm.request import NO_MODEL, Message, Request
from redraft.session.attempt import Attempt
from redraft.session.identity import digest
from redraft.session.result import Result, result_of
from redraft.session.setbacks import Refused, Suspend
from redraft.session.status import Reason

if TYPE_CHECKING:
    from redraft.context.work import Work
    from redraft.session.plan import Move
    from redraft.settings import Settings

T = TypeVar("T")
Method = TypeVar("Method", bound=Callable[..., Coroutine[Any, Any, Any]])
Caller = Literal["generator", "scorer", "step"]


def _also_from_threads(method: Method) -> Method:
    """In a plain `def`, the method blocks and gives its value, with no `await`."""

    @functools.wraps(method)
    def either(self: Context, *args: Any, **kwargs: Any) -> Any:
        call = self._noting_suspension(method(self, *args, **kwargs))
        running = asyncio._get_running_loop()
        if running is self._loop:
            return call
        in_sequence = running is None and event_loop.get(None) is self._loop
        future = asyncio.run_coroutine_threadsafe(self._for_thread(call, in_sequence), self._loop)
        return asyncio.wrap_future(future) if running else future.result()

    return cast(Method, either)


class Context:
    """The last argument of every function of a job.

    `step`, `chat`, `ask`, `reserve` and `charge` are awaited in an `async def`, and called
    directly in a plain `def`.
    """

    def __init__(
        self,
        work: Work,
        name: str,
        caller: Caller,
        *,
        candidate: int = 0,
        messages: list[Message] | None = None,
        sees: frozenset[str] | None = None,
    ) -> None:
        self.messages: list[Message] = [] if messages is None else messages
        """This attempt's conversation so far. `chat` sends it."""
        self.candidate = candidate
        """Which of the policy's `candidates` this is, from 0."""
        self._work, self._name, self._caller, self._sees = work, name, caller, sees
        self._scope = Scope(f"{caller}:{name}", candidate)
        self._loop = asyncio.get_running_loop()
        self._moves: list[Move] = []
        self._own_calls = OwnCalls(work)
        self._suspension: Suspend | None = None
        self._advised = False
        self._model: str | None = None

    @property
    def session_id(self) -> str:
        return self._work.record.id

    @property
    def settings(self) -> Settings:
        """The settings of the worker that runs this pass."""
        return self._work.settings

    @property
    def attempt(self) -> int:
        """Counts from 1, and from 1 again at each step of a plan."""
        return self._work.progress.attempts + 1

    @property
    def feedback(self) -> str | None:
        """The last score's feedback, or a reviewer's note."""
        return self._work.progress.feedback

    @property
    def history(self) -> list[Attempt]:
        """The earlier attempts (at this step of a plan). The last five carry their `draft`."""
        earlier = self._work.record.attempts(self._work.progress.attempts)
        return [self._with_draft(attempt, attempt.draft) for attempt in earlier]

    @property
    def best(self) -> Attempt | None:
        """The best attempt so far, with its `draft`."""
        progress, record = self._work.progress, self._work.record
        if progress.best is None:
            return None
        attempt = record.attempts(progress.total - progress.best.number + 1)[0]
        return self._with_draft(attempt, record.json("best"))

    @property
    def model(self) -> str | None:
        """The model that `chat` calls by default: the ladder's rung, the judge's, or the setting."""
        settings, policy = self._work.settings, self._work.policy
        if self._caller == "scorer":  # one judge for all attempts, or scores would not compare
            return settings.judge_model or settings.model or policy.model(1)
        return policy.model(self.attempt) or settings.model

    @property
    def outputs(self) -> dict[str, Any]:
        """What the flow's steps returned, by name. A step sees those that it waits for."""
        steps = self._work.job.flow.steps
        return {
            name: None if output.value is None else typed(steps[name].callee.returns, output.value)
            for name, output in self._work.steps.items()
            if self._sees is None or name in self._sees
        }

    @functools.cached_property
    def plan(self) -> PlanView:
        if self._work.plan is None:
            raise Conflict(f"The job '{self._work.job.name}' has no plan at this point.")
        return PlanView(self._work.plan, None if self._caller == "step" else self._moves)

    @property
    def findings(self) -> Any:
        """What the job's inspector returned, for the planner and the progress check."""
        return self._work.findings

    @property
    def result(self) -> Result:
        """The session as a caller sees it. In a post step, this has the verdict."""
        return self._work.job.typed_result(result_of(self._work.record))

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
        work, scope, returns = self._work, self._scope.innermost(), return_adapter(fn)
        key = scope.key(f"step:{name}", (args, kwargs), once=once, shared=True)
        async with work.journal.lock(key):
            if key not in work.journal:
                inner = Scope(key, self.candidate, scope)
                try:
                    with work.journal.working():
                        with inner.running(work.journal, work.progress.errors):
                            value = plain(returns, await call(fn, *args, **kwargs))
                        event = work.event("step", name, state="finished")
                        await work.journal.put(
                            key, value, f"The output of step '{name}'", event=event
                        )
                except Exception as error:
                    scope.step_failed(error)
                    raise
        scope.passed(key, reply=False)
        return typed(returns, work.journal[key])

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
        system: str | None = None,
        model: str | None = None,
        max_tokens: int | None = None,
        temperature: float | None = None,
        stream: bool = False,
        history: bool = True,
        once: bool = False,
        settings: Mapping[str, Any] | None = None,
    ) -> Any:
        """Send `messages` and `prompt` to a model. Gives text, or a value of the type `output`.

        The call is budgeted, counted and checkpointed. In a generator it carries the last feedback
        and joins `messages`; `history=False` makes it a call apart, with neither. `stream` logs
        the text as events. `settings` are more of pydantic-ai's model settings.
        """
        work, scope = self._work, self._scope.innermost()
        key = scope.key("chat", (prompt, system, model), once=once)
        converses = history and self._caller == "generator"
        turns = [] if prompt is None else [Message("user", prompt)]
        if converses and not self._advised:
            turns = with_feedback(work, prompt)
        shape = None if output is str else adapter(output)
        schema = shape and chat.reply_schema(shape)
        opening = [Message("system", system)] if system else []
        opening += [chat.schema_message(schema)] if schema else []
        sent = adapter(list[Message]).validate_python([*(self.messages if history else ()), *turns])
        if not sent:
            raise InvalidInput("ctx.chat needs a prompt, or messages from the flow's steps.")
        if sent[-1].role == "assistant":
            sent.append(Message("user", "Now give the final answer."))
        request = Request(
            self._chosen(model),
            [*opening, *sent],
            check_tokens(max_tokens or work.settings.max_output_tokens, "max_tokens"),
            work.policy.timeout,
            schema,
            self._sampling(settings, temperature),
        )
        async with work.journal.lock(key):
            reply = await chat.reply_to(work, key, request, self._name if stream else None)
        scope.passed(key, reply=True)
        if converses and scope is self._scope:
            self.messages += [*turns, Message("assistant", reply["text"])]
            self._advised, self._model = True, request.model
        return chat.value_of(reply, shape, request.max_tokens)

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
        if self._work.record.status.final:
            raise Conflict("A post step cannot ask a question: the session has finished.")
        scope = self._scope.innermost()
        # By its text, so that a later attempt on another branch does not take this answer.
        key = scope.key(f"ask~{digest(question, 8)}" if once else "ask", question, once=once)
        value = await questions.answer_to(
            self._work, key, question, adapter(answer), timeout, default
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

        If it does not fit, the session waits or stops here. Follow the call with `charge`: a hold
        that is never charged counts as fully spent.
        """
        scope, chosen = self._scope.innermost(), model or self.model or ""
        await self._own_calls.reserve(scope, chosen, input_tokens, output_tokens, cost)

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

        `usage` is a usage object of pydantic-ai or of the OpenAI or Anthropic SDK. Without `cost`,
        the model's price decides.
        """
        used = usage_from(usage, input_tokens, output_tokens, cost)
        await self._own_calls.charge(used, model, self.model or "", priced=cost is not None)

    async def _run(self, function: Callable[[], Awaitable[T]]) -> T:
        """Run the user's function that this context belongs to."""
        self._scope.owner = asyncio.current_task()
        try:
            with self._scope.running(self._work.journal, self._work.progress.errors):
                value = await function()
        except (Exception, BaseExceptionGroup):
            if self._suspension is None:
                raise
        if self._suspension:  # even `except BaseException` in the job cannot swallow a pause
            raise self._suspension
        return value

    async def _noting_suspension(self, call: Awaitable[T]) -> T:
        try:
            return await call
        except Suspend as suspension:
            self._suspension = self._suspension or suspension
            raise

    async def _for_thread(self, call: Awaitable[T], in_sequence: bool) -> T:
        if in_sequence:
            self._scope.innermost().owner = asyncio.current_task()
        return await call

    def _chosen(self, model: str | None) -> str:
        if chosen := model or self.model:
            return chosen
        raise Refused(Reason.BAD_MODEL, NO_MODEL)

    def _sampling(
        self, settings: Mapping[str, Any] | None, temperature: float | None
    ) -> dict[str, Any]:
        sampling = dict(settings or {}) | (
            {} if temperature is None else {"temperature": temperature}
        )
        if self._caller == "generator" and self._work.progress.repeated:
            sampling.pop("seed", None)
            sampling["temperature"] = max(1.0, sampling.get("temperature", 0))
        return sampling

    def _with_draft(self, attempt: Attempt, draft: Any) -> Attempt:
        return attempt.model_copy(update={"draft": self._work.job.typed_draft(draft)})
