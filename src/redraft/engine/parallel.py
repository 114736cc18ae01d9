"""Runs calls side by side through pydantic-graph's fork and join."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Sequence
from functools import cache
from typing import Any, TypeVar

from pydantic_graph import GraphBuilder, reduce_dict_update

from redraft.core.interruptions import Asked, AtProvider, Fail, Fenced, RetryLater, Suspend
from redraft.llm.errors import classify_error

T = TypeVar("T")
Branch = Callable[[], Awaitable[T]]


async def in_parallel(branches: Sequence[Branch[T]]) -> list[T | BaseException]:
    """Each branch's value or interruption, in the order given.

    The graph would cancel a failing branch's siblings, which are being paid for. So an interruption
    travels to the join as a value.
    """
    if len(branches) < 2:
        return [await _settled(branch) for branch in branches]
    joined = await _fork_and_join().run(inputs=list(enumerate(branches)))
    return [joined[position] for position in range(len(branches))]


def values_of(outcomes: Sequence[T | BaseException]) -> list[T]:
    """The branches' values. Raises the interruption that matters most, if there is any."""
    interruptions = [outcome for outcome in outcomes if isinstance(outcome, BaseException)]
    if interruptions:
        raise min(interruptions, key=_precedence)
    return [outcome for outcome in outcomes if not isinstance(outcome, BaseException)]


def as_interruption(error: BaseException) -> BaseException:
    """What an exception from a job means for its session.

    A provider's error from the job's own SDK means the same as one from `ctx.chat`.
    """
    while isinstance(error, BaseExceptionGroup):  # from a task group: the first says what happened
        error = error.exceptions[0]
    fault = classify_error(error)
    return fault.interruption if fault else error


def _precedence(interruption: BaseException) -> int:
    kinds = (Fenced, Fail, Asked, AtProvider, Suspend, RetryLater, BaseException)
    return next(rank for rank, kind in enumerate(kinds) if isinstance(interruption, kind))


async def _settled(branch: Branch[T]) -> T | BaseException:
    try:
        return await branch()
    except (Exception, Suspend, BaseExceptionGroup) as error:
        return as_interruption(error)


@cache
def _fork_and_join() -> Any:  # mypy cannot follow the builder's generics
    builder: Any = GraphBuilder(
        name="parallel", input_type=list[Any], output_type=dict[int, Any], auto_instrument=False
    )

    async def run_branch(ctx: Any) -> dict[int, Any]:
        position, run = ctx.inputs
        return {position: await _settled(run)}

    branch = builder.step(run_branch)
    join = builder.join(reduce_dict_update, initial_factory=dict[int, Any])
    builder.add(
        builder.edge_from(builder.start_node).map().to(branch),
        builder.edge_from(branch).to(join),
        builder.edge_from(join).to(builder.end_node),
    )
    return builder.build()
