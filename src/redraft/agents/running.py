"""Runs the user's agent under redraft's durability, and says what its end means for the attempt."""

from __future__ import annotations

import copy
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from pydantic_ai import (
    Agent,
    AgentRunResult,
    BinaryContent,
    DeferredToolRequests,
    DeferredToolResults,
    RunContext,
    exceptions,
)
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
from pydantic_ai.toolsets import AbstractToolset, FunctionToolset

from redraft.agents.models import metered, model_named
from redraft.agents.units import AgentRun
from redraft.core.interruptions import Fail, NamedFailure, Suspend
from redraft.core.status import Reason
from redraft.engine.feedback import with_feedback
from redraft.engine.invocation import Invocation
from redraft.llm import agent_requests
from redraft.llm.billing import Billed
from redraft.llm.providers import reply_of
from redraft.llm.replies import FEEDBACK, UnusableReply, outcome_of
from redraft.llm.request import NO_MODEL, Request

_NAME = "agent"
"""The same for all, because a run's keys already say which agent it is."""


async def run_agent(
    invocation: Invocation,
    key: str,
    agent: Agent[Any, Any],
    prompt: Any,
    images: Sequence[str],
    usual_model: str | None,
    feedback: bool,
    options: dict[str, Any],
) -> AgentRunResult[Any]:
    """What `ctx.run_agent` does. The agent's checkpoints stand under `key`."""
    scope = invocation.scope.innermost()
    run = AgentRun(invocation, scope, key)
    writes = invocation.caller == "generator" and scope is invocation.scope
    prompt = await _prompt_for(run, prompt, images, feedback=feedback and writes)
    try:
        return await _run(run, agent, prompt, usual_model, options)
    finally:
        if writes:
            invocation.agent_model = run.model


async def _prompt_for(run: AgentRun, prompt: Any, images: Sequence[str], *, feedback: bool) -> Any:
    """The user's prompt, after its images and before the feedback on the last attempt."""
    turns = with_feedback(run.session, None) if feedback else []
    hint = [turns[-1].content] if turns else []
    if not images and isinstance(prompt, str | None):
        return "\n\n".join(filter(None, [prompt, *hint])) or prompt
    opened = [await run.session.images.open(each) for each in images]
    own = [prompt] if isinstance(prompt, str) else [*(prompt or ())]
    shown = [each for each in own if isinstance(each, BinaryContent) and each.is_image]
    run.invocation.images |= dict.fromkeys([*images, *map(agent_requests.reference_of, shown)])
    return [*(BinaryContent.from_data_uri(each.url) for each in opened), *own, *hint]


async def _run(
    run: AgentRun,
    agent: Agent[Any, Any],
    prompt: Any,
    usual_model: str | None,
    options: dict[str, Any],
) -> AgentRunResult[Any]:
    """`agent.run(prompt, **options)`. An agent with no model of its own gets `usual_model`."""
    options["capabilities"] = [*(options.get("capabilities") or ()), Durability(run)]
    options.setdefault("infer_name", False)
    if agent.model is None and not agent.root_capability.get_model():
        agent = copy.copy(agent)
        agent.model = options.get("model") or usual_model
        if agent.model is None:
            raise NamedFailure(Reason.BAD_MODEL, NO_MODEL)
    try:
        with _with_toolsets(agent, options.pop("toolsets", None) or ()):
            result = await agent.run(prompt, **options)
        run.history = result.all_messages()
    except (Exception, BaseExceptionGroup) as error:
        if interruption := _interruption_in(error, run):
            raise interruption from None
        _note_if_unusable(error, run)
        raise
    finally:
        run.invocation.agent_messages += agent_requests.as_messages(
            agent_requests.turns_in(run.history)
        )
    # pydantic-ai takes text that was cut off or filtered for an answer.
    outcome = outcome_of(reply_of(result.response, Billed()), Request("", (), 0, 0))
    if outcome.flaw != "empty":
        outcome.usable_text(result.response.usage.output_tokens)
    return result


def _with_toolsets(
    agent: Agent[Any, Any], extra: Sequence[AbstractToolset[Any]]
) -> AbstractContextManager[None]:
    """Only a toolset that is the agent's own, and has an id, gets checkpoints. This makes each one so."""
    named: list[AbstractToolset[Any]] = []

    def with_id(leaf: AbstractToolset[Any]) -> AbstractToolset[Any]:
        if isinstance(leaf, FunctionToolset) and leaf.id is None:
            leaf = copy.copy(leaf)
            named.append(leaf)
            leaf._id = f"toolset-{len(named)}"  # noqa: SLF001  # it has no setter
        return leaf

    toolsets = [each.visit_and_replace(with_id) for each in [*agent.toolsets[1:], *extra]]
    return agent.override(toolsets=toolsets) if named or extra else nullcontext()


def _interruption_in(error: BaseException, run: AgentRun) -> BaseException | None:
    """The pause, wait or failure that an error stands for. Of a fallback's errors, one that may pass."""
    errors = [*_leaves(error)]
    found: list[BaseException] = [each for each in errors if isinstance(each, Suspend)]
    found += [
        interruption
        for given, interruption in run.interruptions
        if any(given is each for each in errors)
    ]
    if isinstance(error, exceptions.UserError):
        found.append(Fail(f"The agent cannot run as it is: {error}"))
    return min(found, key=lambda each: isinstance(each, Fail), default=None)


def _note_if_unusable(error: BaseException, run: AgentRun) -> None:
    """A replay would end the same way, so unless the job catches it, it spends the attempt."""
    if isinstance(error, exceptions.UsageLimitExceeded):
        meant = UnusableReply(
            "cut_off", "The agent reached its usage limit with no answer. Take fewer steps."
        )
    elif isinstance(error, exceptions.ContentFilterError):
        meant = UnusableReply("filtered", FEEDBACK["filtered"])
    elif isinstance(error, exceptions.UnexpectedModelBehavior):
        meant = UnusableReply("malformed", f"The agent gave no usable answer: {error.message}")
    else:
        return
    run.invocation.meanings.append((error, meant))


def _leaves(error: BaseException) -> Iterator[BaseException]:
    if isinstance(error, BaseExceptionGroup):
        for each in error.exceptions:
            yield from _leaves(each)
    else:
        yield error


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
        """Always, because it is made within a run."""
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
