"""One run of a session, node by node, from its claim to its commit."""

from __future__ import annotations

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
    Finish,
    NewAttempt,
    Pause,
    Queue,
    Timer,
    Update,
    Wait,
    WaitInLine,
    Wipe,
)
from redraft.core.decide import after_attempt, decide, storable, tally
from redraft.core.errors import InvalidInput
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
    after_setback,
)
from redraft.core.plan import Move
from redraft.core.progress import Progress
from redraft.core.record import Record, moment
from redraft.core.status import Reason, Status
from redraft.core.validation import TooLarge, clip, encode
from redraft.engine import steps
from redraft.engine.attempts import Draft, Scored, best_of, write_drafts
from redraft.engine.state import SessionState
from redraft.engine.steps import run_phase
from redraft.ladder.learning import choose_attempt, outcome_of
from redraft.plans.planning import before_pause, follows_plan, tend_plan
from redraft.reruns.step import rescore
from redraft.storage.redis.leases import Claim
from redraft.worker import quarantine
from redraft.worker.run import Outcome, Pass, WorkerServices

if TYPE_CHECKING:
    from redraft.core.settings import Settings

Node = BaseNode[Pass, WorkerServices, Outcome]
Run = GraphRunContext[Pass, WorkerServices]

_NOTHING_TO_RUN = {
    "stale": "skipped: the session has moved on",
    "batch_paused": "skipped: its batch is paused",
    "closed": "skipped: its batch has stopped",
    "full": "put off: Redis is full",
    "corrupt": "failed (corrupt)",
}

_SHOWN_MESSAGES = 50
_MOST_WAITS = 4
"""For a call of the job's own that was not reserved, of which no more is known."""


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
        session = ctx.state.session

        async def generate() -> dict[int, Draft]:
            if session.policy.learns and not session.record.supplied:
                await choose_attempt(ctx.deps, session)
            return await write_drafts(ctx.deps, session)

        drafts = await ctx.state.run_job_code(generate())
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
        setbacks = await run.run_job_code(steps.run_post_steps(ctx.deps, session))
        if isinstance(setbacks, BaseException):
            setbacks = dict.fromkeys(steps.running_post_steps(session), setbacks)
        errors = [each for each in setbacks.values() if not isinstance(each, Suspend | RetryLater)]
        for error in errors:
            ctx.deps.on_error(error)
        described = {
            name: (each, describe(each, ctx.deps.settings)) for name, each in setbacks.items()
        }
        change = steps.after_post_steps(session, described)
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


NODES: tuple[type[Node], ...] = (
    LoadSession,
    Rescore,
    Prepare,
    Generate,
    Assess,
    RecordAttempt,
    CheckCompletion,
    CheckSetback,
    RunPostSteps,
    SaveAndSchedule,
    FinishAndWipe,
    BuildResult,
)


@cache
def pass_graph() -> Graph:
    """The nodes as a pydantic-graph `Graph`, which checks their edges and draws them."""
    builder = GraphBuilder(
        name="pass",
        state_type=Pass,
        deps_type=WorkerServices,
        input_type=LoadSession,
        output_type=Outcome,
        auto_instrument=False,
    )
    builder.add(builder.edge_from(builder.start_node).to(LoadSession))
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
    node: Any = LoadSession()
    while not isinstance(node, End):
        node = await node.run(ctx)
    outcome: Outcome = node.data
    return outcome


async def load(run: Pass, services: WorkerServices, claim: Claim) -> Change | None:
    """Fill `run.session` and start the pass's clock. Gives a change if the pass should end here."""
    record = claim.record
    try:
        job = services.jobs.get(record.job)
        if job is None:
            return await _unknown_job(services, record)
        session = run.session = SessionState(services, job, run.lease, claim)
    except (ValueError, KeyError, TypeError):
        return Change(Finish(Status.FAILED, Reason.CORRUPT))
    if quarantine.convicted(record, session.policy.max_crashes):
        return _convicted(session)
    try:
        session.type_input()
    except Exception as error:
        # Post steps run for this failure too, and get the input as JSON.
        if not record.status.final:
            origin = f"{record.origin}: " if record.origin else ""
            cause = error if isinstance(error, InvalidInput) else f"{type(error).__name__}: {error}"
            return Change(Finish(Status.FAILED, Reason.INVALID_INPUT), error=f"{origin}{cause}")
    if session.progress.age >= session.policy.max_age and not record.status.final:
        return Change(Finish(Status.EXPIRED, Reason.MAX_AGE))
    if not quarantine.suspected(record, session.policy.max_crashes):
        await services.quarantine.admit(run)
    elif not services.quarantine.has_room_for(record):
        return Change(WaitInLine(Reason.CRASH, quarantine.LINE))
    else:
        isolation = await services.quarantine.isolate(run, record)
        try:
            await session.journal.save(Update(isolation=isolation))
        except Fenced as fenced:
            run.interrupt(fenced)
    attributes = {
        "redraft.job": run.job,
        "redraft.session_id": record.id,
        "redraft.attempt": session.progress.total + 1,
    }
    run.span = telemetry.start_pass_span(run.job, record.traceparent, attributes)
    run.start_clock()
    return None


def _convicted(session: SessionState) -> Change:
    record, progress = session.record, session.progress
    cause = f"Its worker died {record.crashes} times in a row while running it."
    if not record.status.final:
        return Change(Finish(Status.FAILED, Reason.MAX_CRASHES), error=cause)
    unfinished = [s.name for s in session.job.flow.phase("post") if s.key not in session.journal]
    errors = dict.fromkeys(unfinished, cause) | progress.post_errors
    return Change(Wipe(record.status), progress=progress.replace(post_errors=errors))


async def _unknown_job(services: WorkerServices, record: Record) -> Change:
    """It waits for a worker that knows the job. If none is alive, only for a grace period."""
    if record.post_steps_unknown:
        return Change(Wipe(record.status))
    workers = await services.store.fleet.workers()
    known = {*services.jobs, *(job for worker in workers for job in worker.jobs)}
    if record.job in known:
        return Change(Wait(Reason.UNKNOWN_JOB, Timer(random.uniform(0.1, 0.5))))
    error = f"No worker knows the job '{record.job}'. Workers know: {job_names(known)}."
    since = record.progress.unknown_since or record.now
    grace = services.settings.unknown_job_seconds
    if record.now - since >= grace:
        return Change(Finish(Status.FAILED, Reason.UNKNOWN_JOB), error=error)
    delay = min(max(0.5, (record.now - since) / 4), 5, since + grace - record.now)
    progress = record.progress.replace(unknown_since=since)
    return Change(Wait(Reason.UNKNOWN_JOB, Timer(delay)), progress=progress, error=error)


async def save(
    run: Pass, services: WorkerServices, change: Change, *, unfinished: bool = False
) -> bool:
    """Commit the pass. False if the lease was lost, in which case nothing was written."""
    run.deadline, posts, updates = None, None, []
    services.quarantine.release(run)
    if run.loaded:
        posts, updates = run.session.job.has_post_steps, [run.session.recipe_update()]
        if run.session.messages and not change.to.status.final:
            updates.append(Update(journal={MESSAGES_KEY: _shown(run.session)}))
        if run.session.journal.unsaved and not (change.attempt or change.ends_attempt):
            updates.append(Update(journal=run.session.journal.unsaved))
    leases = services.store.leases
    return await leases.commit(run.lease, change, *updates, posts=posts, unfinished=unfinished)


def _shown(session: SessionState) -> str:
    """The latest conversation, for the console. Jobs may have put anything in it."""
    turns = [
        turn if isinstance(turn, dict) else {"role": turn.role, "content": turn.content}
        for turn in session.messages[-_SHOWN_MESSAGES:]
        if isinstance(turn, dict) or hasattr(turn, "role")
    ]
    shown = [{name: clip(str(turn.get(name))) for name in ("role", "content")} for turn in turns]
    return encode(shown, "The conversation", 2**31)


def named(setback: BaseException) -> BaseException:
    """The setback as the rules take it. A value over a limit will be over it again, so it fails."""
    return (
        NamedFailure(Reason.TOO_LARGE, str(setback)) if isinstance(setback, TooLarge) else setback
    )


async def stop_for_a_fault(
    services: WorkerServices, session: SessionState, setback: BaseException, text: str
) -> BaseException:
    """Stop for a lasting fault of the account where waiting would not do, and give the setback.

    A run in its caller's own process has read its key once, and someone is waiting for it. A fleet
    waits for the cure, but pauses a batch before its rows reach `max_age`.
    """
    if not (isinstance(setback, Outage) and setback.fault):
        return setback
    if not (setback.lasted or session.progress.waits >= _MOST_WAITS):
        return setback
    batches, batch = services.store.of(BatchStore), session.record.batch
    queue = (await batches.status(batch)).queue if batch else session.record.queue
    is_late = max(setback.lasted, session.progress.age) > session.policy.max_age / 2
    if not (str(queue).startswith(PRIVATE_QUEUE) or (batch and is_late)):
        return setback
    if not batch:
        return NamedFailure(setback.fault, text)
    await batches.pause(batch, setback.fault, text)
    return setback


def describe(setback: BaseException, settings: Settings) -> str:
    """A setback in words that are safe to store: of bounded length, and with no secret."""
    try:
        text = str(setback)
    except Exception:
        text = ""
    if not isinstance(setback, Fail | RetryLater | Suspend):
        text = f"{type(setback).__name__}: {text}" if text else type(setback).__name__
    return clip(settings.redact(text)) if text else ""


def summary(run: Pass, change: Change, raised: str | None) -> str:
    """A pass's end in one line, such as "attempt 2: score 0.40, retry in 4 s"."""
    to, attempt = change.to, change.attempt.attempt if change.attempt else None
    if not run.loaded:
        subject = ""
    elif run.session.record.status.final:
        subject = "post steps: "
    elif run.session.record.rescore:
        subject = "scored again: "
    else:
        subject = f"attempt {run.session.progress.total + 1}: "
    parts = [f"score {attempt.score:.2f}"] if attempt else []
    if attempt and attempt.choice:
        parts[0] += f" on {attempt.choice.model}"
    parts += [raised] if raised else []
    if isinstance(to, Wait) and to.reason is not Reason.AT_PROVIDER:
        seconds = to.timer.seconds if to.timer else 0
        next_step = f"retry in {round(seconds, 1):g} s" if seconds else "retry now"
    else:
        next_step = "next step" if change.plan and isinstance(to, Queue) else to.status
    why = to.reason not in (None, Reason.THRESHOLD, Reason.BACKOFF, Reason.ERROR)
    return subject + ", ".join([*parts, f"{next_step} ({to.reason})" if why else next_step])
