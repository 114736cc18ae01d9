"""The pass, node by node. Each node either handles the session or runs the job's code."""

from __future__ import annotations

import random
from dataclasses import dataclass

from pydantic_graph import BaseNode, End, GraphRunContext

from redraft.graph import post_steps
from redraft.graph.assessing import best_of
from redraft.graph.drafting import write_drafts
from redraft.graph.loading import load
from redraft.graph.planning import make_plan
from redraft.graph.saving import describe, named, save, summary
from redraft.graph.state import Outcome, Pass, Worker
from redraft.graph.steps import run_phase
from redraft.session.attempt import Attempt
from redraft.session.change import Change
from redraft.session.decide import decide, tally
from redraft.session.draft import Draft, Scored
from redraft.session.outcomes import after_step_attempt, carry_out, go_on
from redraft.session.record import moment
from redraft.session.setbacks import Held, RetryLater, Suspend, after_setback

Node = BaseNode[Pass, Worker, Outcome]
Run = GraphRunContext[Pass, Worker]

_NOTHING_TO_RUN = {
    "stale": "skipped: the session has moved on",
    "held": "skipped: its batch is paused",
    "closed": "skipped: its batch has stopped",
    "newer": "left for a newer worker",
    "corrupt": "failed (corrupt)",
}


@dataclass
class LoadSession(Node):
    async def run(
        self, ctx: Run
    ) -> Prepare | Generate | RunPostSteps | SaveAndSchedule | FinishAndWipe | End[Outcome]:
        run = ctx.state
        claim = await ctx.deps.store.leases.claim(run.lease, run.seq)
        if isinstance(claim, str):
            return End(Outcome(_NOTHING_TO_RUN[claim], raised=claim == "corrupt"))
        run.claimed = True
        if change := await load(run, ctx.deps, claim):
            return _commit(change, unfinished=True)
        if claim.record.status.final:
            return RunPostSteps()
        return Prepare() if run.work.job.flow or run.work.job.planning else Generate()


@dataclass
class Prepare(Node):
    """The flow's steps, and the plan. A job with neither never comes here."""

    async def run(self, ctx: Run) -> Generate | CheckSetback | SaveAndSchedule | FinishAndWipe:
        work = ctx.state.work

        async def prepare() -> None:
            await run_phase(work, "pre")
            await run_phase(work, "init")
            if "planner" in work.job.planning and work.plan is None:
                await make_plan(work)
            if not (work.plan and work.plan.finished):
                await run_phase(work, "in", "observe")

        if setback := await ctx.state.attempt(prepare()):
            return CheckSetback(setback)
        if work.plan and work.plan.finished:
            return _commit(go_on(work.policy, work.progress, work.plan))
        return Generate()


@dataclass
class Generate(Node):
    async def run(self, ctx: Run) -> Assess | CheckSetback:
        drafts = await ctx.state.attempt(write_drafts(ctx.state.work))
        return CheckSetback(drafts) if isinstance(drafts, BaseException) else Assess(drafts)


@dataclass
class Assess(Node):
    drafts: dict[int, Draft]

    async def run(self, ctx: Run) -> RecordAttempt | CheckSetback:
        scored = await ctx.state.attempt(best_of(ctx.state.work, self.drafts))
        return CheckSetback(scored) if isinstance(scored, BaseException) else RecordAttempt(scored)


@dataclass
class RecordAttempt(Node):
    scored: Scored

    async def run(self, ctx: Run) -> CheckCompletion:
        work, scored, elapsed = ctx.state.work, self.scored, ctx.state.elapsed
        before, assessment, usage = work.progress, scored.assessment, work.usage
        attempt = Attempt(
            number=before.total + 1,
            score=assessment.score,
            threshold=work.policy.bar(before.attempts + 1),
            feedback=assessment.feedback,
            details=assessment.details,
            scores=assessment.scores,
            tier=assessment.tier,
            repeated=scored.repeated,
            step=work.plan and work.plan.position,
            model=scored.model,
            usage=usage - before.billed if before.billed else usage,
            started_at=moment(work.record.now),
            finished_at=moment(work.record.now + elapsed),
            digest=scored.digest,
        )
        work.progress = tally(
            work.policy,
            before,
            assessment,
            repeated=scored.repeated,
            billed=usage if usage.calls else None,
            age=before.age + elapsed,
        )
        return CheckCompletion(scored, attempt)


@dataclass
class CheckCompletion(Node):
    scored: Scored
    attempt: Attempt

    async def run(self, ctx: Run) -> SaveAndSchedule | FinishAndWipe:
        work, scored = ctx.state.work, self.scored
        policy, progress = work.policy, work.progress
        decision = decide(policy, progress, supplied=work.record.supplied, luck=random.random())
        is_best = progress.best is not None and progress.best.number == progress.total
        if work.plan:
            best = scored.json if is_best else work.record.fields["best"]
            change = after_step_attempt(decision, policy, progress, work.plan, best, scored.moves)
        else:
            change = carry_out(decision, policy, progress)
        change.attempt, change.draft, change.ends_attempt = self.attempt, scored.json, True
        if is_best and change.best is None:
            change.best = scored.json
        return _commit(change)


@dataclass
class CheckSetback(Node):
    """The pass ended without a scored draft: an error, an outage, a question or a limit."""

    setback: BaseException

    async def run(self, ctx: Run) -> SaveAndSchedule | FinishAndWipe:
        run, work, setback = ctx.state, ctx.state.work, named(self.setback)
        raised = not isinstance(setback, Suspend | RetryLater)
        if raised:
            ctx.deps.on_error(run, self.setback)
        progress = work.progress.but(age=work.progress.age + run.elapsed, timed_out=run.timed_out)
        text = describe(setback, work.settings)
        change = after_setback(setback, text, work.policy, progress, work.now, random.random())
        if not isinstance(setback, RetryLater | Held):  # only a counted error may cost a reply
            change.forget = work.journal.doomed
        raised_as = type(setback).__name__ if raised else None
        return _commit(change, raised=raised_as, unfinished=isinstance(setback, Held))


@dataclass
class RunPostSteps(Node):
    async def run(self, ctx: Run) -> SaveAndSchedule | FinishAndWipe:
        run, work = ctx.state, ctx.state.work
        setbacks = await run.attempt(post_steps.run_post_steps(work))
        if isinstance(setbacks, BaseException):
            setbacks = dict.fromkeys(post_steps.running_post_steps(work), setbacks)
        errors = [each for each in setbacks.values() if not isinstance(each, Suspend | RetryLater)]
        for error in errors:
            ctx.deps.on_error(run, error)
        described = {name: (each, describe(each, work.settings)) for name, each in setbacks.items()}
        change = post_steps.after_post_steps(work, described)
        return _commit(change, raised=type(errors[0]).__name__ if errors else None)


@dataclass
class _Commit(Node):
    change: Change
    raised: str | None
    unfinished: bool


@dataclass
class SaveAndSchedule(_Commit):
    """One script saves the session and sends its next message, sets its timer or parks it."""

    async def run(self, ctx: Run) -> BuildResult:
        saved = await save(ctx.state, ctx.deps, self.change, unfinished=self.unfinished)
        return BuildResult(self.change, self.raised, saved)


@dataclass
class FinishAndWipe(_Commit):
    """One script writes the verdict and deletes the working state."""

    async def run(self, ctx: Run) -> BuildResult:
        return BuildResult(self.change, self.raised, await save(ctx.state, ctx.deps, self.change))


@dataclass
class BuildResult(Node):
    change: Change
    raised: str | None
    saved: bool

    async def run(self, ctx: Run) -> End[Outcome]:
        if not self.saved:
            return End(Outcome("dropped: the session was cancelled, changed or taken over"))
        return End(Outcome(summary(ctx.state, self.change, self.raised), raised=bool(self.raised)))


def _commit(
    change: Change, *, raised: str | None = None, unfinished: bool = False
) -> SaveAndSchedule | FinishAndWipe:
    return (FinishAndWipe if change.status.final else SaveAndSchedule)(change, raised, unfinished)
