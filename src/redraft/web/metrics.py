"""Prometheus metrics. The counts live in Redis, so one scrape covers the whole fleet."""

from __future__ import annotations

from collections.abc import Iterator

from fastapi import APIRouter, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from prometheus_client.core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    HistogramMetricFamily,
    Metric,
)

from redraft.core.attempt import NANO
from redraft.reports.overview import Overview
from redraft.web.access import Api, needs

router = APIRouter()


@router.get("/metrics", include_in_schema=False)
@needs("viewer")
async def metrics(client: Api) -> Response:
    """The fleet's counts in Prometheus's text format."""
    return Response(
        generate_latest(_Snapshot(await client.overview())), media_type=CONTENT_TYPE_LATEST
    )


class _Snapshot:
    def __init__(self, overview: Overview) -> None:
        self._overview = overview

    def collect(self) -> Iterator[Metric]:
        overview = self._overview
        depths = {queue.name: queue.depth for queue in overview.queues}
        waits = {queue.name: queue.oldest_wait for queue in overview.queues}
        late = {"behind": overview.behind, "undelivered": overview.undelivered}
        for name, meaning, label, values in (
            ("late_deliveries", "Results whose post steps are failing.", "delivery", late),
            ("sessions", "Stored sessions.", "status", overview.sessions),
            ("batch_rows", "The present rows of all batches.", "status", overview.rows),
            ("queue_depth", "Sessions that could run if there were more workers.", "queue", depths),
            ("queue_oldest_wait_seconds", "The wait of the oldest of those.", "queue", waits),
        ):
            gauge = GaugeMetricFamily(f"redraft_{name}", meaning, labels=[label])
            for key, value in values.items():
                gauge.add_metric([key], value)
            yield gauge
        yield GaugeMetricFamily("redraft_workers", "Live worker processes.", len(overview.workers))
        yield GaugeMetricFamily(
            "redraft_database_up",
            "0 while it takes no results.",
            int(not overview.database_problem),
        )
        away = sum(each.calls for each in overview.at_provider)
        yield GaugeMetricFamily("redraft_calls_at_provider", "Calls in providers' batches.", away)
        yield GaugeMetricFamily(
            "redraft_stalled_sessions", "Overdue, or queued with no worker.", overview.stalled
        )
        for name, meaning in (
            ("submitted", "Sessions started."),
            ("recovered_leases", "Runs whose worker died or froze."),
            ("recovered_messages", "Lost messages that were sent again."),
            ("pump_errors", "Times that something due could not be carried out."),
        ):
            yield CounterMetricFamily(f"redraft_{name}", meaning, overview.total(name))
        yield self._counter(
            "outcomes", "Verdicts. A rerun counts again.", "finished", ["job_name", "status"]
        )
        yield self._counter("calls", "Model calls.", "calls", ["job_name"])
        yield self._counter("input_tokens", "Tokens sent.", "input_tokens", ["job_name"])
        yield self._counter("output_tokens", "Tokens received.", "output_tokens", ["job_name"])
        yield self._counter(
            "cost_dollars", "The price of the calls.", "cost", ["job_name"], 1 / NANO
        )
        yield from self._attempts()

    def _counter(
        self, name: str, meaning: str, what: str, labels: list[str], unit: float = 1
    ) -> Metric:
        counter = CounterMetricFamily(f"redraft_{name}", meaning, labels=labels)
        for key, value in sorted(self._overview.counters.items()):
            if key.startswith(f"{what}:"):
                counter.add_metric(key.split(":")[1:], value * unit)
        return counter

    def _attempts(self) -> Iterator[Metric]:
        counters = self._overview.counters
        attempts = CounterMetricFamily("redraft_attempts", "Scored drafts.", labels=["job_name"])
        scores = HistogramMetricFamily(
            "redraft_score", "The scores of attempts.", labels=["job_name"]
        )
        for job in sorted({key.split(":")[1] for key in counters if key.startswith("attempts:")}):
            buckets, total = [], 0.0
            for tenth in range(11):
                total += counters.get(f"attempts:{job}:{tenth}", 0)
                buckets.append((f"{tenth / 10}", total))
            attempts.add_metric([job], total)
            scores.add_metric(
                [job], [*buckets, ("+Inf", total)], counters[f"score_millionths:{job}"] / 1e6
            )
        yield from (attempts, scores)
