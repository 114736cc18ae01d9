"""Tells a provider's outage from a request that can never work.

It knows the errors of pydantic-ai and of the OpenAI and Anthropic SDKs, so a job that brings its
own agent or client is treated like one that uses `ctx.chat`. It goes by class names, because
importing those libraries only to look at an exception would cost seconds.
"""

from __future__ import annotations

import time
from dataclasses import dataclass
from email.utils import parsedate_to_datetime
from typing import Any

from redraft.session.limits import MAX_SECONDS, clip
from redraft.session.setbacks import NamedFailure, Outage
from redraft.session.status import Reason

_LIBRARIES = ("pydantic_ai", "openai", "anthropic")
_NO_REPLY = {"ModelConnectionError", "ModelRequestTimeout", "APIConnectionError"}
_GARBLED = {"ModelEmptyResponseError", "ModelInvalidResponseError"}
_STATUS_OF_KIND = {
    "ModelQuotaExceededError": 402,
    "ModelAuthenticationError": 401,
    "ModelNotFoundError": 404,
    "ModelRateLimitError": 429,
    "ModelUnavailableError": 503,
    "ModelServerError": 500,
    "ModelRequestRejectedError": 400,
}
_REFUSALS = {
    401: (Reason.BAD_KEY, "The provider refused the API key"),
    402: (Reason.QUOTA, "The provider's quota or credit is used up"),
    403: (Reason.BAD_KEY, "The provider refused the API key"),
    404: (Reason.BAD_MODEL, "The provider has no such model or address"),
}


@dataclass(frozen=True)
class ProviderError:
    """What a provider's error means for the session, and for the bill."""

    setback: Outage | NamedFailure
    maybe_billed: bool
    rate_limited: bool = False


def classify_error(error: BaseException) -> ProviderError | None:
    """What an exception means, or None if it is not a provider's error."""
    ancestry = [kind for kind in type(error).__mro__ if kind.__module__.startswith(_LIBRARIES)]
    kinds = {kind.__name__ for kind in ancestry}
    detail = clip(str(error), 500)
    status = getattr(error, "status_code", None) if kinds else None
    status = next((code for kind, code in _STATUS_OF_KIND.items() if kind in kinds), status)
    if kinds and getattr(error, "code", None) == "insufficient_quota":
        status = 402
    midway = bool(getattr(error, "in_stream", False))
    if kinds & _NO_REPLY:
        unsent = getattr(error, "phase", None) in ("pool", "connect")
        return ProviderError(
            Outage(f"The provider did not answer: {detail}"), maybe_billed=not unsent
        )
    if status in (408, 409, 425, 429) or (status and status >= 500):
        outage = Outage(f"The provider is unavailable: {detail}", _retry_after(error))
        # A gateway's timeout says nothing about what the model behind it did.
        billed = midway or getattr(error, "status_code", None) in (408, 504, 524)
        return ProviderError(outage, maybe_billed=billed, rate_limited=status == 429)
    if status and status >= 400 and not kinds & _GARBLED:
        reason, cause = _REFUSALS.get(
            status, (Reason.BAD_REQUEST, "The provider rejected the request")
        )
        return ProviderError(NamedFailure(reason, f"{cause}: {detail}"), maybe_billed=midway)
    return None


def _retry_after(error: Any) -> float | None:
    seconds = getattr(error, "retry_after", None)
    headers = getattr(getattr(error, "response", None), "headers", None) or {}
    if seconds is None and (header := headers.get("retry-after")):
        try:
            seconds = float(header)
        except ValueError:
            try:
                seconds = parsedate_to_datetime(header).timestamp() - time.time()
            except ValueError:
                return None
    return min(seconds, MAX_SECONDS) if seconds is not None and seconds >= 0 else None
