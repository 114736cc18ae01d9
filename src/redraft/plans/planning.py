"""Makes a session's plan, and keeps it in step with the work outside: inspect, plan, skip, act."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from redraft.core.change import Change
from redraft.core.decide import after_step, check_plan_size, go_on
from redraft.core.errors import Unavailable
from redraft.core.ids import ATTEMPT_SCOPE, PLANNED_KEY
from redraft.core.interruptions import RetryLater
from redraft.core.plan import Plan, Workflow, as_workflows, skip_reasons
from redraft.engine.checkpoints import Checkpoint
from redraft.engine.context import Context
from redraft.engine.invocation import Invocation
from redraft.engine.services import Services
from redraft.engine.state import SessionState
from redraft.jobs.functions import plain, typed


def follows_plan(session: SessionState) -> bool:
    """Whether it has a plan or is to get one: from the job's planner, or from its submit."""
    return (
        bool(session.plan)
        or "planner" in session.job.planning
        or PLANNED_KEY in session.checkpoints
    )


async def update_plan(services: Services, session: SessionState) -> Change | None:
    """Make the plan, or look at it again after a pause, and run any effects that are due.

    Gives a change if the plan has then moved, so that this run makes no attempt.
    """
    if session.plan is None:
        await _make_plan(services, session)
    elif session.record.resumed:
        done = await _look(services, session, session.plan)
        plan = session.plan if done is None else session.plan.looked_at_again(done)
        await session.save_plan(
            plan.replace(has_effect="effect" in session.job.planning, looks=plan.looks + 1),
            looked_again=True,
        )
    await _apply_effects(services, session)
    assert session.plan is not None
    plan, policy, progress = session.plan, session.policy, session.progress
    if not plan.finished and plan.current.state in ("passed", "approved"):
        return after_step(policy, progress, plan)
    # A step that has drafts or an answer is finished first, so that they are not lost.
    begun = progress.attempts or progress.best or session.checkpoints.has_any(f"{ATTEMPT_SCOPE}0/")
    if plan.is_open and (begun or plan.onward().position == plan.position):
        return None
    return go_on(policy, progress, plan.onward())


async def before_pause(services: Services, session: SessionState, change: Change) -> Change:
    """The change, with a note of the work that is there now. The resumed plan compares with that."""
    plan = change.plan or session.plan
    assert plan is not None
    done = await _look(services, session, plan, "pause")
    return change if done is None else replace(change, plan=plan.having_seen(done))


async def _make_plan(services: Services, session: SessionState) -> None:
    await _inspect(services, session, "")
    workflows = await _output_of(
        services, session, "planner", "", lambda made: [w.model_dump() for w in as_workflows(made)]
    )
    plan = Plan.of([Workflow(**workflow) for workflow in workflows])
    done = await _done(services, session, plan, "")
    # A row that is generated again would find its own earlier work, and take that for done.
    try:
        [record] = await services.store.sessions.with_previous(
            [session.record], {session.record.id: None}
        )
    except Unavailable as error:
        raise RetryLater(str(error)) from None
    earlier = [each.plan.scored() for each in record.earlier if each.plan]
    stale = {step.text for steps in earlier for step in steps}
    plan = (
        plan.skipping({i: why for i, why in done.items() if plan.steps[i].text not in stale})
        .having_seen(done)
        .onward()
        .replace(has_effect="effect" in session.job.planning)
    )
    check_plan_size(plan, session.checkpoints.max_bytes)
    await session.save_plan(plan, looked_again=True)


async def _look(
    services: Services, session: SessionState, plan: Plan, when: str = "resume"
) -> dict[int, str] | None:
    """Run the inspector and the progress check anew. None if the job has no progress check."""
    has_check = "progress" in session.job.planning
    occasion = f"@{when}{session.plan.looks if session.plan else 0}"
    if has_check or when == "resume":
        await _inspect(services, session, occasion)
    return await _done(services, session, plan, occasion) if has_check else None


async def _inspect(services: Services, session: SessionState, occasion: str) -> None:
    if inspector := session.job.planning.get("inspector"):
        found = await _output_of(
            services, session, "inspector", occasion, lambda found: plain(inspector.returns, found)
        )
        session.findings = typed(inspector.returns, found)


async def _done(
    services: Services, session: SessionState, plan: Plan, occasion: str
) -> dict[int, str]:
    if "progress" not in session.job.planning or not plan.steps:
        return {}
    texts = [step.text for step in plan.steps]

    def as_json(done: Any) -> list[tuple[int, str]]:
        return list(skip_reasons(done, texts).items())

    return dict(await _output_of(services, session, "progress", occasion, as_json, texts))


async def _apply_effects(services: Services, session: SessionState) -> None:
    plan = session.plan
    assert plan is not None
    for position in plan.unapplied:
        step = plan.steps[position]
        if "effect" in session.job.planning and step.attempt:
            draft = session.job.typed_draft(step.output)
            with session.back_at(session.record.attempt(step.attempt), position):
                await _output_of(services, session, "effect", f"@{position}", lambda _: None, draft)
        plan = plan.with_step(position, applied=True)
        await session.save_plan(plan)


async def _output_of(
    services: Services,
    session: SessionState,
    role: str,
    occasion: str,
    as_json: Callable[[Any], Any],
    *arguments: Any,
) -> Any:
    """One of the job's planning functions, checkpointed once for each `occasion`."""
    invocation = Invocation(services, session, "step", f"@{role}{occasion}")
    ctx = Context(invocation, session.opening_messages())

    async def call() -> Checkpoint:
        value = as_json(await session.job.planning[role](session.input, *arguments, ctx))
        return Checkpoint(value, event=session.event("step", role, state="finished"))

    key, what = f"{ATTEMPT_SCOPE}@{role}{occasion}", f"The {role}'s output"
    return await session.checkpoints.once(key, what, lambda: invocation.run(call))
