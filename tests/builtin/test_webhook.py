from base64 import b64encode
from http.server import BaseHTTPRequestHandler, HTTPServer
from threading import Thread

import pytest
from standardwebhooks import Webhook

from redraft import Job, verify_webhook, webhook

SECRET = "whsec_" + b64encode(bytes(range(200, 232))).decode()


@pytest.fixture
def receiver():
    """Refuses every other delivery. `got` has the body and the headers of each."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            got.append((self.rfile.read(int(self.headers["Content-Length"])), dict(self.headers)))
            self.send_response(500 if len(got) % 2 else 204)
            self.end_headers()

    got = []
    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}", got
        server.shutdown()


@pytest.mark.parametrize(("secret", "key"), [(SECRET, SECRET), ("between-us", b"between-us")])
def test_a_stock_verifier_accepts_a_delivery_and_its_id_tells_a_repeat(
    new_harness, receiver, secret, key
):
    async def write(input, ctx):
        return "Grüße"

    url, got = receiver
    harness = new_harness(webhook_url=url, webhook_secret=secret, raise_errors=False)
    (job := Job(write)).step(webhook, phase="post")
    harness.run(job, {}, key="k")
    harness.run(job, {}, key="k", rerun=True)
    for body, headers in got:
        assert Webhook(key).verify(body, headers)["output"] == "Grüße"
        assert verify_webhook(body, headers["Redraft-Signature"], secret)
    first, again, second, its_repeat = (headers["webhook-id"] for _, headers in got)
    assert first == again != second == its_repeat
