"""Reads a provider's error: its words, its wait, and a first guess at its cause.

The guess is only a hint, because wordings change faster than any table. engine/call_reports.py
goes by what happens to other calls.

It knows the errors of pydantic-ai and of the providers' own SDKs, so a job that brings its own
agent or client is treated like one that uses `ctx.chat`. It goes by class names, because importing
those libraries only to look at an exception would cost seconds.
"""

from __future__ import annotations

import json
import re
import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from datetime import datetime
from email.utils import parsedate_to_datetime
from typing import Any, Literal

from redraft.core.ids import digest
from redraft.core.interruptions import NamedFailure, Outage
from redraft.core.status import Reason
from redraft.core.validation import MAX_SECONDS, clip
from redraft.llm.billing import Billed, billed_in
from redraft.llm.replies import FEEDBACK, UnusableReply
from redraft.llm.request import Request

Kind = Literal[
    "unavailable", "crash", "lost", "timeout", "crowded", "denied", "rejected", "refused"
]
"""How a call failed.

unavailable: in a way that only the server can cause, such as a 503.
crash: in a way that an input can cause, such as a 500.
lost: the same, with a reply that may have been billed.
timeout: it outlasted its run.
crowded: the server had no room for it beside other calls.
denied: a 403 or a 404 that gives no reason.
rejected: a 400 that gives no reason.
refused: a rate limit.
"""

Cause = Literal[
    "rate_limit",
    "outage",
    "crowded",
    "sample",
    "too_long",
    "bad_request",
    "bad_key",
    "quota",
    "bad_model",
]
_LIBRARIES = ("pydantic_ai", "openai", "anthropic", "groq", "google.genai")
_NO_REPLY = {"ModelConnectionError", "ModelRequestTimeout", "APIConnectionError"}
_UNSENT = ("ConnectError", "ConnectTimeout", "PoolTimeout")
_GARBLED = {"ModelEmptyResponseError", "ModelInvalidResponseError"}
_CAUSE_OF_STATUS: dict[int, Cause] = {
    **dict.fromkeys((301, 302, 303, 307, 308, 404), "bad_model"),
    **dict.fromkeys((401, 403), "bad_key"),
    **dict.fromkeys((408, 409, 425, 498, 499), "outage"),
    402: "quota",
    413: "too_long",
    429: "rate_limit",
}
# Where the status misleads. tests/support/providers.py has each provider's own words.
_WORDING: dict[Cause, str] = {
    "sample": "json_validate_failed|tool_use_failed|output_parse_failed",
    "crowded": "context size has been exceeded|kv cache is full",
    "too_long": "request too large|context.?(size|window|length).?exceeded|exceed_context_size|prompt is too long"
    "|max(imum)? (context|model) length|exceeds the (context length|maximum number of tokens)",
    "rate_limit": "in_flight_budget|allocated quota exceeded",
    "quota": "credit.balance|credits are depleted|insufficient.(balance|credits|funds|quota)|blocked_api_access"
    "|budget.(has been |limit )?exceeded|exceeded ?budget|(billing.hard|spend(ing)?|usage).(limit|cap)"
    "|exceeded_current_quota|enable billing|perday",
    "bad_key": "api.key.(is )?(not valid|invalid|expired)|(invalid|incorrect).api.key",
    "bad_model": "not a valid model|invalid model name|model_(decommissioned|not_found)"
    "|requires more system memory",
    "bad_request": "flagged|violates usage guidelines|content.(filter|policy|management)"
    "|roles must alternate|jinja exception|system role not supported",
}
_MARKUP = re.compile(r"(?s)<(style|script).*?</\1>|</?[a-zA-Z!][^>]*>")
_SAID_WAIT = re.compile(
    r"(?:try again|retry) (?:in|after) (\d[\d.hms]*?)(?:\.?$|\.? )", re.IGNORECASE
)
NOT_RETRIED = "It is not retried. Change the input or the job."
_ADVICE: dict[Cause, tuple[str, str]] = {
    "rate_limit": ("The provider is limiting our rate", "redraft slows down and tries again."),
    "outage": ("The provider is unavailable", "redraft waits and tries again."),
    "crowded": ("The server has no room for this call", "redraft tries again with fewer at once."),
    "too_long": (
        "The request is too large for the model or the account",
        "It is not retried. Shorten the input, or lower --max-output-tokens.",
    ),
    "bad_request": ("The provider rejected the request", NOT_RETRIED),
    "bad_key": ("The provider refused the API key", "Correct the key, and the calls go out again."),
    "quota": (
        "The provider's quota or credit is used up",
        "Add credit or raise the limit there, and the calls go out again.",
    ),
    "bad_model": (
        "The provider has no such model or address",
        "Correct the model's name or the server's URL, and the calls go out again.",
    ),
}

_SECONDS_IN = {"ms": 0.001, "s": 1, "m": 60, "h": 3600}
_SPAN = re.compile(r"(\d+(?:\.\d+)?)(ms|s|m|h)")
_EPOCH = 10**9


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
        said = error.get("message") or error.get("detail")
        if not said:
            said = "" if "message" in error else json.dumps(error)
        return clip(" ".join(_MARKUP.sub(" ", str(said)).split()), 400)

    def __str__(self) -> str:
        parts = []
        if self.status:
            parts.append(f"HTTP {self.status}")
        if location := self.headers.get("location", "").partition("?")[0]:
            parts.append(f"moved to {location}")
        if self.message:
            parts.append(self.message)
        return ": ".join(parts)


class NoReply(Exception):
    """A request got no whole answer. If it was `sent`, the provider may have billed it."""

    def __init__(self, detail: str, *, sent: bool) -> None:
        super().__init__(detail)
        self.sent = sent


@dataclass(frozen=True)
class ProviderError:
    """What a provider's error means for the session, and for the bill."""

    cause: Cause
    interruption: Outage | NamedFailure | UnusableReply
    maybe_billed: bool
    kind: Kind | None = None
    """How it counts as evidence. None if it is plainly this request's own fault."""
    timed_out: bool = False
    billed: Billed | None = None
    """What the error itself says that the call has used."""

    @property
    def digest(self) -> str:
        """The same for errors that differ only in their ids and counts."""
        return digest(re.sub(r"(?<!HTTP)\s\S*\d\S*", "", str(self.interruption)), 8)


def classify_error(error: BaseException, request: Request | None = None) -> ProviderError | None:
    """What an exception means, or None if it is not a provider's error.

    Words that it only echoes from the `request` do not count.
    """
    sent = ""
    if request:
        sent = " ".join(word for each in request.messages for word in each.content.split()).lower()
    if isinstance(error, NoReply):
        return _unanswered(str(error), sent=error.sent)
    if isinstance(error, ErrorReply):
        billed = billed_in(error.body.get("usage") if isinstance(error.body, Mapping) else None)
        has_charge = billed.input or billed.output or billed.cost
        return replace(_classified(error, sent), billed=billed if has_charge else None)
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
    response = getattr(error, "response", None)
    headers = getattr(error, "headers", None) or getattr(response, "headers", None)
    reply = ErrorReply(
        status if isinstance(status, int) else None,
        getattr(error, "body", None) or getattr(error, "details", None) or str(error),
        {name.lower(): value for name, value in (headers or {}).items()},
        midway=bool(getattr(error, "in_stream", False)),
    )
    return _classified(reply, sent)


def providers_words(message: str) -> str:
    """What an error's message quotes, without redraft's guess at the cause and its advice."""
    return message.partition(" (")[2].rpartition("). ")[0] or message


def _unanswered(detail: str, *, sent: bool) -> ProviderError:
    """The outage of a call that got no answer at all."""
    advice = "" if sent else " If this goes on, check that the server runs, and its URL."
    text = f"The provider did not answer ({clip(detail, 200).rstrip('.')}). redraft waits and tries again.{advice}"
    timed_out = bool(re.search("time.?out|timed out", detail, re.IGNORECASE))
    return ProviderError("outage", Outage(text), sent, "lost" if sent else "unavailable", timed_out)


def _classified(reply: ErrorReply, sent: str) -> ProviderError:
    error = reply.error
    if (reply.status or 200) == 200 and str(error.get("code")).isdecimal():  # an error within a 200
        reply = replace(reply, status=int(error["code"]))
    named = _named_cause(reply, sent)
    cause = named or _cause_of_status(reply)
    if cause == "sample":
        text = error.get("failed_generation")
        flawed = UnusableReply(
            "malformed", FEEDBACK["malformed"], text if isinstance(text, str) else ""
        )
        return ProviderError(cause, flawed, maybe_billed=True)
    what, advice = _ADVICE[cause]
    text = f"{what} ({reply}). {advice}"
    if cause in ("too_long", "bad_request"):
        is_plain = cause == "too_long" or named
        rejected = NamedFailure(Reason.BAD_REQUEST, text)
        return ProviderError(cause, rejected, reply.midway, None if is_plain else "rejected")
    # A gateway's timeout says nothing about what the model behind it did.
    timed_out = reply.status in (408, 504, 524)
    maybe_billed = reply.midway or timed_out
    fault = Reason(cause) if cause in ("bad_key", "quota", "bad_model") else None
    kind: Kind = "unavailable"
    if cause == "rate_limit":
        kind = "refused"
    elif cause == "crowded":
        kind = "crowded"
    elif not named and reply.status in (403, 404):
        kind = "denied"
    elif not named and (timed_out or reply.status in (None, 200, 500)):
        kind = "lost" if maybe_billed else "crash"
    return ProviderError(cause, Outage(text, _wait(reply), fault), maybe_billed, kind, timed_out)


def _named_cause(reply: ErrorReply, sent: str) -> Cause | None:
    error = reply.error
    more = json.dumps([error.get("details"), error.get("metadata")], default=str)
    said = f"{error.get('code')} {error.get('type')} {reply.message} {more}".lower()
    for cause, wording in _WORDING.items():
        if any(not _is_echo(found, sent) for found in re.finditer(wording, said)):
            # An empty account does not say when to come back.
            return "rate_limit" if cause == "quota" and "retry-after" in reply.headers else cause
    return None


def _cause_of_status(reply: ErrorReply) -> Cause:
    status = reply.status or 200
    if status == 402 and "retry-after" in reply.headers:
        return "rate_limit"
    if status == 200 and "rate_limit" in str(reply.error):
        return "rate_limit"
    return _CAUSE_OF_STATUS.get(status, "bad_request" if 400 <= status < 500 else "outage")


def _is_echo(found: re.Match[str], sent: str) -> bool:
    """Whether these words stand in the request too, with what comes before or after them."""
    said, (start, end) = found.string, found.span()
    return found[0] == sent or any(
        words != found[0] and words in sent
        for words in (said[max(0, start - 4) : end], said[start : end + 4])
    )


def _wait(reply: ErrorReply) -> float | None:
    """The wait that the headers ask for or, failing that, the body."""
    for wait in (retry_after(reply.headers), _wait_in_body(reply), used_up_for(reply.headers)):
        if wait is not None:
            return wait
    return None


def _wait_in_body(reply: ErrorReply) -> float | None:
    details = reply.error.get("details")
    if isinstance(details, list):
        for each in details:
            if isinstance(each, Mapping) and each.get("retryDelay"):
                return seconds_in(str(each["retryDelay"]))
    said = _SAID_WAIT.search(reply.message)
    return seconds_in(said[1]) if said else None


def retry_after(headers: Mapping[str, str]) -> float | None:
    """The seconds that a provider asks us to wait. Names are in lower case."""
    precise = headers.get("retry-after-ms")
    return seconds_in(f"{precise}ms" if precise else headers.get("retry-after", ""))


def used_up_for(headers: Mapping[str, str], input: int = 0, output: int = 0) -> float | None:
    """The seconds until the rate limit has room again, if it has none for one more such call."""
    needs = {"input": input, "output": output, "tokens": input + output}
    waits = []
    for name, left in headers.items():
        if "ratelimit" in name and "remaining" in name and left.isdecimal():
            needed = next((tokens for kind, tokens in needs.items() if kind in name), 1)
            if int(left) < max(1, needed):
                waits.append(seconds_in(headers.get(name.replace("remaining", "reset"), "")))
    return max(filter(None, waits), default=None)


def seconds_in(text: str) -> float | None:
    """A wait as providers write it: "20", "6m0s", a date, or a time since 1970."""
    seconds, text = None, text.strip()
    if re.fullmatch(r"\d+(\.\d+)?", text):
        seconds = float(text)
        if seconds > 1000 * _EPOCH:  # in milliseconds
            seconds = seconds / 1000 - time.time()
        elif seconds > _EPOCH:
            seconds -= time.time()
    elif text and not _SPAN.sub("", text):
        seconds = sum(float(amount) * _SECONDS_IN[unit] for amount, unit in _SPAN.findall(text))
    elif text:
        for parse in (datetime.fromisoformat, parsedate_to_datetime):
            with suppress(ValueError):
                seconds = parse(text).timestamp() - time.time()
    return None if seconds is None else min(max(0.0, seconds), MAX_SECONDS)


def first_choice(body: Any, headers: Mapping[str, str]) -> Mapping[str, Any]:
    """The choice, or nothing. Raises `ErrorReply` if it is an error, as OpenRouter's can be."""
    choices = body.get("choices") if isinstance(body, Mapping) else None
    choice = choices[0] if isinstance(choices, list) and choices else None
    if not isinstance(choice, Mapping):
        return {}
    if choice.get("error"):
        error = {"error": choice["error"], "usage": body.get("usage")}
        raise ErrorReply(200, error, headers, midway=True)
    return choice


def has_only_an_ending(choice: Mapping[str, Any]) -> bool:
    """Whether it says why it ended and has no message, as a filtered one may."""
    return bool(choice.get("finish_reason")) and not choice.get("message") and "text" not in choice
