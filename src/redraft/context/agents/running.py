"""Runs the user's agent under redraft's durability, and says what its end means for the attempt."""

from __future__ import annotations

import copy
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from pydantic_ai import Agent, AgentRunResult, BinaryContent, exceptions
from pydantic_ai.toolsets import AbstractToolset, FunctionToolset

from redraft.context.agents.durability import Durability
from redraft.context.agents.units import AgentRun
from redraft.context.feedback import with_feedback
from redraft.llm import agent_requests
from redraft.llm.billing import Billed
from redraft.llm.providers import reply_of
from redraft.llm.replies import FEEDBACK, UnusableReply, outcome_of
from redraft.llm.request import NO_MODEL, Request
from redraft.session.setbacks import Fail, NamedFailure, Suspend
from redraft.session.status import Reason


async def prompt_for(run: AgentRun, prompt: Any, images: Sequence[str], *, feedback: bool) -> Any:
    """The user's prompt, after its pictures and before the feedback on the last attempt."""
    hint = [each.content for each in with_feedback(run.session, None)[-1:] if feedback]
    if not images and isinstance(prompt, str | None):
        return "\n\n".join(filter(None, [prompt, *hint])) or prompt
    opened = [await run.session.pictures.open(each) for each in images]
    own = [prompt] if isinstance(prompt, str) else [*(prompt or ())]
    shown = [each for each in own if isinstance(each, BinaryContent) and each.is_image]
    run.invocation.images |= dict.fromkeys([*images, *map(agent_requests.reference_of, shown)])
    return [*(BinaryContent.from_data_uri(each.url) for each in opened), *own, *hint]


async def run_agent(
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
        if setback := _setback_in(error, run):
            raise setback from None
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
            named.append(leaf := copy.copy(leaf))
            leaf._id = f"toolset-{len(named)}"  # noqa: SLF001  # it has no setter
        return leaf

    toolsets = [each.visit_and_replace(with_id) for each in [*agent.toolsets[1:], *extra]]
    return agent.override(toolsets=toolsets) if named or extra else nullcontext()


def _setback_in(error: BaseException, run: AgentRun) -> BaseException | None:
    """The pause, wait or failure that an error stands for. Of a fallback's errors, one that may pass."""
    errors = [*_leaves(error)]
    found: list[BaseException] = [each for each in errors if isinstance(each, Suspend)]
    found += [setback for given, setback in run.setbacks if any(given is each for each in errors)]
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
