"""OpenTelemetry traces of submits and runs. Without a tracer, nothing of it is imported."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

from redraft.core.errors import import_extra

_ENDPOINTS = ("OTEL_EXPORTER_OTLP_ENDPOINT", "OTEL_EXPORTER_OTLP_TRACES_ENDPOINT")


def tracer() -> Any:
    """The process's tracer. None unless the program has set up a tracer provider."""
    if "opentelemetry.sdk.trace" not in sys.modules:
        return None
    trace = sys.modules["opentelemetry.trace"]
    provider = trace.get_tracer_provider()
    if isinstance(provider, trace.ProxyTracerProvider):
        return None
    return provider.get_tracer("redraft")


@contextmanager
def submit_span(job: str) -> Iterator[str | None]:
    """The span of a submit. It gives the `traceparent` that the session's runs continue."""
    if (spans := tracer()) is None:
        yield None
        return
    from opentelemetry import propagate

    with spans.start_as_current_span(f"redraft.submit {job}"):
        carrier: dict[str, str] = {}
        propagate.inject(carrier)
        yield carrier.get("traceparent")


def start_run_span(job: str, traceparent: str | None, attributes: Mapping[str, Any]) -> Any:
    """The span of a run, joined to the trace of its submit. None without a tracer."""
    if (spans := tracer()) is None:
        return None
    from opentelemetry import propagate

    parent = propagate.extract({"traceparent": traceparent or ""})
    return spans.start_span(f"redraft.pass {job}", parent, attributes=attributes)


def end_run_span(span: Any, summary: str | None, *, failed: bool) -> None:
    """End what `start_run_span` gave."""
    if span is None:
        return
    from opentelemetry.trace import StatusCode

    if summary:
        span.set_attribute("redraft.outcome", summary)
    if failed:
        span.set_status(StatusCode.ERROR)
    span.end()


def within(span: Any) -> AbstractContextManager[Any]:
    """Makes spans that a job starts children of `span`."""
    if span is None:
        return nullcontext()
    return sys.modules["opentelemetry.trace"].use_span(  # type: ignore[no-any-return]
        span, record_exception=False, set_status_on_exception=False
    )


def configure() -> None:
    """Send spans to the collector that the standard OpenTelemetry variables name, if any.

    A tracer provider that the program has set up itself is left alone.
    """
    if tracer() or not any(map(os.environ.get, _ENDPOINTS)):
        return
    exporters = import_extra("opentelemetry.exporter.otlp.proto.http.trace_exporter", "otel")
    from opentelemetry import trace
    from opentelemetry.sdk.resources import Resource
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import BatchSpanProcessor

    name = os.environ.get("OTEL_SERVICE_NAME", "redraft")
    provider = TracerProvider(resource=Resource.create({"service.name": name}))
    provider.add_span_processor(BatchSpanProcessor(exporters.OTLPSpanExporter()))
    trace.set_tracer_provider(provider)


def flush() -> None:
    """Send the spans that are still buffered."""
    if tracer():
        sys.modules["opentelemetry.trace"].get_tracer_provider().force_flush(2000)
