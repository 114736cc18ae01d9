"""One run of a session, node by node, from its claim to its commit."""

from __future__ import annotations

import logging
import random
from dataclasses import dataclass, replace
from functools import cache
from typing import TYPE_CHECKING, Any

from pydantic_graph import BaseNode, End, Graph, GraphBuilder, GraphRunContext

from redraft import telemetry
from redraft.batches.store import BatchStore
from redraft.core.attempt import Attempt
from redraft.core.change import (
    Change,
    EndPostSteps,
    Finish,
    NewAttempt,
    Pause,
    Queue,
    Timer,
    Update,
    Wait,
    WaitInQueue,
)
from redraft.core.decide import after_attempt, clears_bar, decide, storable, tally
from redraft.core.errors import Superseded, Unavailable
from redraft.core.fleet import PRIVATE_QUEUE, job_names
from redraft.core.ids import MESSAGES_KEY
from redraft.core.interruptions import (
    AtProvider,
    Fail,
    Fenced,
    GiveWay,
    NamedFailure,
    Outage,
    RetryLater,
    Suspend,
    after_interruption,
)
from redraft.core.plan import Move
from redraft.core.progress import Progress
from redraft.core.record import Record, moment
from redraft.core.status import Reason, Status
from redraft.core.validation import TooLarge, clip, encode
from redraft.engine import post_steps
from redraft.engine.attempts import Draft, Scored, best_of, with_earlier_best_compared, write_drafts
from redraft.engine.state import SessionState
from redraft.engine.steps import run_phase
from redraft.ladder.learning import choose_attempt, outcome_of
from redraft.pipelines.running import run_stages
from redraft.plans.planning import before_pause, follows_plan, update_plan
from redraft.reruns.step import rescore
from redraft.storage.redis.leases import Claim
from redraft.worker import deploys, quarantine
from redraft.worker.run import Run, RunOutcome, WorkerServices, lingering

if TYPE_CHECKING:
    from redraft.core.settings import Settings

log = logging.getLogger("redraft.pass")
Node = BaseNode[Run, WorkerServices, RunOutcome]
NodeContext = GraphRunContext[Run, WorkerServices]

_NOTHING_TO_RUN = {
    "stale": "skipped: the session has moved on",
    "batch_paused": "skipped: its batch is paused",
    "closed": "skipped: its batch has stopped",
    "unchecked": "put off: its row has yet to look at a change",
    "posting": "put off: the post steps of an earlier result still run",
    "full": "put off: Redis is full",
    "corrupt": "failed (corrupt)",
}

_SHOWN_MESSAGES = 50
_MOST_WAITS = 4
"""After this many waits a fault counts as lasting. It is all that is known of an unreserved call."""


@dataclass
class LoadSession(Node):
    """Takes the lease, and finds out what is left to do."""

    async def run(
        self, ctx: NodeContext
    ) -> (
        RunStages
        | Rescore
        | Prepare
        | Generate
        | RunPostSteps
        | SaveAndSchedule
        | FinishAndWipe
        | End[RunOutcome]
    ):
        run = ctx.state
        claim = await ctx.deps.store.leases.claim(run.lease, run.seq)
        if isinstance(claim, str):
            return End(RunOutcome(_NOTHING_TO_RUN[claim], raised=claim == "corrupt"))
        run.claimed = True
        if claim.record.has_stages:
            return RunStages(claim.record)
        if change := await load(run, ctx.deps, claim):
            return _commit(change, unfinished=True)
        if claim.record.in_post_steps:
            return RunPostSteps()
        if claim.record.rescore or deploys.has_other_gates(run.session):
            return Rescore()
        return Prepare() if run.session.job.flow or follows_plan(run.session) else Generate()


@dataclass
class RunStages(Node):
    """Starts those stages of a pipeline's row that are ready, and gathers their results."""

    record: Record

    async def run(self, ctx: NodeContext) -> SaveAndSchedule | FinishAndWipe:
        try:
            change = await run_stages(ctx.deps.store, ctx.deps.jobs, self.record, ctx.state.lease)
        except (Unavailable, Superseded) as error:
            change = Change(Wait(Reason.OUTAGE, Timer(1)), error=str(error))
        except Exception as error:
            log.exception("The stages of session %s cannot be run.", self.record.id)
            ctx.deps.on_error(error)
            failed = Finish(Status.FAILED, Reason.JOB_FAILED)
            change = Change(
                failed, unchecked=False, awake=False, error=describe(error, ctx.deps.settings)
            )
        return _commit(change)


@dataclass
class Rescore(Node):
    """Scores the stored drafts again and decides anew, after a rerun or a deploy has changed the rules."""

    async def run(self, ctx: NodeContext) -> HandleInterruption | SaveAndSchedule | FinishAndWipe:
        change = await ctx.state.run_job_code(rescore(ctx.deps, ctx.state.session))
        return HandleInterruption(change) if isinstance(change, BaseException) else _commit(change)


@dataclass
class Prepare(Node):
    """Runs the flow's steps, and makes or updates the plan. A job with neither never comes here."""

    async def run(
        self, ctx: NodeContext
    ) -> Generate | HandleInterruption | SaveAndSchedule | FinishAndWipe:
        session = ctx.state.session

        async def prepare() -> Change | None:
            await run_phase(ctx.deps, session, "pre")
            await run_phase(ctx.deps, session, "init")
            if follows_plan(session) and (moved := await update_plan(ctx.deps, session)):
                return moved
            await run_phase(ctx.deps, session, "in", "observe")
            return None

        outcome = await ctx.state.run_job_code(prepare())
        if isinstance(outcome, BaseException):
            return HandleInterruption(outcome)
        return _commit(outcome) if outcome else Generate()


@dataclass
class Generate(Node):
    """Writes the attempt's drafts, one for each candidate."""

    async def run(self, ctx: NodeContext) -> Assess | HandleInterruption:
        session = ctx.state.session

        async def generate() -> dict[int, Draft]:
            if not session.record.supplied:
                await choose_attempt(ctx.deps, session)
            return await write_drafts(ctx.deps, session)

        drafts = await ctx.state.run_job_code(generate())
        return HandleInterruption(drafts) if isinstance(drafts, BaseException) else Assess(drafts)


@dataclass
class Assess(Node):
    """Scores the drafts, and picks the best of them."""

    drafts: dict[int, Draft]

    async def run(self, ctx: NodeContext) -> RecordAttempt | HandleInterruption:
        scored = await ctx.state.run_job_code(best_of(ctx.deps, ctx.state.session, self.drafts))
        if isinstance(scored, BaseException):
            return HandleInterruption(scored)
        return RecordAttempt(scored)


@dataclass
class RecordAttempt(Node):
    """Makes the attempt's record, and counts it in the progress."""

    scored: Scored

    async def run(self, ctx: NodeContext) -> CheckCompletion:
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
            flaw=scored.draft.flaw,
            failed_fields=assessment.failed_fields,
            draft=scored.draft.text,
            reply=scored.draft.reply,
            repeated=scored.repeated,
            step=session.plan.position if session.plan else None,
            model=scored.draft.model,
            choice=session.chosen.choice if session.chosen else None,
            examples=scored.draft.examples,
            reshaped=scored.draft.reshaped,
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
            gates=session.scoring.gates_id,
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

    async def run(self, ctx: NodeContext) -> SaveAndSchedule | FinishAndWipe | HandleInterruption:
        session, progress = ctx.state.session, self.progress
        policy, record, rule = session.policy, session.record, session.job.completion_rule
        if rule or progress.ruled:
            try:
                attempts = [*record.attempts(progress.attempts - 1), self.attempt.attempt]
                progress = progress.replace(ruled=rule(attempts) if rule else None)
            except Fail as failure:
                return HandleInterruption(failure)
        rescored: list[Attempt] = []
        if progress.best and progress.best.number < progress.total and clears_bar(policy, progress):
            compared = await ctx.state.run_job_code(
                with_earlier_best_compared(ctx.deps, session, progress)
            )
            if isinstance(compared, BaseException):
                return HandleInterruption(compared)
            progress, rescored = compared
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
        if rescored:
            change = replace(change, rescored=rescored)
        passed = decision.status is Status.PASSED
        if outcome := outcome_of(session, self.attempt.attempt, passed=passed):
            change = replace(change, outcome=outcome)
        return _commit(storable(change, ctx.deps.settings.max_bytes))


@dataclass
class HandleInterruption(Node):
    """Handles a run that ended without a scored draft: an error, an outage, a question or a limit."""

    interruption: BaseException

    async def run(self, ctx: NodeContext) -> SaveAndSchedule | FinishAndWipe:
        run, session, interruption = ctx.state, ctx.state.session, self.interruption
        if isinstance(interruption, TooLarge):  # it would be over the limit again
            interruption = NamedFailure(Reason.TOO_LARGE, str(interruption))
        elif isinstance(interruption, AtProvider):
            interruption = AtProvider(has_diverged=session.checkpoints.has_diverged)
        raised = not isinstance(interruption, Suspend | RetryLater)
        if raised:
            ctx.deps.on_error(self.interruption)
        progress = session.progress.replace(
            age=session.progress.age + run.elapsed,
            timed_out=run.timed_out,
            failed_calls=session.calls.failed_calls,
        )
        text = describe(interruption, ctx.deps.settings)
        interruption = await stop_for_a_fault(ctx.deps, session, interruption, text)
        change = after_interruption(
            interruption,
            text,
            session.policy,
            progress,
            now=session.now,
            random_share=random.random(),
            blamed=session.checkpoints.blamed,
        )
        if isinstance(interruption, GiveWay):
            change = replace(change, forget=session.unused_choice)
        raised_as = type(interruption).__name__ if raised else None
        return _commit(change, raised=raised_as, unfinished=isinstance(interruption, GiveWay))


@dataclass
class RunPostSteps(Node):
    """Runs the post steps of a session that has its verdict, or waits for a review."""

    async def run(self, ctx: NodeContext) -> SaveAndSchedule | FinishAndWipe:
        run, session = ctx.state, ctx.state.session
        interruptions = await run.run_job_code(post_steps.run_post_steps(ctx.deps, session))
        if isinstance(interruptions, BaseException):
            interruptions = dict.fromkeys(post_steps.cut_short(session), interruptions)
        errors = [
            each for each in interruptions.values() if not isinstance(each, Suspend | RetryLater)
        ]
        for error in errors:
            ctx.deps.on_error(error)
        described = {
            name: (each, describe(each, ctx.deps.settings)) for name, each in interruptions.items()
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

    async def run(self, ctx: NodeContext) -> BuildResult:
        run, change = ctx.state, self.change
        if (
            isinstance(change.to, Pause)
            and run.loaded
            and run.session.plan
            and not run.session.record.rescore
        ):
            run.session.is_pausing = True
            # If the look fails, the resumed plan goes by the last one that worked.
            noted = await run.run_job_code(before_pause(ctx.deps, run.session, change))
            change = change if isinstance(noted, BaseException) else noted
        saved = await save(run, ctx.deps, change, unfinished=self.unfinished)
        return BuildResult(change, self.raised, saved)


@dataclass
class FinishAndWipe(_Commit):
    """One script writes the verdict and deletes the working state."""

    async def run(self, ctx: NodeContext) -> BuildResult:
        return BuildResult(self.change, self.raised, await save(ctx.state, ctx.deps, self.change))


@dataclass
class BuildResult(Node):
    """Puts the end of the run into the line that the log and Flower show."""

    change: Change
    raised: str | None
    saved: bool

    async def run(self, ctx: NodeContext) -> End[RunOutcome]:
        if not self.saved:
            return End(RunOutcome("dropped: the session was cancelled, changed or taken over"))
        return End(
            RunOutcome(summary(ctx.state, self.change, self.raised), raised=bool(self.raised))
        )


def _commit(
    change: Change, *, raised: str | None = None, unfinished: bool = False
) -> SaveAndSchedule | FinishAndWipe:
    if change.to.status.final:
        return FinishAndWipe(change, raised, unfinished)
    return SaveAndSchedule(change, raised, unfinished)


NODES: tuple[type[Node], ...] = (
    LoadSession,
    RunStages,
    Rescore,
    Prepare,
    Generate,
    Assess,
    RecordAttempt,
    CheckCompletion,
    HandleInterruption,
    RunPostSteps,
    SaveAndSchedule,
    FinishAndWipe,
    BuildResult,
)


@cache
def build_graph() -> Graph:
    """The nodes as a pydantic-graph `Graph`, which checks their edges and draws them."""
    builder = GraphBuilder(
        name="pass",
        state_type=Run,
        deps_type=WorkerServices,
        input_type=LoadSession,
        output_type=RunOutcome,
        auto_instrument=False,
    )
    builder.add(builder.edge_from(builder.start_node).to(LoadSession))
    builder.add(*(builder.node(node) for node in NODES))
    return builder.build()


async def run_session(run: Run, services: WorkerServices) -> RunOutcome:
    """One run, from its claim to its commit."""
    outcome = None
    try:
        outcome = await step_by_step(run, services)
        return outcome
    finally:
        services.quarantine.release(run)
        failed = outcome is None or outcome.raised
        telemetry.end_run_span(run.span, outcome.summary if outcome else None, failed=failed)


async def step_by_step(run: Run, services: WorkerServices) -> RunOutcome:
    """Step through the nodes directly. The library's runner costs more than the rest of a run."""
    ctx = GraphRunContext(state=run, deps=services)
    node: Any = LoadSession()
    while not isinstance(node, End):
        node = await node.run(ctx)
    outcome: RunOutcome = node.data
    return outcome


async def load(run: Run, services: WorkerServices, claim: Claim) -> Change | None:
    """Fill `run.session` and start the run's clock. Gives a change if the run should end here."""
    record = claim.record
    try:
        job = services.jobs.get(record.job)
        if job is None:
            return await _unknown_job(services, record)
        session = run.session = SessionState(services, job, run.lease, claim)
    except (ValueError, KeyError, TypeError):
        return Change(Finish(Status.FAILED, Reason.CORRUPT))
    if record.in_post_steps and not (record.delivery or job.posts):
        return Change(EndPostSteps(record.status))
    if quarantine.has_crashed_alone(record, session.policy.max_crashes):
        return _failed_for_crashes(session)
    session.type_input()
    if session.unfit and not record.in_post_steps:
        change = await deploys.for_an_unfit_input(services, session)
        if not change.to.status.final:
            del run.session  # this version's policy must not become the session's
        return change
    if session.progress.age >= session.policy.max_age and not record.in_post_steps:
        return Change(Finish(Status.EXPIRED, Reason.MAX_AGE))
    if not quarantine.suspected(record, session.policy.max_crashes):
        await services.quarantine.admit(run)
    elif not services.quarantine.has_room_for(record):
        return Change(WaitInQueue(Reason.CRASH, quarantine.WAIT_QUEUE))
    else:
        isolation = await services.quarantine.isolate(run, record)
        try:
            await session.checkpoints.save(Update(isolation=isolation))
        except Fenced as fenced:
            run.interrupt(fenced)
    attributes = {
        "redraft.job": run.job,
        "redraft.session_id": record.id,
        "redraft.attempt": session.progress.total + 1,
    }
    run.span = telemetry.start_run_span(run.job, record.traceparent, attributes)
    run.start_clock()
    return None


def _failed_for_crashes(session: SessionState) -> Change:
    record = session.record
    cause = f"Its worker died {record.crashes} times in a row while running it."
    if not record.in_post_steps:
        return Change(Finish(Status.FAILED, Reason.MAX_CRASHES), error=cause)
    running = post_steps.cut_short(session)
    return post_steps.after_post_steps(session, dict.fromkeys(running, (Fail(cause), cause)))


async def _unknown_job(services: WorkerServices, record: Record) -> Change:
    """It waits for a worker that knows the job. If none is alive, only for a grace period."""
    if record.in_post_steps and not record.delivery:  # no worker has ever said that it has any
        return Change(EndPostSteps(record.status))
    workers = await services.store.fleet.workers()
    known = {*services.jobs, *(job for worker in workers for job in worker.jobs)}
    if record.job in known:
        return Change(Wait(Reason.UNKNOWN_JOB, Timer(random.uniform(0.1, 0.5))))
    error = f"No worker knows the job '{record.job}'. Workers know: {job_names(known)}."
    if record.in_post_steps:
        return post_steps.without_its_job(record, error)
    since = record.progress.unknown_since or record.now
    grace = services.settings.unknown_job_seconds
    if record.now - since >= grace:
        return Change(Finish(Status.FAILED, Reason.UNKNOWN_JOB), error=error)
    delay = min(max(0.5, (record.now - since) / 4), 5, since + grace - record.now)
    progress = record.progress.replace(unknown_since=since)
    return Change(Wait(Reason.UNKNOWN_JOB, Timer(delay)), progress=progress, error=error)


async def save(
    run: Run, services: WorkerServices, change: Change, *, unfinished: bool = False
) -> bool:
    """Commit the run. False if the lease was lost, in which case nothing was written."""
    run.deadline = None
    posts, charge, updates = None, None, []
    services.quarantine.release(run)
    if run.loaded:
        session = run.session
        posts, updates = session.job.posts, [deploys.version_update(session)]
        if not change.made:  # else its drafts have just been scored again
            updates.append(session.spec_update())
        if session.messages and not change.to.status.final:
            updates.append(Update(checkpoints={MESSAGES_KEY: _shown(session)}))
        if not (change.attempt or change.ends_attempt):
            session.checkpoints.send_unsaved()
        charge = session.checkpoints.take_charge()
    return await services.store.leases.commit(
        run.lease,
        change,
        *updates,
        charge=charge,
        posts=posts,
        unfinished=unfinished,
        lingers=run in lingering(),
    )


def _shown(session: SessionState) -> str:
    """The latest conversation, for the console. Jobs may have put anything in it."""
    turns = [
        turn if isinstance(turn, dict) else {"role": turn.role, "content": turn.content}
        for turn in session.messages[-_SHOWN_MESSAGES:]
        if isinstance(turn, dict) or hasattr(turn, "role")
    ]
    shown = [{name: clip(str(turn.get(name))) for name in ("role", "content")} for turn in turns]
    return encode(shown, "The conversation", 2**31)


async def stop_for_a_fault(
    services: WorkerServices, session: SessionState, interruption: BaseException, text: str
) -> BaseException:
    """Stop for a lasting fault of the account where waiting would not do, and give the interruption.

    A run in its caller's own process has read its key once, and someone is waiting for it. A fleet
    waits for the cure, but pauses a batch before its rows reach `max_age`.
    """
    if not (isinstance(interruption, Outage) and interruption.fault):
        return interruption
    if not (interruption.lasted or session.progress.waits >= _MOST_WAITS):
        return interruption
    batches, batch = services.store.of(BatchStore), session.record.batch
    queue = (await batches.status(batch)).queue if batch else session.record.queue
    is_late = max(interruption.lasted, session.progress.age) > session.policy.max_age / 2
    if not (str(queue).startswith(PRIVATE_QUEUE) or (batch and is_late)):
        return interruption
    if not batch:
        return NamedFailure(interruption.fault, text)
    await batches.pause(batch, interruption.fault, text)
    return interruption


def describe(interruption: BaseException, settings: Settings) -> str:
    """An interruption in words that are safe to store: of bounded length, and with no secret."""
    try:
        text = str(interruption)
    except Exception:
        text = ""
    if not isinstance(interruption, Fail | RetryLater | Suspend):
        text = f"{type(interruption).__name__}: {text}" if text else type(interruption).__name__
    return clip(settings.redact(text)) if text else ""


def summary(run: Run, change: Change, raised: str | None) -> str:
    """A run's end in one line, such as "attempt 2: score 0.40, retry in 4 s"."""
    to = change.to
    attempt = change.attempt.attempt if change.attempt else None
    if not run.loaded:
        subject = ""
    elif run.session.record.in_post_steps:
        subject = "post steps: "
    elif run.session.record.rescore or change.forgets_scores:
        subject = "scored again: "
    else:
        subject = f"attempt {run.session.progress.total + 1}: "
    parts = []
    if attempt:
        model = f" on {attempt.choice.model}" if attempt.choice else ""
        parts.append(f"score {attempt.score:.2f}{model}")
    if raised:
        parts.append(raised)
    if isinstance(to, EndPostSteps) and change.post_steps:
        next_step: str = change.post_steps.delivery
    elif isinstance(to, Wait) and to.reason not in (Reason.AT_PROVIDER, Reason.STAGES):
        seconds = to.timer.seconds if to.timer else 0
        next_step = f"retry in {round(seconds, 1):g} s" if seconds else "retry now"
    elif isinstance(to, Queue) and change.plan:
        next_step = "next step"
    else:
        next_step = to.status
    if to.reason not in (None, Reason.THRESHOLD, Reason.BACKOFF, Reason.ERROR):
        next_step = f"{next_step} ({to.reason})"
    return subject + ", ".join([*parts, next_step])
