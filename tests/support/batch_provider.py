"""A stand-in for the batch routes of OpenAI, Anthropic and Google, which keeps its own bill."""

import itertools
import threading
from collections import Counter
from http.server import ThreadingHTTPServer

from tests.support.batch_routes import Handler
from tests.support.model_server import Failure

MODELS = {
    "openai": "openai:gpt-4o-mini",
    "anthropic": "anthropic:claude-haiku-4-5",
    "google": "google:gemini-2.5-flash",
}
PRICES = {
    "gpt-4o-mini": (0.15, 0.6),
    "gpt-4o": (2.5, 10),
    "gpt-5-mini": (0.25, 2),
    "claude-haiku-4-5": (1, 5),
    "gemini-2.5-flash": (0.3, 2.5),
}


class BatchProvider(ThreadingHTTPServer):
    """`reply` takes a Call and gives text or a Failure. A token is a word.

    A batch runs when it is first polled, unless `holds` is set. `on_create` may give a Failure,
    or DROP to make the batch and cut the connection. Keys that begin alike share an account.
    """

    daemon_threads = True
    request_queue_size = 1024

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.env = {
            "OPENAI_BASE_URL": f"{self.url}/v1",
            "ANTHROPIC_BASE_URL": self.url,
            "GOOGLE_GEMINI_BASE_URL": self.url,
        } | dict.fromkeys(("OPENAI_API_KEY", "ANTHROPIC_API_KEY", "GOOGLE_API_KEY"), "ours-1")
        self.reply, self.on_create = (lambda call: "OK"), (lambda batch: None)
        self.holds = self.slow_to_cancel = self.redirects = False
        self.asked = []
        self.batches, self.files, self.billed, self.numbers = {}, {}, [], itertools.count(1)
        self.lock = threading.RLock()
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

    def handle_error(self, request, client_address):
        """A worker that is killed resets its connections."""

    @property
    def sizes(self):
        return [len(batch.calls) for batch in self.batches.values()]

    @property
    def latest(self):
        return [*self.batches.values()][-1]

    @property
    def bill(self):
        return sum(
            sum(n * price for n, price in zip(call.tokens, PRICES[call.model], strict=True))
            / (2e6 if call.half_price else 1e6)
            for call in self.billed
        )

    @property
    def billed_twice(self):
        return [text for text, n in Counter(call.text for call in self.billed).items() if n > 1]

    def run(self, call):
        call.outcome = self.reply(call)
        if not isinstance(call.outcome, Failure):
            self.billed.append(call)

    def end(self, batch, state="completed", *, after=None):
        """Ends a batch `after` running so many calls. Its `state` may be expired, cancelled or failed."""
        with self.lock:
            for call in batch.calls[: len(batch.calls) if after is None else after]:
                if call.outcome is None:
                    self.run(call)
            for call in batch.calls:
                call.ending = "" if call.outcome is not None else state.replace("ll", "l")
            batch.state = state
