import json
import re
import socket
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import httpx2
import pytest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from prometheus_client.parser import text_string_to_metric_families

from redraft.cli.commands.services import listen
from tests.support.basics import ROOT, until
from tests.support.deployment import Deployment

TOKEN = {"Authorization": "Bearer open-sesame"}


def serve(fleet, **settings):
    fleet.set(**settings)
    return httpx2.Client(base_url=fleet.server("redraft", "serve"), timeout=60, trust_env=False)


def is_problem(response, status, text=""):
    assert (response.status_code, response.headers["content-type"]) == (
        status,
        "application/problem+json",
    )
    return text in response.json()["detail"]


@pytest.fixture(scope="module")
def api(shared_redis, tmp_path_factory):
    """One server and one worker, for tests that only add sessions of their own."""
    fleet = Deployment(tmp_path_factory.mktemp("served"), shared_redis.url)
    try:
        fleet.worker(wait=False)
        yield serve(fleet)
    finally:
        fleet.close()


def settled(api, job, input, **policy):
    created = api.post("/v1/sessions", json={"job": job, "input": input, "policy": policy})
    return (url := created.headers["location"]), api.get(f"{url}/wait").json()


def test_a_submit_with_the_same_key_finds_the_same_session(api):
    body, key = (
        {"job": "work", "input": {"scores": [0, 1]}, "queue": "idle"},
        {"Idempotency-Key": "order-1"},
    )
    created, again = (api.post("/v1/sessions", json=body, headers=key) for _ in range(2))
    url = created.headers["location"]
    assert (created.status_code, again.status_code, again.headers["location"]) == (201, 200, url)
    assert is_problem(
        api.post("/v1/sessions", json=body | {"input": {}}, headers=key), 409, "another input"
    )
    assert api.get(f"{url}/wait?timeout=0").status_code == 202


def test_events_stream_and_resume_from_the_last_one_seen(api):
    url = api.post("/v1/sessions", json={"job": "work", "input": {"scores": [0, 1]}}).headers[
        "location"
    ]
    stream = api.get(f"{url}/events").text
    assert [
        json.loads(line[6:])["type"] for line in stream.splitlines() if line.startswith("data: ")
    ] == ["score", "decision"] * 2
    last = api.get(f"{url}/events", headers={"Last-Event-ID": "3"}).text.splitlines()
    assert {line for line in last if not line.startswith("data: ")} == {
        "id: 4",
        "event: decision",
        "",
    }
    assert api.get(f"{url}/events?after=4").status_code == 204
    assert api.get(f"{url}/wait").json()["output"] == "draft 2"


def test_an_answer_must_fit_its_question(api):
    asking, result = settled(api, "asks", "How many?")
    answer = {"question_id": result["question"]["id"], "value": "four"}
    assert is_problem(api.post(f"{asking}/answer", json=answer), 422, "integer")
    assert (
        api.post(f"{asking}/answer", json=answer | {"value": 4}).json()["interactions"][0]["answer"]
        == 4
    )


def test_a_review_is_listed_in_the_inbox_and_decided_once(api):
    weak, _ = settled(api, "work", {"scores": [0]}, max_attempts=1, review_below=0.5)
    assert [item["session_id"] for item in api.get("/v1/inbox").json()["items"]] == [
        weak.rpartition("/")[2]
    ]
    assert api.post(f"{weak}/approve", json={"edit": "Mine."}).json()["reason"] == "approved"
    assert is_problem(api.post(f"{weak}/reject"), 409, "not waiting for review")


def test_a_caller_moves_a_plan_and_has_its_own_draft_scored(api):
    plan, _ = settled(api, "outline", ["a", "b"], auto_advance=False)
    assert api.post(f"{plan}/break-out").json()["output"] == ["A"]
    review = {"job": "review", "key": "k", "draft": "a dog", "input": {"contains": ["cat"]}}
    assert api.post("/v1/review", json=review).json()["feedback"] == 'Use the word "cat".'


def test_sessions_are_listed_in_pages_and_can_be_purged(api):
    (url, _), *_ = [settled(api, "plain", 0) for _ in range(5)]
    first = api.get("/v1/sessions?limit=3&job=plain").json()
    assert (
        len(
            first["items"]
            + api.get("/v1/sessions", params={"cursor": first["cursor"], "job": "plain"}).json()[
                "items"
            ]
        )
        == 5
    )
    assert api.delete(url).status_code == 204
    assert is_problem(api.get(url), 404, "no session")


def test_a_batch_is_submitted_reported_and_exported(api):
    accepted = api.post(
        "/v1/batches", json={"job": "work", "rows": [{"id": 1}, {"id": 1}], "name": "a/b"}
    )
    batch = accepted.headers["location"]
    assert accepted.json()["submitted"]["bad"] == 1
    assert api.get(f"{batch}/wait").json()["counts"]["passed"] == 1
    assert api.get(f"{batch}/report?what_if=threshold=0.5").json()["what_if"][0]["passed"] == 1
    assert "draft 1" in api.get(f"{batch}/export?format=csv").text


def test_a_batch_can_be_tried_dry_and_on_a_sample(api):
    body = {"job": "work", "rows": [{"id": f"t{n}"} for n in range(9)], "name": "tried"}
    dry = api.post("/v1/batches", json=body | {"dry_run": True})
    assert (dry.status_code, dry.json()["batch"], dry.json()["submitted"]["started"]) == (
        200,
        None,
        9,
    )
    batch = api.post("/v1/batches", json=body | {"sample": 3}).headers["location"]
    assert api.get(f"{batch}/wait").json()["rows"] == 3
    projection = api.get(f"{batch}/projection").json()
    assert (len(projection["results"]), projection["to_run"], projection["pass_rate"]["high"]) == (
        3,
        9,
        1,
    )
    assert api.post("/v1/batches", json=body).json()["submitted"]["kept"] == 3


@pytest.mark.long
def test_the_metrics_count_the_fleets_work_and_the_sample_alerts_use_only_those(fleet_with_model):
    fleet = fleet_with_model
    api = serve(fleet, prices='{"stand-in": {"input": 1000000, "output": 0}}')
    fleet.worker()
    fleet.client.submit("work", {"scores": [0.25, 1]}).wait(30)
    fleet.client.submit("generate", {"prompt": "two words", "guards": False}).wait(30)
    fleet.client.submit("work", {}, queue="nobody")
    families = text_string_to_metric_families(api.get("/metrics").text)
    values = {(s.name, *s.labels.values()): s.value for family in families for s in family.samples}
    assert values["redraft_attempts_total", "work"] == 2
    assert (values["redraft_score_bucket", "work", "0.3"], values["redraft_score_sum", "work"]) == (
        1,
        1.25,
    )
    assert (
        values["redraft_outcomes_total", "work", "passed"]
        == values["redraft_queue_depth", "nobody"]
        == 1
    )
    assert (
        values["redraft_input_tokens_total", "generate"]
        == values["redraft_cost_dollars_total", "generate"]
        == 2
    )
    assert values["redraft_stalled_sessions",] == values["redraft_workers",] == 1
    used = set(re.findall(r"redraft_\w+", (ROOT / "config/alerts.yml").read_text()))
    assert used and used <= {name for name, *_ in values}


def test_without_a_token_other_sites_cannot_drive_it_and_size_is_limited(fleet):
    api, body = serve(fleet, max_bytes=2000), {"job": "work", "input": {}}
    for headers in (
        {"Origin": "http://elsewhere.test"},
        {"Origin": "null"},
        {"Sec-Fetch-Site": "same-site"},
        {"Host": "elsewhere.test"},
    ):
        assert is_problem(api.post("/v1/sessions", json=body, headers=headers), 403)
    assert is_problem(api.get("/v1/sessions", headers={"Host": "elsewhere.test"}), 403)
    assert is_problem(
        api.post("/v1/sessions", json=body | {"input": "x" * 3000}), 413, "REDRAFT_MAX_BYTES"
    )
    assert is_problem(
        api.post("/v1/sessions", content=iter([b" " * 5000] * 2)), 413, "at most 8,000 bytes"
    )
    assert is_problem(api.post("/v1/sessions", content=b" " * 9000), 413, "at most 8,000 bytes")
    assert is_problem(
        api.post("/v1/sessions", json=body | {"job": "redraft.schedule"}), 422, "over HTTP"
    )
    assert is_problem(api.post("/v1/sessions", json=body | {"webhook": "x"}), 422, "webhook")
    assert len(fleet.client.list()) == 0
    assert (
        api.post("/v1/sessions", json=body, headers={"Origin": str(api.base_url)}).status_code
        == 201
    )


def test_with_a_token_every_route_but_health_needs_it(fleet):
    api = serve(fleet, api_token="open-sesame")
    paths = api.get("/openapi.json", headers=TOKEN).json()["paths"]
    routes = [
        (method, path.replace("{id}", "x"))
        for path in paths
        for method in paths[path]
        if path != "/health"
    ]
    for method, path in [
        *routes,
        ("get", "/"),
        ("get", "/metrics"),
        ("get", "/openapi.json"),
        ("post", "/sessions/x/cancel"),
    ]:
        for headers in (
            {},
            {"Authorization": "Bearer wrong"},
            {"Cookie": "redraft_console=9999999999.61.00"},
        ):
            assert is_problem(api.request(method, path, headers=headers), 401)
    assert (api.get("/health").status_code, api.get("/v1/sessions", headers=TOKEN).status_code) == (
        200,
        200,
    )


def test_a_connection_sends_each_write_at_once():
    with (
        listen("127.0.0.1", 0) as listener,
        socket.create_connection(listener.getsockname()),
        listener.accept()[0] as accepted,
    ):
        assert accepted.getsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY)


@pytest.mark.long
def test_an_outage_of_redis_is_a_503(new_redis, new_deployment):
    server = new_redis()
    api = serve(new_deployment(server.url))
    server.kill()
    response = api.post("/v1/sessions", json={"job": "work", "input": {}})
    assert is_problem(response, 503, "unavailable") and "retry-after" in response.headers


@pytest.mark.long
def test_schemathesis_finds_no_fault(fleet):
    api = serve(fleet, api_token="open-sesame")
    known = {"job": "work", "input": {}, "session_id": "0"}
    fleet.client.cancel(api.post("/v1/sessions", json=known, headers=TOKEN).json()["session_id"])
    # Waits are cut short. A request can fit the schema and still be refused: its cursor, say.
    (fleet.folder / "schemathesis.toml").write_text('[parameters]\n"query.timeout" = 0\n')
    fleet.run(
        "schemathesis",
        "run",
        f"{api.base_url}/openapi.json",
        "-H",
        "Authorization: Bearer open-sesame",
        "--checks",
        "all",
        "--exclude-checks",
        "positive_data_acceptance",
        "--exclude-path-regex",
        "/events$",
        "--phases",
        "fuzzing",
        "--max-examples",
        "30",
        "--seed",
        "1",
        "--generation-database",
        "none",
        "--suppress-health-check",
        "all",
        "--no-shrink",
    )
    assert "Traceback" not in fleet.logs()


@pytest.fixture
def collector():
    spans = []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            sent = ExportTraceServiceRequest.FromString(
                self.rfile.read(int(self.headers["Content-Length"]))
            )
            spans.extend(
                span
                for resource in sent.resource_spans
                for scope in resource.scope_spans
                for span in scope.spans
            )
            self.send_response(200)
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}", spans
        server.shutdown()


@pytest.mark.long
def test_one_trace_runs_from_the_submit_through_every_attempt(fleet, collector):
    endpoint, spans = collector
    fleet.env |= {"OTEL_EXPORTER_OTLP_ENDPOINT": endpoint, "OTEL_BSP_SCHEDULE_DELAY": "50"}
    fleet.worker()
    serve(fleet).post(
        "/v1/sessions", json={"job": "work", "input": {"scores": [0, 0, 1], "text": "PRIVATE"}}
    )

    def ours():
        return sorted(
            (span for span in spans if span.name.startswith("redraft.")), key=lambda span: span.name
        )

    until(lambda: len(ours()) == 4)
    *passes, submit = ours()
    assert [span.name for span in ours()] == ["redraft.pass work"] * 3 + ["redraft.submit work"]
    assert {(span.trace_id, span.parent_span_id) for span in passes} == {
        (submit.trace_id, submit.span_id)
    }
    assert "PRIVATE" not in str(spans)


def test_every_route_refuses_a_query_parameter_that_it_does_not_know(api):
    for path, methods in api.get("/openapi.json").json()["paths"].items():
        for method in methods if path.startswith("/v1") else ():
            response = api.request(method, re.sub(r"{\w+}", "x", path), params={"tenent": "acme"})
            assert is_problem(response, 422, "no query parameter 'tenent'"), (method, path)
    assert is_problem(api.get("/v1/inbox?status=paused"), 422, "It takes job, batch")
    assert api.get("/v1/inbox?limit=1").status_code == 200
