"""Checks, flaws and reasons in the words of an editor, who has never seen their names."""

from __future__ import annotations

from redraft.core.status import Reason
from redraft.reports.formatting import words

_CHECKS = {
    "contains": "has “{}”",
    "excludes": "avoids “{}”",
    "contains (any term)": "has every term",
    "excludes (any term)": "avoids every term",
    "min_words": "enough words",
    "max_words": "limit on words",
    "min_chars": "enough characters",
    "max_chars": "limit on characters",
    "items": "number of items",
    "choices": "one of the choices",
    "keeps": "keeps the source's details",
    "numbers_from": "no made-up numbers",
    "regex": "pattern",
    "json_schema": "shape",
    "unique": "unlike other rows",
    "format": "usable reply",
    "filled": "filled in",
    "malformed": "in the wrong shape",
    "filtered": "blocked by the provider",
    "recited": "repeats the prompt",
    "chatter": "remarks around the text",
    "no_material": "asks for material",
    "looped": "repeats itself",
    "unfilled": "has a gap to fill in",
    "copied": "copies its example",
}
_REASONS: dict[str, str] = {
    Reason.THRESHOLD: "good enough",
    Reason.MAX_ATTEMPTS: "no attempts left",
    Reason.PLATEAU: "no longer improving",
    Reason.RULE: "by the job's own rule",
    Reason.BUDGET: "budget used up",
    Reason.BACKOFF: "before the next attempt",
    Reason.ERROR: "after an error",
    Reason.OUTAGE: "for the provider to come back",
    Reason.RETRY_LATER: "at the job's own wish",
    Reason.RATE_LIMIT: "for the provider's rate limit",
    Reason.AT_PROVIDER: "at the provider",
    Reason.STAGES: "for its stages",
    Reason.CRASH: "after a worker crashed",
    Reason.UNKNOWN_JOB: "no worker knows its job",
    Reason.UNFIT_INPUT: "its input no longer fits",
    Reason.REVIEW: "in review",
    Reason.QUESTION: "for an answer",
    Reason.CALLER: "on request",
    Reason.MAX_STEPS: "too many steps",
    Reason.INVALID_INPUT: "its input cannot be used",
    Reason.MAX_ERRORS: "too many errors",
    Reason.MAX_CRASHES: "it kept crashing workers",
    Reason.JOB_FAILED: "the job gave it up",
    Reason.BAD_KEY: "the provider refused the key",
    Reason.QUOTA: "out of credit",
    Reason.BAD_MODEL: "unknown model",
    Reason.NO_PRICE: "its model has no price",
    Reason.OUTPUT_LIMIT: "the reply ran out of room",
    Reason.BAD_REQUEST: "the provider refused it",
    Reason.CORRUPT: "damaged",
    Reason.REVOKED: "stopped in Flower",
    Reason.STALE: "no new draft came",
    Reason.MAX_AGE: "open for too long",
    Reason.UNANSWERED: "no answer in time",
    Reason.BREAKER: "too few rows pass",
    Reason.TARGET: "target met",
}


def of_check(name: str) -> str:
    """A check such as "title.contains:Norvik", a flaw, or a scorer of the job's own."""
    path, _, term = name.partition(":")
    field, _, check = path.rpartition(".")
    said = words(name.removeprefix(f"{field}."))
    if check in _CHECKS:
        said = _CHECKS[check].format(term or "…")
    return f"{words(field)}: {said}" if field else said


def of_reason(reason: str) -> str:
    """What follows a status, as in "waiting at the provider"."""
    return _REASONS.get(reason) or words(reason)
