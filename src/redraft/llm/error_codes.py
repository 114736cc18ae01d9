"""What the codes in an error from an OpenAI-compatible server or from Google mean.

pydantic-ai knows these too, but takes over a second to import, and a refusal must be acted on at
once. tests/unit/test_error_codes.py holds the two to the same answers.
"""

from __future__ import annotations

import json
import re
from collections.abc import Mapping
from typing import Any, Literal

Cause = Literal[
    "rate_limit", "outage", "sample", "too_long", "bad_request", "bad_key", "quota", "bad_model"
]

_CODES: dict[Cause, re.Pattern[str]] = {
    "quota": re.compile(
        "insufficient_quota|exceeded_current_quota|credit_balance_exhausted"
        "|(billing_hard|spend|usage)_limit_(reached|exceeded)"
    ),
    "too_long": re.compile("context_length_exceeded"),
    "outage": re.compile("overloaded", re.IGNORECASE),
    "bad_model": re.compile("model_not_found"),
    "bad_key": re.compile("invalid_api_key"),
}
_RATE_LIMIT = re.compile("rate_limit|too_many_requests")
_TOO_LONG = re.compile("max(imum)? context length|reduce the length of the messages")
_GOOGLE_STATUSES: dict[str, Cause] = {
    "RESOURCE_EXHAUSTED": "rate_limit",
    "UNAVAILABLE": "outage",
    "UNAUTHENTICATED": "bad_key",
    "PERMISSION_DENIED": "bad_key",
    "NOT_FOUND": "bad_model",
}


def cause_of_code(error: Mapping[str, Any], message: str, status: int | None) -> Cause | None:
    """The cause that an error object names, or None if only its HTTP status can tell."""
    said, codes = message.lower(), f"{error.get('code')} {error.get('type')}"
    if by_google := _google_cause(str(error.get("status")), said, error.get("details")):
        return by_google
    cause = next((cause for cause, known in _CODES.items() if known.search(codes)), None)
    if cause != "quota" and _TOO_LONG.search(said):
        return "too_long"
    metadata = error.get("metadata")
    if (
        status == 403
        and isinstance(metadata, Mapping)
        and {"reasons", "flagged_input"} & {*metadata}
    ):
        return "bad_request"  # OpenRouter's moderation
    return cause or ("rate_limit" if (status or 0) < 400 and _RATE_LIMIT.search(codes) else None)


def _google_cause(status: str, said: str, details: object) -> Cause | None:
    told = json.dumps(details, default=str)
    if "API_KEY_INVALID" in told:
        return "bad_key"
    if (status == "RESOURCE_EXHAUSTED" and "PerDay" in told) or (
        status == "FAILED_PRECONDITION" and "billing" in said
    ):
        return "quota"
    if status == "INVALID_ARGUMENT" and re.search(
        "input token count|number of tokens allowed", said
    ):
        return "too_long"
    return _GOOGLE_STATUSES.get(status)
