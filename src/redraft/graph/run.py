"""Builds the graph of a pass, and runs it."""

from __future__ import annotations

from functools import cache
from typing import Any

from pydantic_graph import End, Graph, GraphBuilder, GraphRunContext

from redraft import telemetry
from redraft.graph import nodes
from redraft.graph.state import Outcome, Pass, WorkerServices

NODES: tuple[type[nodes.Node], ...] = (
    nodes.LoadSession,
    nodes.Rescore,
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
    """The nodes as a pydantic-graph `Graph`, which checks their edges and draws them."""
    builder = GraphBuilder(
        name="pass",
        state_type=Pass,
        deps_type=WorkerServices,
        input_type=nodes.LoadSession,
        output_type=Outcome,
        auto_instrument=False,
    )
    builder.add(builder.edge_from(builder.start_node).to(nodes.LoadSession))
    builder.add(*(builder.node(node) for node in NODES))
    return builder.build()


async def run_pass(run: Pass, services: WorkerServices) -> Outcome:
    """Run one pass from its claim to its commit."""
    outcome = None
    try:
        outcome = await step_by_step(run, services)
        return outcome
    finally:
        services.quarantine.release(run)
        failed = outcome is None or outcome.raised
        telemetry.end_pass_span(run.span, outcome.summary if outcome else None, failed=failed)


async def step_by_step(run: Pass, services: WorkerServices) -> Outcome:
    """Step through the nodes directly. The library's runner costs more than the rest of a pass."""
    ctx = GraphRunContext(state=run, deps=services)
    node: Any = nodes.LoadSession()
    while not isinstance(node, End):
        node = await node.run(ctx)
    outcome: Outcome = node.data
    return outcome
