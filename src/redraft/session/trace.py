"""Finds the process's OpenTelemetry tracer, without importing OpenTelemetry."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any


def tracer() -> Any:
    """None unless the program has set up a tracer provider."""
    if "opentelemetry.sdk.trace" not in sys.modules:
        return None
    trace = sys.modules["opentelemetry.trace"]
    provider = trace.get_tracer_provider()
    return (
        None if isinstance(provider, trace.ProxyTracerProvider) else provider.get_tracer("redraft")
    )


@contextmanager
def submit_span(job: str) -> Iterator[str | None]:
    """Gives the `traceparent` that the session's passes continue."""
    if (spans := tracer()) is None:
        yield None
        return
    from opentelemetry import propagate

    with spans.start_as_current_span(f"redraft.submit {job}"):
        carrier: dict[str, str] = {}
        propagate.inject(carrier)
        yield carrier.get("traceparent")


def within(span: Any) -> AbstractContextManager[Any]:
    """Makes spans that a job starts children of `span`."""
    if span is None:
        return nullcontext()
    return sys.modules["opentelemetry.trace"].use_span(  # type: ignore[no-any-return]
        span, record_exception=False, set_status_on_exception=False
    )
