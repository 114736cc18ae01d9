"""Errors as RFC 9457 problem+json."""

from __future__ import annotations

from collections.abc import Mapping
from http import HTTPStatus
from typing import Any

from fastapi.exceptions import RequestValidationError
from pydantic import BaseModel
from starlette.exceptions import HTTPException
from starlette.responses import Response

from redraft.core.errors import (
    Conflict,
    Forbidden,
    InvalidInput,
    NotFound,
    RedraftError,
    Unavailable,
)
from redraft.core.validation import TooLarge, clip

MEDIA_TYPE = "application/problem+json"
HANDLED = (RedraftError, RequestValidationError, HTTPException)
_CODES = (
    (TooLarge, 413),
    (InvalidInput, 422),
    (Forbidden, 403),
    (NotFound, 404),
    (Conflict, 409),
    (Unavailable, 503),
)


class Problem(BaseModel):
    """The body of an error response."""

    type: str = "about:blank"
    title: str
    status: int
    detail: str


DOCUMENTED: dict[int | str, dict[str, Any]] = {
    code: {
        "description": HTTPStatus(code).phrase,
        "content": {MEDIA_TYPE: {"schema": Problem.model_json_schema()}},
    }
    for code in (400, 401, 403, 404, 409, 413, 422, 501, 503)
}


def problem(status: int, detail: str, headers: Mapping[str, str] | None = None) -> Response:
    """An error response."""
    body = Problem(title=HTTPStatus(status).phrase, status=status, detail=clip(detail))
    return Response(body.model_dump_json(), status, headers, MEDIA_TYPE)


def explained(error: Exception) -> tuple[int, str, Mapping[str, str] | None]:
    """The status, the message and the headers for one of the `HANDLED` errors."""
    if isinstance(error, HTTPException):
        return error.status_code, error.detail, error.headers
    if isinstance(error, RequestValidationError):
        parts = (
            f"{'.'.join(map(str, e['loc'][1:] or e['loc']))}: {e['msg']}"
            for e in error.errors()[:8]
        )
        return 422, "; ".join(parts), None
    status = next((code for kind, code in _CODES if isinstance(error, kind)), 501)
    return status, str(error), {"Retry-After": "5"} if status == 503 else None
