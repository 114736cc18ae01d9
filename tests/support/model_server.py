import json
import re
import threading
from contextlib import suppress
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from time import monotonic

from redraft.checks.spec import TEXT_ONLY


@dataclass
class Failure:
    status: int
    code: str = "error"
    message: str = "It went wrong."
    headers: dict = field(default_factory=dict)


@dataclass
class Message:
    """A reply with a finish reason, or message fields, of its own. With None it has no reason."""

    content: str = ""
    finish_reason: str | None = "stop"
    more: dict = field(default_factory=dict)
    usage: dict | None = None
    """In place of the server's own count."""
    beside: dict = field(default_factory=dict)
    """More fields of the whole body."""
    headers: dict = field(default_factory=dict)


@dataclass
class Raw:
    """A response exactly as a provider sends it. A list of `events` makes it a stream."""

    status: int = 200
    body: object = None
    headers: dict = field(default_factory=dict)
    events: list | None = None


DROP = object()


class ModelServer(ThreadingHTTPServer):
    """An OpenAI-compatible server that keeps its own count. A token is a word.

    `reply` takes the request's body and gives text, a Message, a Failure, a Raw, or DROP to cut the connection.
    """

    daemon_threads = True
    request_queue_size = 1024

    def __init__(self, tls=None):
        super().__init__(("127.0.0.1", 0), _Handler)
        if tls:
            self.socket = tls.wrap_socket(self.socket, server_side=True)
        self.url = f"{'https' if tls else 'http'}://127.0.0.1:{self.server_port}/v1"
        self.reply = lambda body: "OK"
        self.requests, self.tokens, self.in_flight, self.most_in_flight = [], 0, 0, 0
        self.lock, self.closing = threading.Lock(), threading.Event()
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

    def script(self, *replies):
        """The last reply repeats."""
        left = list(replies)
        self.reply = lambda body: left.pop(0) if len(left) > 1 else left[0]

    def hang(self, body):
        """A reply that comes only once the test is over."""
        self.closing.wait()
        return DROP

    def shutdown(self):
        self.closing.set()
        super().shutdown()

    def handle_error(self, request, client_address):
        """A worker that is killed resets its connections."""


def text_of(message):
    content = message.get("content") or ""
    return content if isinstance(content, str) else " ".join(p.get("text", "") for p in content)


def calling(*calls):
    """A reply that calls tools, each given as its name and its arguments. As on many servers, ids repeat."""
    made = [
        {
            "id": f"call_{n}",
            "type": "function",
            "function": {"name": name, "arguments": json.dumps(args)},
        }
        for n, (name, args) in enumerate(calls)
    ]
    return Message("", "tool_calls", {"tool_calls": made})


def last_prompt(body):
    return own_words(body["messages"][-1]["content"])


def own_words(prompt):
    """A prompt without the line that `generate` adds to every one."""
    return re.sub(rf"\n+{re.escape(TEXT_ONLY)}", "", prompt) if isinstance(prompt, str) else prompt


def _response(text, ending, more, usage):
    """A reply in the form of OpenAI's Responses API."""
    parts = [{"type": "output_text", "text": text, "annotations": []}]
    if more.get("refusal"):
        parts = [{"type": "refusal", "refusal": more["refusal"]}]
    output = [{"type": "message", "id": "m", "role": "assistant", "content": parts}]
    if thought := more.get("reasoning") or more.get("reasoning_content"):
        summary = [{"type": "summary_text", "text": thought}]
        output.insert(0, {"type": "reasoning", "id": "r", "summary": summary})
    counts = json.dumps(usage).replace("prompt_t", "input_t").replace("completion_t", "output_t")
    response = {"object": "response", "created_at": 1, "status": "completed", "output": output}
    if ending != "stop":
        reason = "max_output_tokens" if ending == "length" else ending
        response |= {"status": "incomplete", "incomplete_details": {"reason": reason}}
    return response | {"usage": json.loads(counts)}


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_POST(self):
        server, body = self.server, json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        with server.lock:
            seen = {"at": monotonic(), "key": self.headers["Authorization"], "path": self.path}
            server.requests.append(body | seen | {"agent": self.headers["User-Agent"]})
            server.in_flight += 1
            server.most_in_flight = max(server.most_in_flight, server.in_flight)
        if self.path.endswith("/responses"):
            body |= {"messages": body["input"], "max_tokens": body.get("max_output_tokens")}
        reply = server.reply(body)
        with server.lock:
            server.in_flight -= 1
        if reply is DROP:
            self.close_connection = True
        elif isinstance(reply, Failure):
            error = {"error": {"message": reply.message, "type": reply.code, "code": reply.code}}
            self._send(reply.status, json.dumps(error), "application/json", reply.headers)
        elif isinstance(reply, Raw) and reply.events:
            self._send(
                200,
                "".join(f"data: {json.dumps(each)}\n\n" for each in reply.events),
                "text/event-stream",
            )
        elif isinstance(reply, Raw) and isinstance(reply.body, bytes):
            self._send(reply.status, reply.body, "application/json", reply.headers)
        elif isinstance(reply, Raw):
            is_text = isinstance(reply.body, str)
            text, kind = (
                (reply.body, "text/html")
                if is_text
                else (json.dumps(reply.body), "application/json")
            )
            self._send(reply.status, text, kind, reply.headers)
        elif isinstance(reply, Message):
            self._complete(body, reply)
        else:
            self._complete(body, Message(reply if isinstance(reply, str) else json.dumps(reply)))

    def _complete(self, body, reply):
        text, ending, more = reply.content, reply.finish_reason, reply.more
        words, limit = (
            text.split(" "),
            body.get("max_tokens") or body.get("max_completion_tokens") or 10**9,
        )
        finish, words = "length" if len(words) > limit else ending, words[:limit]
        asked = sum(len(text_of(message).split()) for message in body["messages"])
        usage = reply.usage or {
            "prompt_tokens": asked,
            "completion_tokens": len(words),
            "total_tokens": asked + len(words),
        }
        with self.server.lock:
            self.server.tokens += usage["total_tokens"]
        common = {
            "id": "1",
            "created": 1,
            "model": body["model"],
            "object": "chat.completion",
        } | reply.beside
        if self.path.endswith("/responses"):
            response = common | _response(" ".join(words), finish, more, usage)
            return self._send(200, json.dumps(response), "application/json", reply.headers)
        if not body.get("stream"):
            message = {"role": "assistant", "content": " ".join(words)} | more
            choice = {"index": 0, "message": message, "finish_reason": finish}
            return self._send(
                200,
                json.dumps(common | {"choices": [choice], "usage": usage}),
                "application/json",
                reply.headers,
            )
        deltas = [{"delta": {"content": " " * bool(i) + word}} for i, word in enumerate(words)]
        chunks = [
            {"choices": [{"index": 0, **each}]}
            for each in [*deltas, {"delta": more, "finish_reason": finish}]
        ]
        chunks = [
            common | {"object": "chat.completion.chunk"} | c
            for c in [*chunks, {"choices": [], "usage": usage}]
        ]
        events = "".join(f"data: {json.dumps(chunk)}\n\n" for chunk in chunks) + "data: [DONE]\n\n"
        return self._send(200, events, "text/event-stream", reply.headers)

    def _send(self, status, text, kind, headers=None):
        body = text if isinstance(text, bytes) else text.encode()
        with suppress(OSError):
            self.send_response(status)
            for name, value in {
                "Content-Type": kind,
                "Content-Length": len(body),
                **(headers or {}),
            }.items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(body)

    def log_message(self, *args):
        pass


def words(count):
    """Filler of so many words, which is no loop."""
    return " ".join(f"w{n:03}" for n in range(count))
