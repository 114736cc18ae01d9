"""One run of an agent, and the checkpoints that its requests, tool calls and approvals get."""

from __future__ import annotations

import asyncio
import json
from collections import Counter
from collections.abc import Awaitable, Callable, Sequence
from typing import Any

from pydantic_ai.messages import ModelMessage, ToolCallPart

from redraft.core.change import Update
from redraft.core.errors import Conflict
from redraft.core.ids import digest
from redraft.core.interruptions import Suspend
from redraft.engine import questions
from redraft.engine.chat import Paid
from redraft.engine.checkpoints import Checkpoint, Scope
from redraft.engine.invocation import Invocation
from redraft.jobs.functions import adapter

Body = Callable[[], Awaitable[object]]


class AgentRun:
    """Checkpoints the work of one `ctx.run_agent`.

    Each key holds a hash of the model's latest response. So tools that run side by side need no
    order, and nothing outlives a response that is asked for anew.
    """

    def __init__(self, invocation: Invocation, scope: Scope, key: str) -> None:
        self.invocation, self.session = invocation, invocation.session
        self.history: Sequence[ModelMessage] = ()
        """The conversation, as of the latest request or pause."""
        self.model: str | None = None
        """The name of the model that answered last."""
        self.interruptions: list[tuple[BaseException, BaseException]] = []
        """Each error that the agent was given, with the interruption that it stands for."""
        self.is_requesting = self._has_replayed = False
        self._scope, self._key, self._turn = scope, key, "start"
        self._taken: Counter[str] = Counter()
        self._unsaved: Paid | None = None
        self._open: set[asyncio.Future[None]] = set()

    @property
    def request_key(self) -> str:
        """The key of the next response. It is the same whichever model gives it."""
        return f"{self._key}/{self._turn}/request"

    async def request(self, body: Body) -> object:
        """The model's next response, which `body` asks for unless it has a checkpoint."""
        checkpoints, key = self.session.checkpoints, self.request_key

        async def run() -> Checkpoint:
            self.is_requesting = True
            try:
                response = await body()
            except Exception:
                await self._save_charge()
                raise
            finally:
                self.is_requesting = False
            paid, self._unsaved = self._unsaved, None
            value, beside = [response, self.model], checkpoints.take_call_entries(self._key)
            if paid is None:
                return Checkpoint(value, beside=beside)
            return Checkpoint(value, paid.charge, update=paid.kept, beside=beside)

        response, self.model = await self._once(key, "The model's reply", run)
        self._scope.passed(key, reply=True)
        self._turn = digest(key + json.dumps(response), 8)
        return response

    async def note_paid(self, paid: Paid, model: str) -> None:
        """Keep a call's charge, to be saved in one step with the response."""
        await self._save_charge()
        self._unsaved, self.model = paid, model

    async def step(self, name: str, call_id: str | None, tool: str | None, body: Body) -> object:
        """What a `tool`, or any other unit of the agent's work, gives. It may use `ctx`, as a step may."""
        session, key = self.session, self._key_for(name, call_id)

        async def run() -> Checkpoint:
            with session.within(Scope(key, self._scope.candidate, self._scope)):
                value = await body()
            return Checkpoint(
                value, event=session.event("step", tool, state="finished") if tool else None
            )

        ended = asyncio.get_running_loop().create_future()
        self._open.add(ended)
        try:
            try:
                value = await self._once(key, f"The result of '{tool or name}'", run)
            finally:
                self._open.remove(ended)
                ended.set_result(None)
        except (Exception, Suspend) as error:
            self._scope.step_failed(error)
            if self._open:  # pydantic-ai would cancel them, and they would run twice
                await asyncio.wait(self._open)
            raise
        self._scope.passed(key, reply=False)
        if tool:  # it may have acted on the world, so no later error has it run again
            self._scope.answered()
        return value

    async def is_approved(self, call: ToolCallPart) -> bool:
        """Whether a person allows a tool call. Until one has said, this pauses the session."""
        if self.session.record.in_post_steps:
            raise Conflict("A post step cannot ask for approval.")
        allowed: bool = await questions.answer_to(
            self.session,
            self._key_for("approval", call.tool_call_id),
            f"May the agent call {call.tool_name} with {call.args_as_json_str()}?",
            adapter(bool),
            None,
            questions.NO_DEFAULT,
        )
        self._scope.answered()
        return allowed

    async def _once(self, key: str, what: str, run: Callable[[], Awaitable[Checkpoint]]) -> Any:
        """An agent has many steps, and only crashes at the same one should count against it.

        Without a replayed step, a new one proves nothing: its keys may differ in every run.
        """
        checkpoints = self.session.checkpoints
        is_replayed = key in checkpoints
        value = await checkpoints.once(key, what, run)
        if not is_replayed:
            self.session.restart_timeout()
        if self._has_replayed and not is_replayed and self.session.record.crashes:
            await checkpoints.save(Update(outlived_crash=True))
        self._has_replayed = is_replayed
        return value

    def _key_for(self, name: str, call_id: str | None) -> str:
        base = f"{self._key}/{self._turn}/{name}~{digest(call_id or '', 4)}"
        self._taken[base] += 1
        return f"{base}#{self._taken[base]}"

    async def _save_charge(self) -> None:
        paid, self._unsaved = self._unsaved, None
        if paid:
            await self.session.checkpoints.save(paid.kept, charge=paid.charge)
