"""redraft's own reading of error codes, against pydantic-ai's tables."""

import pytest
from pydantic_ai import _model_errors as known

from redraft.llm.errors import _CAUSE_OF_KIND, ErrorReply, classify_error

CODES = [*known._OPENAI_COMPATIBLE_STATUSES, "model_not_found", "invalid_api_key"]
DAILY = [{"violations": [{"quotaId": "GenerateRequestsPerDayPerProject"}]}]
ERRORS = [
    *({"code": code, "message": "No."} for code in CODES),
    *({"type": kind, "message": "No."} for kind in [*known._QUOTA_CODES, "overloaded_error"]),
    {"type": "exceeded_current_quota_error", "message": "No."},
    *({"message": words} for words in known._CONTEXT_WINDOW_MESSAGES),
    *(
        {"status": "INVALID_ARGUMENT", "message": words}
        for words in known._GOOGLE_CONTEXT_WINDOW_MESSAGES
    ),
    *(
        {"status": status, "message": "No."}
        for status in ("RESOURCE_EXHAUSTED", "UNAVAILABLE", "UNAUTHENTICATED", "NOT_FOUND")
    ),
    {"status": "RESOURCE_EXHAUSTED", "message": "No.", "details": DAILY},
    {"status": "INVALID_ARGUMENT", "message": "No.", "details": [{"reason": "API_KEY_INVALID"}]},
    {"status": "FAILED_PRECONDITION", "message": "Please enable billing."},
]


@pytest.mark.parametrize("status", [200, 400, 429, 500])
def test_each_code_that_pydantic_ai_names_a_cause_for_has_that_cause(status):
    compared = 0
    for error in ERRORS:
        code, kind = known.openai_error_fields(error)
        implied = status if status >= 400 else known.openai_compatible_status(code, kind)
        category = (
            known.google_status_category(error.get("status"), error["message"], {"error": error})
            or known.moonshot_type_category(kind)
            or known.openai_compatible_category(implied, code, kind, error["message"])
        )
        names = {each.__name__ for each in category.__mro__} if category else set()
        if cause := next((cause for name, cause in _CAUSE_OF_KIND.items() if name in names), None):
            assert classify_error(ErrorReply(status, {"error": error})).cause == cause, error
            compared += 1
    assert compared > 30


@pytest.mark.parametrize(
    ("status", "error", "cause"),
    [
        (429, {"message": "Input token count per minute exceeded"}, "rate_limit"),
        (503, {"code": "PERMISSION_DENIED"}, "outage"),
        (400, {"code": "FILE_NOT_FOUND"}, "bad_request"),
        (400, {"code": "MODEL_UNAVAILABLE"}, "bad_request"),
    ],
)
def test_googles_words_count_only_in_googles_errors(status, error, cause):
    assert classify_error(ErrorReply(status, {"error": error})).cause == cause
