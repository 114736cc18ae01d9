"""redraft as an engine of pydantic-ai's durable execution. The agent keeps its own loop."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from typing import Any

from pydantic_ai import DeferredToolRequests, DeferredToolResults, RunContext
from pydantic_ai.durable_exec import (
    JSON_CODEC,
    BaseDurabilityCapability,
    DurabilityEngineSpec,
    DurableOperationId,
    JournalCallableOperationBackend,
    ModelRequestId,
    RoleBasedOperationConfig,
    ToolsetCallToolId,
)
from pydantic_ai.messages import ModelResponse
from pydantic_ai.models import Model, ModelRequestContext

from redraft.context.agents.models import metered, model_named
from redraft.context.agents.units import AgentRun
from redraft.session.setbacks import Fail, Suspend

_NAME = "agent"
"""The same for all, because a run's keys already say which agent it is."""


class _Backend(JournalCallableOperationBackend[None]):
    def __init__(self, run: AgentRun) -> None:
        config = RoleBasedOperationConfig(model=None, event=None, capability=None, tool=None)
        super().__init__(agent_name=_NAME, config=config)
        self._run = run

    async def execute(
        self,
        *,
        operation_id: DurableOperationId,
        name: str,
        body: Callable[[], Awaitable[object]],
        cache_key: tuple[object, ...],
        config: None,
    ) -> object:
        if isinstance(operation_id, ModelRequestId):
            return await self._run.request(body)
        ctx = next((each for each in cache_key if isinstance(each, RunContext)), None)
        tool = ctx.tool_name if ctx and isinstance(operation_id, ToolsetCallToolId) else None
        unit = name.removeprefix(f"{_NAME}__")
        return await self._run.step(unit, ctx.tool_call_id if ctx else None, tool, body)


class Durability(BaseDurabilityCapability[Any]):
    """The capability that `ctx.run_agent` adds to one run."""

    engine_spec = DurabilityEngineSpec(
        engine_name="redraft",
        durable_unit_noun="checkpoint",
        durable_container_noun="job",
        codec=JSON_CODEC,
        serialization_failure=lambda error: Fail(
            f"A tool's result cannot be stored as JSON: {error}"
        ),
        control_flow_error_types=(Suspend,),
    )

    def __init__(self, run: AgentRun) -> None:
        super().__init__(name=_NAME)
        self._run = run

    @property
    def in_durable_context(self) -> bool:
        """Always, because it is made within a pass."""
        return True

    def get_durable_operation_backend(self) -> _Backend:
        """What turns each unit of the agent's work into a checkpoint."""
        return _Backend(self._run)

    def get_wrapper_model(self, model: Model) -> Model | None:
        """Puts the meter around whichever model sends a request."""
        return metered(self._run, model) if self._run.is_requesting else None

    async def resolve_model_id(self, ctx: Any, *, model_id: str) -> Model | None:
        """A model's name means what it means to `ctx.chat`."""
        known = await super().resolve_model_id(ctx, model_id=model_id)
        return known if known or model_id == "test" else await model_named(self._run, model_id)

    async def wrap_model_request(
        self, ctx: RunContext[Any], *, request_context: ModelRequestContext, handler: Any
    ) -> ModelResponse:
        """Notes the conversation, and lets the request use any model."""
        self._run.history = ctx.messages
        return await super().wrap_model_request(
            ctx, request_context=self._allowed(request_context), handler=handler
        )

    async def prepare_model_request(
        self, ctx: RunContext[Any], request_context: ModelRequestContext
    ) -> ModelRequestContext:
        """Lets a fallback use any model."""
        return await super().prepare_model_request(ctx, self._allowed(request_context))

    async def before_model_request(
        self, ctx: RunContext[Any], request_context: ModelRequestContext
    ) -> ModelRequestContext:
        """Lets a hook choose any model."""
        return await super().before_model_request(ctx, self._allowed(request_context))

    async def handle_deferred_tool_calls(
        self, ctx: RunContext[Any], *, requests: DeferredToolRequests
    ) -> DeferredToolResults | None:
        """Asks a person about each call that needs approval, if no handler of the agent's has answered."""
        self._run.history = ctx.messages
        said = {call.tool_call_id: await self._run.is_approved(call) for call in requests.approvals}
        return requests.build_results(approvals=said) if said else None

    def _allowed(self, request: ModelRequestContext) -> ModelRequestContext:
        """The base refuses a model that another process could not find. Here there is no other."""
        self.register_model(f"model-{id(request.model)}", request.model)
        return request
