"""Joins each pass to the OpenTelemetry trace of its submit. Without a tracer this costs nothing."""

from __future__ import annotations

from typing import TYPE_CHECKING

from redraft.session.trace import tracer

if TYPE_CHECKING:
    from redraft.graph.state import Outcome, Pass


def begin(run: Pass) -> None:
    if (spans := tracer()) is None:
        return
    from opentelemetry import propagate

    record = run.work.record
    parent = propagate.extract({"traceparent": record.fields.get("trace", "")})
    attributes = {
        "redraft.job": run.job,
        "redraft.session_id": record.id,
        "redraft.attempt": run.work.progress.total + 1,
    }
    run.span = spans.start_span(f"redraft.pass {run.job}", parent, attributes=attributes)


def end(run: Pass, outcome: Outcome | None) -> None:
    if run.span is None:
        return
    from opentelemetry.trace import StatusCode

    if outcome:
        run.span.set_attribute("redraft.outcome", outcome.summary)
    if outcome is None or outcome.raised:
        run.span.set_status(StatusCode.ERROR)
    run.span.end()
