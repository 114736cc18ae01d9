"""`Invocation`: one call of one of a job's functions, as the run sees it."""

from __future__ import annotations

import asyncio
import json
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any, TypeVar

from redraft.core.calls import Caller
from redraft.core.interruptions import Suspend
from redraft.core.plan import Move
from redraft.engine.checkpoints import Scope
from redraft.engine.own_calls import OwnCalls
from redraft.engine.services import Services
from redraft.engine.state import SessionState
from redraft.jobs import django_connections
from redraft.jobs.functions import event_loop, running_loop
from redraft.llm.replies import ModelOutput
from redraft.llm.request import Message, Request

T = TypeVar("T")


class Invocation:
    """The state behind one `Context`. The job sees the `Context`, and the run sees this."""

    def __init__(
        self,
        services: Services,
        session: SessionState,
        caller: Caller,
        name: str,
        *,
        candidate: int = 0,
        sees: frozenset[str] | None = None,
    ) -> None:
        self.services, self.session, self.caller, self.name = services, session, caller, name
        self.sees = sees
        """The flow's steps whose outputs it may read. None means all of them."""
        self.scope = Scope(f"{caller}:{name}", candidate)
        self.own_calls = OwnCalls(session, services, f"{caller}:{name}")
        self.moves: list[Move] = []
        """The moves on the plan that the function has asked for."""
        self.model_used: str | None = None
        """The model that last answered in a generator's own conversation."""
        self.replies_with_text: list[bool] = []
        """For each reply that the function got as text, whether it had any."""
        self.last_reply: ModelOutput | None = None
        """The latest reply, which has its checkpoint."""
        self.has_sent_examples = False
        self.answer: Any = None
        """What a generator last got from its own conversation."""
        self.asked: list[Message] = []
        """What a generator has asked in its own conversation, without the feedback."""
        self.images: dict[str, None] = {}
        """The images that the function has sent, in order."""
        self.agent_messages: list[Message] = []
        """What its agents have said and been told."""
        self.agent_model: str | None = None
        self.meanings: list[tuple[BaseException, Exception]] = []
        """Errors that the function may catch as they are, each with what it means if it does not."""
        self._loop = asyncio.get_running_loop()
        self._suspension: Suspend | None = None

    @property
    def kind(self) -> str:
        """The same for the calls of one function, whose replies are of a like length."""
        return f"{self.caller}:{self.name.partition('@')[0]}"

    @property
    def plain_name(self) -> str:
        """The name of the job, scorer or step, as its user knows it."""
        return self.name.lstrip("@").partition("@")[0]

    @property
    def attempt_number(self) -> int | None:
        """The attempt that it works for. None in a post step, or when a rerun scores a draft again."""
        record = self.session.record
        return None if record.in_post_steps or record.rescore else self.session.progress.total + 1

    def about(self, request: Request) -> str:
        """What the history says of one of its calls, as JSON."""
        about = {"name": self.plain_name, "number": self.attempt_number}
        if request.is_apart or request.of_agent:
            about["apart"] = True
        return json.dumps(about)

    @property
    def writer(self) -> str | None:
        """The model that a generator's draft came from."""
        return self.model_used or self.agent_model

    async def run(self, function: Callable[[], Awaitable[T]]) -> T:
        """Run the user's function, so that no `except` in it can swallow a pause."""
        self.scope.owner = asyncio.current_task()
        try:
            with self.session.within(self.scope):
                value = await self._metered(function)
        except (Exception, BaseExceptionGroup):
            if self._suspension is None:
                raise
        if self._suspension:
            raise self._suspension
        return value

    def on_loop(self, work: Coroutine[Any, Any, Any]) -> Any:
        """Run a method of `Context` on the run's loop, from wherever the job called it.

        Async code gets something to await. A plain `def`, in its thread, blocks and gets the value.
        """
        call, running = self._noting_suspension(work), running_loop()
        if running is self._loop:
            return call
        if running is None:
            django_connections.before_a_wait()
        in_sequence = running is None and event_loop.get(None) is self._loop
        future = asyncio.run_coroutine_threadsafe(self._for_thread(call, in_sequence), self._loop)
        if running:
            return asyncio.wrap_future(future)
        return future.result()

    async def _metered(self, function: Callable[[], Awaitable[T]]) -> T:
        try:
            value = await function()
        except Exception as error:
            meant = next((meant for raised, meant in self.meanings if raised is error), error)
            interruption = await self.own_calls.failed(meant)
            self.own_calls.forget()
            if interruption is error:
                raise
            raise interruption from error
        await self.own_calls.returned()
        return value

    async def _noting_suspension(self, call: Awaitable[T]) -> T:
        try:
            return await call
        except Suspend as suspension:
            if self._suspension is None:
                self._suspension = suspension
            raise

    async def _for_thread(self, call: Awaitable[T], in_sequence: bool) -> T:
        if in_sequence:
            self.scope.innermost().owner = asyncio.current_task()
        return await call
