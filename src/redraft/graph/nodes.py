"""The pass, node by node. Each node either handles the session or runs the job's code."""

from __future__ import annotations

import random
from dataclasses import dataclass, replace

from pydantic_graph import BaseNode, End, GraphRunContext

from redraft.graph import post_steps
from redraft.graph.assessing import best_of
from redraft.graph.choosing import outcome_of
from redraft.graph.drafting import write_drafts
from redraft.graph.loading import load
from redraft.graph.planning import before_pause, follows_plan, tend_plan
from redraft.graph.rescoring import rescore
from redraft.graph.saving import describe, named, save, stop_for_a_fault, summary
from redraft.graph.state import Outcome, Pass, WorkerServices
from redraft.graph.steps import run_phase
from redraft.session.attempt import Attempt
from redraft.session.change import Change, NewAttempt, Pause
from redraft.session.decide import decide, tally
from redraft.session.draft import Draft, Scored
from redraft.session.outcomes import after_attempt, storable
from redraft.session.plan import Move
from redraft.session.progress import Progress
from redraft.session.record_head import moment
from redraft.session.setbacks import AtProvider, Fail, GiveWay, RetryLater, Suspend, after_setback
from redraft.session.status import Status

Node = BaseNode[Pass, WorkerServices, Outcome]
Run = GraphRunContext[Pass, WorkerServices]

_NOTHING_TO_RUN = {
    "stale": "skipped: the session has moved on",
    "batch_paused": "skipped: its batch is paused",
    "closed": "skipped: its batch has stopped",
    "full": "put off: Redis is full",
    "corrupt": "failed (corrupt)",
}


@dataclass
class LoadSession(Node):
    """Takes the lease, and finds out what is left to do."""

    async def run(
        self, ctx: Run
    ) -> (
        Rescore | Prepare | Generate | RunPostSteps | SaveAndSchedule | FinishAndWipe | End[Outcome]
    ):
        run = ctx.state
        claim = await ctx.deps.store.leases.claim(run.lease, run.seq)
        if isinstance(claim, str):
            return End(Outcome(_NOTHING_TO_RUN[claim], raised=claim == "corrupt"))
        run.claimed = True
        if change := await load(run, ctx.deps, claim):
            return _commit(change, unfinished=True)
        if claim.record.status.final:
            return RunPostSteps()
        if claim.record.rescore:
            return Rescore()
        return Prepare() if run.session.job.flow or follows_plan(run.session) else Generate()


@dataclass
class Rescore(Node):
    """Scores a row's stored drafts again and decides anew, after a rerun has changed its rules."""

    async def run(self, ctx: Run) -> CheckSetback | SaveAndSchedule | FinishAndWipe:
        change = await ctx.state.run_job_code(rescore(ctx.deps, ctx.state.session))
        return CheckSetback(change) if isinstance(change, BaseException) else _commit(change)


@dataclass
class Prepare(Node):
    """Runs the flow's steps, and makes or tends the plan. A job with neither never comes here."""

    async def run(self, ctx: Run) -> Generate | CheckSetback | SaveAndSchedule | FinishAndWipe:
        session = ctx.state.session

        async def prepare() -> Change | None:
            await run_phase(ctx.deps, session, "pre")
            await run_phase(ctx.deps, session, "init")
            if follows_plan(session) and (moved := await tend_plan(ctx.deps, session)):
                return moved
            await run_phase(ctx.deps, session, "in", "observe")
            return None

        outcome = await ctx.state.run_job_code(prepare())
        if isinstance(outcome, BaseException):
            return CheckSetback(outcome)
        return _commit(outcome) if outcome else Generate()


@dataclass
class Generate(Node):
    """Writes the attempt's drafts, one for each candidate."""

    async def run(self, ctx: Run) -> Assess | CheckSetback:
        drafts = await ctx.state.run_job_code(write_drafts(ctx.deps, ctx.state.session))
        return CheckSetback(drafts) if isinstance(drafts, BaseException) else Assess(drafts)


@dataclass
class Assess(Node):
    """Scores the drafts, and picks the best of them."""

    drafts: dict[int, Draft]

    async def run(self, ctx: Run) -> RecordAttempt | CheckSetback:
        scored = await ctx.state.run_job_code(best_of(ctx.deps, ctx.state.session, self.drafts))
        return CheckSetback(scored) if isinstance(scored, BaseException) else RecordAttempt(scored)


@dataclass
class RecordAttempt(Node):
    """Makes the attempt's record, and counts it in the progress."""

    scored: Scored

    async def run(self, ctx: Run) -> CheckCompletion:
        session, scored, elapsed = ctx.state.session, self.scored, ctx.state.elapsed
        before, assessment, usage = session.progress, scored.assessment, session.usage
        attempt = Attempt(
            number=before.total + 1,
            score=assessment.score,
            threshold=session.policy.bar(before.attempts + 1),
            feedback=assessment.feedback,
            details=assessment.details,
            scores=assessment.scores,
            tier=assessment.tier,
            flaw=scored.flaw,
            failed_fields=assessment.failed_fields,
            draft=scored.text,
            reply=scored.reply,
            repeated=scored.repeated,
            step=session.plan and session.plan.position,
            model=scored.model,
            choice=session.chosen and session.chosen.choice,
            usage=usage - before.billed if before.billed else usage,
            started_at=moment(session.record.now),
            finished_at=moment(session.record.now + elapsed),
            digest=scored.digest,
        )
        progress = tally(
            session.policy,
            before,
            assessment,
            repeated=scored.repeated,
            billed=usage if usage.calls or usage.lost_calls else None,
            age=before.age + elapsed,
        )
        return CheckCompletion(NewAttempt(attempt, scored.json), progress, scored.moves)


@dataclass
class CheckCompletion(Node):
    """Decides whether the session passes, retries, pauses or stops."""

    attempt: NewAttempt
    progress: Progress
    moves: tuple[Move, ...]

    async def run(self, ctx: Run) -> SaveAndSchedule | FinishAndWipe | CheckSetback:
        session, progress = ctx.state.session, self.progress
        policy, record, rule = session.policy, session.record, session.job.completion_rule
        if rule or progress.ruled:
            try:
                attempts = [*record.attempts(progress.attempts - 1), self.attempt.attempt]
                progress = progress.replace(ruled=rule(attempts) if rule else None)
            except Fail as failure:
                return CheckSetback(failure)
        waits_for_caller = bool(record.supplied) or not (policy.auto_retry or self.moves)
        decision = decide(policy, progress, supplied=waits_for_caller, random_share=random.random())
        if decision.status is Status.WAITING and session.meter.over_budget:
            decision = decide(policy, progress, out_of_budget=True)
        change = after_attempt(
            decision,
            policy,
            progress,
            self.attempt,
            plan=session.plan,
            earlier_best=record.best_json,
            moves=self.moves,
        )
        passed = decision.status is Status.PASSED
        if outcome := outcome_of(session, self.attempt.attempt, passed=passed):
            change = replace(change, outcome=outcome)
        return _commit(storable(change, ctx.deps.settings.max_bytes))


@dataclass
class CheckSetback(Node):
    """Handles a pass that ended without a scored draft: an error, an outage, a question or a limit."""

    setback: BaseException

    async def run(self, ctx: Run) -> SaveAndSchedule | FinishAndWipe:
        run, session, setback = ctx.state, ctx.state.session, named(self.setback)
        if isinstance(setback, AtProvider):
            setback = AtProvider(lost_its_way=session.journal.lost_its_way)
        raised = not isinstance(setback, Suspend | RetryLater)
        if raised:
            ctx.deps.on_error(self.setback)
        progress = session.progress.replace(
            age=session.progress.age + run.elapsed,
            timed_out=run.timed_out,
            stumbles=session.calls.stumbles,
        )
        text = describe(setback, ctx.deps.settings)
        setback = await stop_for_a_fault(ctx.deps, session, setback, text)
        change = after_setback(
            setback,
            text,
            session.policy,
            progress,
            now=session.now,
            random_share=random.random(),
            blamed=session.journal.blamed,
        )
        if isinstance(setback, GiveWay):
            change = replace(change, forget=session.unused_choice)
        raised_as = type(setback).__name__ if raised else None
        return _commit(change, raised=raised_as, unfinished=isinstance(setback, GiveWay))


@dataclass
class RunPostSteps(Node):
    """Runs the post steps of a session that has its verdict."""

    async def run(self, ctx: Run) -> SaveAndSchedule | FinishAndWipe:
        run, session = ctx.state, ctx.state.session
        setbacks = await run.run_job_code(post_steps.run_post_steps(ctx.deps, session))
        if isinstance(setbacks, BaseException):
            setbacks = dict.fromkeys(post_steps.running_post_steps(session), setbacks)
        errors = [each for each in setbacks.values() if not isinstance(each, Suspend | RetryLater)]
        for error in errors:
            ctx.deps.on_error(error)
        described = {
            name: (each, describe(each, ctx.deps.settings)) for name, each in setbacks.items()
        }
        change = post_steps.after_post_steps(session, described)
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
        run, change = ctx.state, self.change
        if (
            isinstance(change.to, Pause)
            and run.loaded
            and run.session.plan
            and not run.session.record.rescore
        ):
            run.session.note_pause()
            # If the look fails, the resumed plan goes by the last one that worked.
            noted = await run.run_job_code(before_pause(ctx.deps, run.session, change))
            change = change if isinstance(noted, BaseException) else noted
        saved = await save(run, ctx.deps, change, unfinished=self.unfinished)
        return BuildResult(change, self.raised, saved)


@dataclass
class FinishAndWipe(_Commit):
    """One script writes the verdict and deletes the working state."""

    async def run(self, ctx: Run) -> BuildResult:
        return BuildResult(self.change, self.raised, await save(ctx.state, ctx.deps, self.change))


@dataclass
class BuildResult(Node):
    """Puts the end of the pass into the line that the log and Flower show."""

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
    return (FinishAndWipe if change.to.status.final else SaveAndSchedule)(
        change, raised, unfinished
    )
