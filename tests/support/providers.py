"""How providers fail, in the shapes and words that their docs, source and users' reports show.

Each row has what redraft should make of it: `rate_limit` and `outage` are waits, `sample` spends an
attempt, `bad_request` fails the row, `crowded` is tried with fewer calls at once, and the rest are
faults of the account, which wait too.
"""

from typing import NamedTuple

from tests.support.model_server import Raw


class Behaviour(NamedTuple):
    provider: str
    name: str
    response: Raw
    expected: str
    wait: float | None = None

    def __str__(self):
        return f"{self.provider}-{self.name}"


def openai(status, message, code=None, type="invalid_request_error", headers=None, **more):
    return Raw(
        status, {"error": {"message": message, "type": type, "code": code, **more}}, headers or {}
    )


def anthropic(status, type, message, headers=None):
    return Raw(
        status, {"type": "error", "error": {"type": type, "message": message}}, headers or {}
    )


def google(code, status, message, *details):
    return Raw(
        code,
        {"error": {"code": code, "message": message, "status": status, "details": list(details)}},
    )


def listed(response):
    """Gemini's compatible endpoint puts its error in a list."""
    return Raw(response.status, [response.body])


def numbered(status, code, message, **more):
    return Raw(status, {"error": {"code": code, "message": message, **more}})


def choice(**fields):
    """A completion whose only choice has no message."""
    common = {"id": "1", "created": 1, "model": "m", "object": "chat.completion"}
    return Raw(200, common | {"choices": [{"index": 0, **fields}]})


def _quota(id):
    return {"@type": "type.googleapis.com/google.rpc.QuotaFailure", "violations": [{"quotaId": id}]}


_GEMINI_KEY = google(
    400,
    "INVALID_ARGUMENT",
    "API key not valid. Please pass a valid API key.",
    {"@type": "type.googleapis.com/google.rpc.ErrorInfo", "reason": "API_KEY_INVALID"},
)
_GEMINI_MINUTE = google(
    429,
    "RESOURCE_EXHAUSTED",
    "You exceeded your current quota, please check your plan and billing details.",
    _quota("GenerateRequestsPerMinutePerProjectPerModel"),
    {"@type": "type.googleapis.com/google.rpc.RetryInfo", "retryDelay": "14s"},
)
_GEMINI_DAY = google(
    429,
    "RESOURCE_EXHAUSTED",
    "You exceeded your current quota.",
    _quota("GenerateRequestsPerDayPerProjectPerModel"),
)
_TPM = "on tokens per min (TPM): Limit 9000, Requested 14000."
_SPENT = {"x-ratelimit-remaining-requests": "0", "x-ratelimit-reset-requests": "1m3s"}

_TABLE = {
    "openai": [
        (
            "rate",
            openai(
                429,
                "Rate limit reached. Please try again in 6.5s. Visit us.",
                "rate_limit_exceeded",
            ),
            "rate_limit",
            6.5,
        ),
        (
            "rate-in-headers",
            openai(429, "Rate limit reached.", "rate_limit_exceeded", headers=_SPENT),
            "rate_limit",
            63,
        ),
        (
            "oversize",
            openai(429, f"Request too large for gpt-4o {_TPM}", "rate_limit_exceeded", "tokens"),
            "bad_request",
        ),
        ("quota", openai(429, "You exceeded your current quota.", "insufficient_quota"), "quota"),
        ("project-limit", openai(429, "Limit reached.", "project_spend_limit_exceeded"), "quota"),
        (
            "hard-limit",
            openai(400, "Billing hard limit has been reached", "billing_hard_limit_reached"),
            "quota",
        ),
        ("key", openai(401, "Incorrect API key provided.", "invalid_api_key"), "bad_key"),
        ("model", openai(404, "The model does not exist.", "model_not_found"), "bad_model"),
        (
            "context",
            openai(
                400,
                "This model's maximum context length is 8192 tokens.",
                "context_length_exceeded",
            ),
            "bad_request",
        ),
        ("server", openai(500, "The server had an error.", type="server_error"), "outage"),
        (
            "gateway",
            Raw(502, "<html><head><style>p {}</style></head><h1>Bad gateway</h1></html>"),
            "outage",
        ),
    ],
    "azure": [
        (
            "rate",
            Raw(
                429,
                {"error": {"code": "429", "message": "Rate limit is exceeded."}},
                {"retry-after-ms": "7000"},
            ),
            "rate_limit",
            7,
        ),
        (
            "deployment",
            numbered(404, "DeploymentNotFound", "The API deployment does not exist."),
            "bad_model",
        ),
        ("key", numbered(401, "401", "Access denied due to invalid subscription key."), "bad_key"),
    ],
    "anthropic": [
        (
            "rate",
            anthropic(
                429, "rate_limit_error", "This would exceed your rate limit.", {"retry-after": "9"}
            ),
            "rate_limit",
            9,
        ),
        ("overloaded", anthropic(529, "overloaded_error", "Overloaded"), "outage"),
        (
            "credit",
            anthropic(
                400, "invalid_request_error", "Your credit balance is too low to access the API."
            ),
            "quota",
        ),
        (
            "limit",
            anthropic(
                400, "invalid_request_error", "You have reached your specified API usage limits."
            ),
            "quota",
        ),
        ("key", anthropic(401, "authentication_error", "invalid x-api-key"), "bad_key"),
        (
            "context",
            anthropic(400, "invalid_request_error", "prompt is too long: 201000 tokens > 200000"),
            "bad_request",
        ),
        (
            "bytes",
            anthropic(413, "request_too_large", "Request exceeds the maximum size"),
            "bad_request",
        ),
    ],
    "google": [
        ("key", _GEMINI_KEY, "bad_key"),
        ("minute", _GEMINI_MINUTE, "rate_limit", 14),
        ("day", _GEMINI_DAY, "quota"),
        (
            "prepaid",
            google(
                429,
                "RESOURCE_EXHAUSTED",
                "Your prepayment credits are depleted. Please go to AI Studio.",
            ),
            "quota",
        ),
        ("cancelled", google(499, "CANCELLED", "The operation was cancelled."), "outage"),
        ("overloaded", google(503, "UNAVAILABLE", "The model is overloaded."), "outage"),
    ],
    "gemini-compatible": [
        ("key", listed(_GEMINI_KEY), "bad_key"),
        ("minute", listed(_GEMINI_MINUTE), "rate_limit", 14),
        ("day", listed(_GEMINI_DAY), "quota"),
    ],
    "openrouter": [
        ("upstream-in-200", numbered(200, 502, "The upstream server went away."), "outage"),
        ("rate-in-200", numbered(200, 429, "Temporarily rate-limited upstream."), "rate_limit"),
        ("credit", numbered(402, 402, "Insufficient credits."), "quota"),
        (
            "in-flight",
            Raw(
                402,
                {
                    "error": {
                        "code": 402,
                        "message": "This request would exceed your available credits.",
                        "metadata": {"limit_source": "in_flight_budget"},
                    }
                },
                {"Retry-After": "3"},
            ),
            "rate_limit",
            3,
        ),
        (
            "error-as-choice",
            choice(finish_reason="error", error={"code": 502, "message": "Upstream failed."}),
            "outage",
        ),
        (
            "moderation",
            numbered(403, 403, "This model requires moderation and your input was flagged."),
            "bad_request",
        ),
        ("model", numbered(400, 400, "x/y is not a valid model ID"), "bad_model"),
    ],
    "xai": [
        (
            "guidelines",
            Raw(
                403,
                {
                    "code": "The caller does not have permission",
                    "error": "Content violates usage guidelines.",
                },
            ),
            "bad_request",
        ),
        (
            "credit",
            Raw(
                403,
                {
                    "code": "The caller does not have permission",
                    "error": "Your team has reached its monthly spending limit.",
                },
            ),
            "quota",
        ),
    ],
    "alibaba": [
        (
            "minute",
            openai(
                429,
                "Allocated quota exceeded, please increase your quota limit.",
                "insufficient_quota",
            ),
            "rate_limit",
        ),
    ],
    "groq": [
        (
            "json",
            openai(
                400, "Failed to generate JSON.", "json_validate_failed", failed_generation="{oops"
            ),
            "sample",
        ),
        (
            "oversize",
            openai(413, f"Request too large for model {_TPM}", "rate_limit_exceeded", "tokens"),
            "bad_request",
        ),
        ("spend", openai(400, "Organization has been blocked.", "blocked_api_access"), "quota"),
        (
            "retired",
            openai(400, "The model has been decommissioned.", "model_decommissioned"),
            "bad_model",
        ),
        ("flex", openai(498, "Flex tier capacity exceeded.", "capacity_exceeded"), "outage"),
    ],
    "litellm": [
        (
            "budget-400",
            openai(400, "Budget has been exceeded! Current cost: 10.1", "400", "budget_exceeded"),
            "quota",
        ),
        (
            "budget-429",
            openai(429, "ExceededBudget: User over budget.", "429", "budget_exceeded"),
            "quota",
        ),
        ("model", openai(400, "Invalid model name passed in model=x.", "400", "None"), "bad_model"),
        (
            "cooling",
            openai(429, "No deployments available.", "429", "None", {"retry-after": "5"}),
            "rate_limit",
            5,
        ),
    ],
    "vllm": [
        (
            "context",
            Raw(
                400,
                {
                    "object": "error",
                    "message": "The prompt is longer than the maximum model length.",
                },
            ),
            "bad_request",
        ),
        (
            "model",
            numbered(404, 404, "The model `x` does not exist.", type="NotFoundError"),
            "bad_model",
        ),
    ],
    "llama.cpp": [
        (
            "context-400",
            numbered(
                400,
                400,
                "the request exceeds the available context size",
                type="exceed_context_size_error",
            ),
            "bad_request",
        ),
        (
            "context-500",
            numbered(500, 500, "Context size has been exceeded.", type="server_error"),
            "crowded",
        ),
        ("loading", numbered(503, 503, "Loading model", type="unavailable_error"), "outage"),
    ],
    "ollama": [
        ("model", openai(404, "model 'x' not found", type="api_error"), "bad_model"),
        (
            "memory",
            openai(
                500,
                "model requires more system memory (19 GiB) than is available",
                type="api_error",
            ),
            "bad_model",
        ),
        (
            "busy",
            Raw(
                503, {"error": "server busy, please try again.  maximum pending requests exceeded"}
            ),
            "outage",
        ),
    ],
}
BEHAVIOURS = [Behaviour(provider, *row) for provider, rows in _TABLE.items() for row in rows]
