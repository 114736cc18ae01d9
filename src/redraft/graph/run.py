"""Builds the graph of a pass, and runs it."""

from __future__ import annotations

from functools import cache
from typing import Any

from pydantic_graph import End, Graph, GraphBuilder, GraphRunContext

from redraft.graph import nodes, tracing
from redraft.graph.state import Outcome, Pass, Worker
from redraft.session.trace import tracer

NODES: tuple[type[nodes.Node], ...] = (
    nodes.LoadSession,
    nodes.Prepare,
    nodes.Generate,
    nodes.Assess,
    nodes.RecordAttempt,
    nodes.CheckCompletion,
    nodes.CheckSetback,
    nodes.RunPostSteps,
    nodes.SaveAndSchedule,
    nodes.FinishAndWipe,
    nodes.BuildResult,
)


@cache
def pass_graph() -> Graph:
    builder = GraphBuilder(
        name="pass",
        state_type=Pass,
        deps_type=Worker,
        input_type=nodes.LoadSession,
        output_type=Outcome,
        auto_instrument=False,
    )
    builder.add(builder.edge_from(builder.start_node).to(nodes.LoadSession))
    builder.add(*(builder.node(node) for node in NODES))
    return builder.build()


async def run_pass(run: Pass, worker: Worker) -> Outcome:
    """The library's runner costs more than all the rest of a pass, so it runs only under tracing."""
    outcome = None
    try:
        outcome = await (through_runner if tracer() else step_by_step)(run, worker)
        return outcome
    finally:
        worker.quarantine.release(run)
        tracing.end(run, outcome)


async def through_runner(run: Pass, worker: Worker) -> Outcome:
    graph: Any = pass_graph()  # mypy cannot follow the builder's generics
    outcome: Outcome = await graph.run(state=run, deps=worker, inputs=nodes.LoadSession())
    return outcome


async def step_by_step(run: Pass, worker: Worker) -> Outcome:
    ctx = GraphRunContext(state=run, deps=worker)
    node: Any = nodes.LoadSession()
    while not isinstance(node, End):
        node = await node.run(ctx)
    outcome: Outcome = node.data
    return outcome
