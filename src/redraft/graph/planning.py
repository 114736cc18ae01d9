"""Makes a session's plan: inspect, plan, then skip what is already done."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from redraft.context.context import Context
from redraft.context.conversation import conversation
from redraft.context.work import Work
from redraft.jobs.values import plain, typed
from redraft.session.limits import JOURNAL_FACTOR, encode
from redraft.session.plan import Plan, Workflow, as_workflows, skip_reasons
from redraft.session.record import ATTEMPT_SCOPE


async def make_plan(work: Work) -> Plan:
    planning = work.job.planning
    if inspector := planning.get("inspector"):
        findings = await _once(work, "inspector", lambda found: plain(inspector.returns, found))
        work.findings = typed(inspector.returns, findings)
    workflows = await _once(
        work, "planner", lambda made: [w.model_dump() for w in as_workflows(made)]
    )
    plan = Plan.of([Workflow(**workflow) for workflow in workflows])
    if "progress" in planning and plan.steps:
        texts = [step.text for step in plan.steps]
        done = await _once(
            work, "progress", lambda done: list(skip_reasons(done, texts).items()), texts
        )
        plan = plan.skipping(dict(done))
    work.plan = plan.onward()
    await work.journal.save(
        fields={"plan": stored_plan(work, work.plan), **work.first_pass_fields()}
    )
    return work.plan


def stored_plan(work: Work, plan: Plan) -> str:
    fields = plan.model_dump(mode="json", exclude_defaults=True)
    most = JOURNAL_FACTOR * work.journal.max_bytes
    return encode(fields, "The plan, with its steps' drafts,", most, wrapped=True)


async def _once(work: Work, role: str, convert: Callable[[Any], Any], *arguments: Any) -> Any:
    key, flow = f"{ATTEMPT_SCOPE}@{role}", work.job.flow
    if key not in work.journal:
        opening = conversation(flow.steps.values(), work.steps, flow.steps)
        ctx = Context(work, f"@{role}", "step", messages=opening)

        async def call() -> Any:
            return convert(await work.job.planning[role](work.input, *arguments, ctx))

        event = work.event("step", role, state="finished")
        await work.journal.put(key, await ctx._run(call), f"The {role}'s output", event=event)
    return work.journal[key]
