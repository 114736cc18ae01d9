"""`Context`: what a job's functions can do. context/view.py has what they can see."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Awaitable, Callable, Coroutine, Mapping
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, TypeVar, cast, overload

from redraft.context import chat, questions
from redraft.context.feedback import with_feedback
from redraft.context.journal import Checkpoint
from redraft.context.own_calls import billed_from, check_tokens
from redraft.context.scope import Scope
from redraft.context.view import SessionView
from redraft.errors import Conflict, InvalidInput
from redraft.jobs.code_hashes import call_site
from redraft.jobs.functions import adapter, call, return_adapter
from redraft.jobs.values import parse_reply, plain_with_pictures, typed
from redraft.llm import reply_schemas
from redraft.llm.request import NO_MODEL, Message, Request, message
from redraft.session.identity import digest
from redraft.session.pictures import references, with_bytes
from redraft.session.setbacks import NamedFailure
from redraft.session.status import Reason

if TYPE_CHECKING:
    from pydantic_ai import Agent, AgentRunResult


T = TypeVar("T")
Method = TypeVar("Method", bound=Callable[..., Coroutine[Any, Any, Any]])


_site: ContextVar[str] = ContextVar("site")
"""Where in the job's code the method that is running was called from."""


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


class Context(SessionView):
    """The last argument of every function of a job.

    `step`, `chat`, `run_agent`, `ask`, `reserve` and `charge` are awaited in an `async def`, and
    called directly in a plain `def`.
    """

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
        session, scope, returns = (
            self._session,
            self._invocation.scope.innermost(),
            return_adapter(fn),
        )
        key = self._key(f"step:{name}", (args, kwargs), once=once, shared=True)

        async def run() -> Checkpoint:
            with Scope(key, self.candidate, scope).running(
                session.journal, session.progress.errors, session.policy.max_errors
            ):
                value = plain_with_pictures(returns, await call(fn, *args, **kwargs))
            return Checkpoint(value, event=session.event("step", name, state="finished"))

        try:
            stored = await session.journal.once(key, f"The output of step '{name}'", run)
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
        and joins `messages`; `history=False` makes it a call apart, with neither. `stream` logs
        the text as events. `settings` are more of pydantic-ai's model settings. `images` are
        paths, URLs or bytes, and go with the prompt.

        With `json_schema`, a server that can do so holds the text to that schema; the prompt should
        ask for it too. A reply that is cut off, broken off, filtered or refused raises `ValueError`,
        which in a generator spends the attempt. An empty reply gives "", but cannot make a draft.
        """
        session, scope = self._session, self._invocation.scope.innermost()
        pictures = references(images)
        key = self._key("chat", (prompt, system, model, *pictures), once=once)
        converses = history and self._invocation.caller == "generator"
        turns = [] if prompt is None else [Message("user", prompt)]
        if converses and self._invocation.model_used is None:
            turns = with_feedback(session, prompt)
        if pictures:
            asked = "" if prompt is None else turns.pop(0).content
            turns.insert(0, message("user", asked, pictures))
            self._invocation.images |= dict.fromkeys(pictures)
        shape = None if output is str else adapter(output)
        schema = shape and reply_schemas.reply_schema(shape.json_schema())
        opening = [Message("system", system)] if system else []
        opening += [reply_schemas.schema_message(schema)] if schema else []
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
            schema or reply_schemas.native_schema(json_schema),
            self._sampling(settings, temperature),
            main_model=session.policy.model(1),
        )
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
        if shape:
            return parse_reply(shape, text)
        return reply_schemas.unwrapped(text, json_schema) if json_schema else text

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
        from redraft.context.agents import running, units

        invocation, pictures = self._invocation, references(images)
        scope = invocation.scope.innermost()
        key = self._key("agent", (agent.name, prompt, *pictures), once=False)
        run = units.AgentRun(invocation, scope, key)
        writes = invocation.caller == "generator" and scope is invocation.scope
        prompt = await running.prompt_for(run, prompt, pictures, feedback=feedback and writes)
        try:
            return await running.run_agent(run, agent, prompt, self.model, options)
        finally:
            invocation.agent_model = run.model if writes else invocation.agent_model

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
        if self._session.record.status.final:
            raise Conflict("A post step cannot ask a question: the session has finished.")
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

        If it does not fit, the session waits or stops here. Follow the call with `charge`: a hold
        that is never charged counts as fully spent.
        """
        scope, chosen = self._invocation.scope.innermost(), model or self.model or ""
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
        return scope.key(self._session.journal, name, arguments, site, once=once, shared=shared)

    def _chosen(self, model: str | None) -> str:
        if chosen := model or self.model:
            return chosen
        raise NamedFailure(Reason.BAD_MODEL, NO_MODEL)

    def _sampling(
        self, settings: Mapping[str, Any] | None, temperature: float | None
    ) -> dict[str, Any]:
        sampling = dict(settings or {}) | (
            {} if temperature is None else {"temperature": temperature}
        )
        if self._invocation.caller == "generator" and self._session.progress.repeated:
            sampling.pop("seed", None)
            sampling["temperature"] = max(1.0, sampling.get("temperature", 0))
        return sampling
