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
    "outage": re.compile("(?i:overloaded)|UNAVAILABLE"),
    "bad_model": re.compile("model_not_found|NOT_FOUND"),
    "bad_key": re.compile("invalid_api_key|UNAUTHENTICATED|PERMISSION_DENIED"),
    "rate_limit": re.compile("RESOURCE_EXHAUSTED"),
}
_RATE_LIMIT = re.compile("rate_limit|too_many_requests")
_TOO_LONG = re.compile(
    "max(imum)? context length|reduce the length of the messages"
    "|input token count|number of tokens allowed",
    re.IGNORECASE,
)


def cause_of_code(error: Mapping[str, Any], message: str, status: int | None) -> Cause | None:
    """The cause that an error object names, or None if only its HTTP status can tell."""
    codes = " ".join(str(error.get(name)) for name in ("code", "type", "status"))
    details = json.dumps(error.get("details"), default=str)
    cause = next((cause for cause, known in _CODES.items() if known.search(codes)), None)
    if "API_KEY_INVALID" in details:
        return "bad_key"
    if cause == "rate_limit" and "PerDay" in details:
        return "quota"
    if "FAILED_PRECONDITION" in codes and "billing" in message.lower():
        return "quota"
    if cause not in ("quota", "rate_limit") and _TOO_LONG.search(message):
        return "too_long"
    metadata = error.get("metadata")
    if (
        status == 403
        and isinstance(metadata, Mapping)
        and {"reasons", "flagged_input"} & {*metadata}
    ):
        return "bad_request"  # OpenRouter's moderation
    return cause or ("rate_limit" if (status or 0) < 400 and _RATE_LIMIT.search(codes) else None)
