"""Says in a sentence why a session stands where it does."""

from __future__ import annotations

from redraft.session.decisions import PAST_TENSE
from redraft.session.inbox import best_attempt, failed_gates
from redraft.session.progress import last_decision
from redraft.session.result import Result
from redraft.session.status import Reason, Status

_STOPPED = {
    Reason.MAX_ATTEMPTS: "It used all its attempts.",
    Reason.PLATEAU: "Its scores had stopped rising.",
    Reason.BUDGET: "Its own budget could not pay for another call.",
    Reason.NOT_WORTH_IT: "Another attempt was not worth its price.",
    Reason.DEADLINE: "Its batch reached its deadline.",
    Reason.MOVED_ON: "The plan moved on from a step that had not passed.",
}


def verdict(result: Result) -> str:
    """Who or what decided, and on which grounds. It is empty while nothing has been decided."""
    last = last_decision(result)
    if result.decision and last and result.done:
        said = [
            f"{last.by or 'A reviewer'} {PAST_TENSE[last.kind]} it on {last.at:%Y-%m-%d at %H:%M %Z}."
        ]
        if result.decision == "edit" and not result.plan:
            said.append("A person wrote this output.")
        if last.overruled:
            said.append(f"It breaks {', '.join(last.overruled)}, which they overruled.")
        return " ".join([*said, _grounds(result)]).strip()
    if result.passed and result.plan:
        return "Each step that ran reached the bar."
    if result.status is Status.PAUSED and result.reason is Reason.REVIEW:
        return f"It waits for a reviewer. {_grounds(result)}".strip()
    if result.status in (Status.PASSED, Status.EXHAUSTED) and result.reason:
        return f"{_STOPPED.get(result.reason, '')} {_grounds(result)}".strip()
    return ""


def _grounds(result: Result) -> str:
    best = None if result.plan and result.plan.finished else best_attempt(result)
    if best is None:
        return ""
    if best.flaw:
        return "No attempt gave a usable reply."
    if gates := failed_gates(result):
        return f"Attempt {best.number} fails {', '.join(gates)}."
    return f"Attempt {best.number} scored {best.score:.2f}, and its bar was {best.threshold:.2f}."
