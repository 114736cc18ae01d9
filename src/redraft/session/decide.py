"""The one place that decides whether a session passes, retries, pauses or stops."""

from dataclasses import dataclass

from redraft.session.faults import remembered
from redraft.session.limits import MAX_SESSION_ATTEMPTS
from redraft.session.policy import Policy, exact
from redraft.session.progress import Best, Progress
from redraft.session.score import Assessment, Tier
from redraft.session.status import Reason, Status


@dataclass(frozen=True, slots=True)
class Decision:
    """The status that a session takes next, and why. A retry has a `delay` in seconds."""

    status: Status
    reason: Reason
    delay: float | None = None


def tally(
    policy: Policy, progress: Progress, assessment: Assessment, **changes: object
) -> Progress:
    """The progress after one more scored draft. The first draft of the highest rank is the best."""
    best = progress.best
    if best is None or assessment.rank > best.rank:
        best = Best(number=progress.total + 1, tier=assessment.tier, score=assessment.score)
    return progress.replace(
        total=progress.total + 1,
        attempts=progress.attempts + 1,
        best=best,
        trail=extended_trail(policy, progress.trail, best.rank),
        feedback=assessment.feedback,
        faults=remembered(progress.faults, progress.feedback, assessment.feedback),
        errors=0,
        waits=0,
        stumbles=None,
        gave_up=None,
        timed_out=False,
        **changes,
    )


def extended_trail(
    policy: Policy, trail: tuple[float, ...], best: tuple[Tier, float]
) -> tuple[float, ...]:
    """`Progress.trail` after an attempt that left the best draft at this rank."""
    if policy.plateau is None:
        return ()
    # Moving up a tier is always a gain, even if the score is lower.
    return (*trail, float(2 * best[0] + exact(best[1])))[-policy.plateau.patience - 1 :]


def attempts_left(policy: Policy, progress: Progress) -> int:
    """How many more attempts this round may have."""
    in_round = (progress.allowed or policy.max_attempts) - progress.attempts
    return max(0, min(in_round, MAX_SESSION_ATTEMPTS - progress.total))


def clears_bar(policy: Policy, progress: Progress) -> bool:
    """Whether the best draft is good enough to pass. No rule passes one that failed a gate."""
    best = progress.best
    if not (best and best.tier is Tier.SOUND):
        return False
    if progress.ruled in (None, "policy"):
        return best.score >= policy.bar(progress.attempts)
    return progress.ruled == "pass"


def decide(
    policy: Policy,
    progress: Progress,
    *,
    supplied: bool = False,
    out_of_budget: bool = False,
    random_share: float = 0.5,
) -> Decision:
    """What follows from `progress`. With `supplied`, the caller brings on the next attempt."""
    if out_of_budget:
        return _stop(policy, progress, Reason.BUDGET)
    if clears_bar(policy, progress):
        return Decision(Status.PASSED, Reason.THRESHOLD)
    if progress.ruled == "review":
        return Decision(Status.PAUSED, Reason.REVIEW)
    if progress.ruled == "stop":
        return _stop(policy, progress, Reason.RULE)
    if not attempts_left(policy, progress):
        return _stop(policy, progress, Reason.MAX_ATTEMPTS)
    if progress.gave_up:
        return _stop(policy, progress, progress.gave_up.reason)
    if progress.ruled != "retry" and _on_plateau(policy, progress.trail):
        return _stop(policy, progress, Reason.PLATEAU)
    if supplied:
        return Decision(Status.PAUSED, Reason.CALLER)
    # A provider's batch is wait enough, and a backoff would scatter the rows of a round.
    delay = policy.backoff.delay(progress.attempts, random_share)
    return Decision(Status.WAITING, Reason.BACKOFF, 0 if policy.delivery == "batch" else delay)


def _on_plateau(policy: Policy, trail: tuple[float, ...]) -> bool:
    if policy.plateau is None or len(trail) <= policy.plateau.patience:
        return False
    return exact(trail[-1]) - exact(trail[0]) < exact(policy.plateau.min_gain)


def _stop(policy: Policy, progress: Progress, reason: Reason) -> Decision:
    best = progress.best
    if progress.sent_back or (best and best.merit < (policy.review_below or 0)):
        return Decision(Status.PAUSED, Reason.REVIEW)
    return Decision(Status.EXHAUSTED, reason)
