"""Classes a provider's error, once: as a wait, or as a fault of this sample, this row or this account.

It knows the errors of pydantic-ai and of the providers' own SDKs, so a job that brings its own
agent or client is treated like one that uses `ctx.chat`. It goes by class names, because importing
those libraries only to look at an exception would cost seconds.
"""

from __future__ import annotations

import json
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

from redraft.llm.billing import Billed, billed_in
from redraft.llm.error_codes import Cause, cause_of_code
from redraft.llm.headers import retry_after, seconds_in, used_up_for
from redraft.llm.replies import FEEDBACK, UnusableReply
from redraft.llm.request import Request
from redraft.session.limits import clip
from redraft.session.setbacks import NamedFailure, Outage
from redraft.session.status import Reason

_LIBRARIES = ("pydantic_ai", "openai", "anthropic", "groq", "google.genai")
_NO_REPLY = {"ModelConnectionError", "ModelRequestTimeout", "APIConnectionError"}
_UNSENT = ("ConnectError", "ConnectTimeout", "PoolTimeout")
_GARBLED = {"ModelEmptyResponseError", "ModelInvalidResponseError"}
_CAUSE_OF_KIND: dict[str, Cause] = {
    "ModelQuotaExceededError": "quota",
    "ModelAuthenticationError": "bad_key",
    "ModelNotFoundError": "bad_model",
    "ModelContextWindowExceededError": "too_long",
    "ModelRateLimitError": "rate_limit",
    "ModelUnavailableError": "outage",
}
_CAUSE_OF_STATUS: dict[int, Cause] = {
    401: "bad_key",
    402: "quota",
    403: "bad_key",
    404: "bad_model",
    413: "too_long",
    429: "rate_limit",
    **dict.fromkeys((408, 409, 425, 498), "outage"),
}
# What pydantic-ai does not know, or knows for only one provider's client. tests/support/providers.py
# has each provider's own words.
_WORDING: dict[Cause, str] = {
    "sample": "json_validate_failed|tool_use_failed|output_parse_failed",
    "quota": "credit balance is too low|insufficient.(balance|credits|funds)|budget.(has been |limit )?exceeded"
    "|exceeded ?budget|blocked_api_access|spend(ing)? (limit|cap)|reached your specified .*usage limits",
    "too_long": "request too large|exceed_context_size|context size|context.?window.?exceeded|prompt is too long"
    "|longer than the maximum model length|exceeds the context length",
    "bad_key": "api key (is )?(not valid|expired)|pass a valid api key|incorrect api key",
    "bad_model": "not a valid model|invalid model name|model_decommissioned|requires more system memory",
    "bad_request": "input was flagged|roles must alternate|jinja exception|system role not supported",
}
_SAID_WAIT = re.compile(
    r"(?:try again|retry) (?:in|after) (\d[\d.hms]*?)(?:\.?$|\.? )", re.IGNORECASE
)
_ADVICE: dict[Cause, tuple[str, str]] = {
    "rate_limit": ("The provider is limiting our rate", "redraft slows down and tries again."),
    "outage": ("The provider is unavailable", "redraft waits and tries again."),
    "too_long": (
        "The request is too large for the model or the account",
        "It is not retried. Shorten the input, or lower --max-output-tokens.",
    ),
    "bad_request": (
        "The provider rejected the request",
        "It is not retried. Change the input or the job.",
    ),
    "bad_key": (
        "The provider refused the API key",
        "It is not retried. Correct the key, and run it again.",
    ),
    "quota": (
        "The provider's quota or credit is used up",
        "It is not retried. Add credit or raise the limit there, and run it again.",
    ),
    "bad_model": (
        "The provider has no such model or address",
        "It is not retried. Check the model's name and the server's URL, and run it again.",
    ),
}


@dataclass(eq=False)
class ErrorReply(Exception):
    """A provider's error as it came over the wire, whichever client got it."""

    status: int | None
    body: Any
    headers: Mapping[str, str] = field(default_factory=dict)
    midway: bool = False
    """The model had begun to answer."""

    @property
    def error(self) -> Mapping[str, Any]:
        """The object that has the `message`, out of whatever is wrapped around it."""
        body = self.body
        if isinstance(body, str):
            with suppress(ValueError):
                body = json.loads(body)
        body = body[0] if isinstance(body, list) and body else body
        if isinstance(body, Mapping):
            body = body.get("error") or body
        return body if isinstance(body, Mapping) else {"message": body}

    @property
    def message(self) -> str:
        """The provider's own words, on one line and with no markup."""
        error = self.error
        said = (
            error.get("message")
            or error.get("detail")
            or ("" if "message" in error else json.dumps(error))
        )
        return clip(
            " ".join(
                re.sub(r"(?s)<(style|script).*?</\1>|</?[a-zA-Z!][^>]*>", " ", str(said)).split()
            ),
            400,
        )

    def __str__(self) -> str:
        return ": ".join(filter(None, (f"HTTP {self.status}" if self.status else "", self.message)))


class NoReply(Exception):
    """A request got no whole answer. If it was `sent`, the provider may have billed it."""

    def __init__(self, detail: str, *, sent: bool) -> None:
        super().__init__(detail)
        self.sent = sent


@dataclass(frozen=True)
class ProviderError:
    """What a provider's error means for the session, and for the bill."""

    cause: Cause
    setback: Outage | NamedFailure | UnusableReply
    maybe_billed: bool
    could_be_the_input: bool = False
    """It is an outage of a kind that one input can cause, such as a 500."""
    billed: Billed | None = None
    """What the error itself says that the call has used."""


def classify_error(error: BaseException, request: Request | None = None) -> ProviderError | None:
    """What an exception means, or None if it is not a provider's error.

    Words that it only echoes from the `request` do not count.
    """
    sent = (
        " ".join(word for each in request.messages for word in each.content.split()).lower()
        if request
        else ""
    )
    if isinstance(error, NoReply):
        return _unanswered(str(error), sent=error.sent)
    if isinstance(error, ErrorReply):
        billed = billed_in(error.body.get("usage") if isinstance(error.body, Mapping) else None)
        has_bill = billed.input or billed.output or billed.cost
        return replace(_classified(error, set(), sent), billed=billed if has_bill else None)
    kinds = {
        kind.__name__ for kind in type(error).__mro__ if kind.__module__.startswith(_LIBRARIES)
    }
    if kinds & _NO_REPLY:
        cause = error.__cause__ and (error.__cause__.__cause__ or error.__cause__)
        unsent = (
            getattr(error, "phase", None) in ("pool", "connect")
            or type(error.__cause__).__name__ in _UNSENT
        )
        return _unanswered(str(cause or "") or str(error), sent=not unsent)
    if not kinds & {"ModelAPIError", "APIError"} or kinds & _GARBLED:
        return None
    status = getattr(error, "status_code", None) or getattr(error, "code", None)
    headers = getattr(error, "headers", None) or getattr(
        getattr(error, "response", None), "headers", None
    )
    reply = ErrorReply(
        status if isinstance(status, int) else None,
        getattr(error, "body", None) or getattr(error, "details", None) or str(error),
        {name.lower(): value for name, value in (headers or {}).items()},
        midway=bool(getattr(error, "in_stream", False)),
    )
    return _classified(reply, kinds, sent)


def _unanswered(detail: str, *, sent: bool) -> ProviderError:
    """The outage of a call that got no answer at all."""
    advice = "" if sent else " If this goes on, check that the server runs, and its URL."
    text = f"The provider did not answer ({clip(detail, 200).rstrip('.')}). redraft waits and tries again.{advice}"
    return ProviderError("outage", Outage(text), maybe_billed=sent, could_be_the_input=sent)


def _classified(reply: ErrorReply, kinds: set[str], sent: str) -> ProviderError:
    error = reply.error
    if (reply.status or 0) < 400 and str(error.get("code")).isdecimal():  # an error within a 200
        reply = replace(reply, status=int(error["code"]))
    cause = _cause(reply, kinds, sent)
    if cause == "sample":
        text = error.get("failed_generation")
        flawed = UnusableReply(
            "malformed", FEEDBACK["malformed"], text if isinstance(text, str) else ""
        )
        return ProviderError(cause, flawed, maybe_billed=True)
    what, advice = _ADVICE[cause]
    text = f"{what} ({reply}). {advice}"
    if cause not in ("rate_limit", "outage"):
        reason = Reason.BAD_REQUEST if cause == "too_long" else Reason(cause)
        return ProviderError(cause, NamedFailure(reason, text), maybe_billed=reply.midway)
    # A gateway's timeout says nothing about what the model behind it did.
    timed_out = reply.status in (408, 504, 524)
    return ProviderError(
        cause,
        Outage(text, _wait(reply)),
        maybe_billed=reply.midway or timed_out,
        could_be_the_input=cause == "outage" and (timed_out or reply.status in (None, 200, 500)),
    )


def _cause(reply: ErrorReply, kinds: set[str], sent: str) -> Cause:
    error = reply.error
    said = f"{error.get('code')} {error.get('type')} {reply.message}".lower()
    for cause, wording in _WORDING.items():
        if any(not _is_echo(found, sent) for found in re.finditer(wording, said)):
            return cause
    by_code = cause_of_code(error, reply.message, reply.status)
    for kind, cause in _CAUSE_OF_KIND.items():
        if kind in kinds or cause == by_code:
            return cause
    status = reply.status or 500
    by_status = _CAUSE_OF_STATUS.get(status, "bad_request" if 400 <= status < 500 else "outage")
    return by_code or by_status


def _is_echo(found: re.Match[str], sent: str) -> bool:
    """Whether these words stand in the request too, with what comes before or after them."""
    said, (start, end) = found.string, found.span()
    return found[0] == sent or any(
        words != found[0] and words in sent
        for words in (said[max(0, start - 4) : end], said[start : end + 4])
    )


def _wait(reply: ErrorReply) -> float | None:
    """The wait that the headers ask for or, failing that, the body."""
    details = reply.error.get("details")
    delays = (
        [each.get("retryDelay") for each in details if isinstance(each, Mapping)]
        if isinstance(details, list)
        else []
    )
    said = [*filter(None, delays), *_SAID_WAIT.findall(reply.message), ""]
    waits = (retry_after(reply.headers), seconds_in(str(said[0])), used_up_for(reply.headers))
    return next((wait for wait in waits if wait is not None), None)
