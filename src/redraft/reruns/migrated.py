"""What a row of release 1.0 was made with, which its first submit after the migration works out.

That release stored only a hash of it, so it can be told only by comparing with a job at hand.
"""

from __future__ import annotations

from redraft.checks.scorer import Scoring
from redraft.core.job_spec import JobSpec, MadeWith, stamp_of
from redraft.core.policy import Policy
from redraft.core.record import Record
from redraft.core.score import Tier


def made_with(record: Record, spec: JobSpec, wanted: Policy) -> MadeWith | None:
    """The present job, if that is what made the row. None for another, or for a row that has not run."""
    if record.policy is None:
        return None
    found = spec.made(wanted) if record.decision else None
    # A reprocess replaces the stored policy, and leaves the stamp.
    for policy in (spec.policy.merged(record.overrides), record.policy, wanted):
        for judge in (None, spec.judge_model):
            if record.stamp in (None, stamp_of(spec.version, policy, spec.model, judge)):
                found = spec.model_copy(update={"judge_model": judge}).made(policy)
    scored = [each.scores for each in record.attempts() if "format" not in each.scores]
    if found and scored and not scored[-1].keys() >= {*spec.gates}:
        return found.model_copy(update={"checks": ""})
    return found


def scored_by(record: Record, scoring: Scoring, judge: str | None) -> tuple[str, ...]:
    """The ids of its rules. It has only the scorers' names, so those that are still there count."""
    attempts = record.attempts()
    names = {name for each in attempts for name in each.scores}
    tier = max((each.tier for each in attempts), default=Tier.FAULTY)
    known = [
        each
        for each in scoring.scorers
        if each.name in names or tier < (Tier.GATE_FAILED if each.gate else Tier.SOUND)
    ]
    return scoring.rule_ids_of(known, judge)
