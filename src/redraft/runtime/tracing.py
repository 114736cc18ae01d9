"""Sends spans to the collector that the standard OpenTelemetry variables name, if any."""

from __future__ import annotations

import os
import sys

from redraft.errors import import_extra
from redraft.session.trace import tracer

_ENDPOINTS = ("OTEL_EXPORTER_OTLP_ENDPOINT", "OTEL_EXPORTER_OTLP_TRACES_ENDPOINT")


def configure() -> None:
    """A tracer provider that the program has set up itself is left alone."""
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
    if tracer():
        sys.modules["opentelemetry.trace"].get_tracer_provider().force_flush(2000)
