"""Makes a session's plan: inspect, plan, then skip what is already done."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from redraft.context.context import Context
from redraft.context.invocation import Invocation
from redraft.context.journal import Checkpoint
from redraft.context.services import Services
from redraft.context.state import SessionState
from redraft.jobs.values import plain, typed
from redraft.session.outcomes import check_plan_size
from redraft.session.plan import Plan, Workflow, as_workflows, skip_reasons
from redraft.session.record import ATTEMPT_SCOPE


async def make_plan(services: Services, session: SessionState) -> None:
    """Run the job's inspector, planner and progress check, and store the plan that they make."""
    planning = session.job.planning

    async def output_of(role: str, as_json: Callable[[Any], Any], *arguments: Any) -> Any:
        invocation = Invocation(services, session, "step", f"@{role}")
        ctx = Context(invocation, session.opening_messages())

        async def call() -> Checkpoint:
            value = as_json(await planning[role](session.input, *arguments, ctx))
            return Checkpoint(value, event=session.event("step", role, state="finished"))

        key, what = f"{ATTEMPT_SCOPE}@{role}", f"The {role}'s output"
        return await session.journal.once(key, what, lambda: invocation.run(call))

    if inspector := planning.get("inspector"):
        findings = await output_of("inspector", lambda found: plain(inspector.returns, found))
        session.note_findings(typed(inspector.returns, findings))
    workflows = await output_of(
        "planner", lambda made: [w.model_dump() for w in as_workflows(made)]
    )
    plan = Plan.of([Workflow(**workflow) for workflow in workflows])
    if "progress" in planning and plan.steps:
        texts = [step.text for step in plan.steps]
        done = await output_of("progress", lambda done: [*skip_reasons(done, texts).items()], texts)
        plan = plan.skipping(dict(done))
    check_plan_size(plan := plan.onward(), session.journal.max_bytes)
    await session.start_plan(plan)
