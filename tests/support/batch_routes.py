"""The batch routes of OpenAI, Anthropic and Google, as batch_provider.py serves them."""

import json
import re
from contextlib import suppress
from datetime import UTC, datetime
from http.server import BaseHTTPRequestHandler

from tests.support.batch_calls import Batch, Call
from tests.support.model_server import DROP, Failure


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle_any(self):
        self.data = self.rfile.read(int(self.headers["Content-Length"] or 0))
        keys = (self.headers[name] for name in ("X-Api-Key", "X-Goog-Api-Key", "Authorization"))
        self.account = next(filter(None, keys), "").removeprefix("Bearer ").partition("-")[0]
        path = self.path.partition("?")[0]
        self.server.asked.append(f"{self.command} {path}")
        if self.server.redirects and path.endswith(":download") and "signed" not in self.path:
            return self.send(302, "", [("Location", f"{path}?signed=1")])
        for dialect in (_OpenAI, _Anthropic, _Google):
            for route, name in dialect.routes.items():
                if found := re.fullmatch(route, f"{self.command} {path}"):
                    return self.answer(dialect(self), name, found.groups())
        return self.send(404, {"error": {"message": f"No route for {self.path}"}})

    do_GET = do_POST = do_DELETE = handle_any

    def answer(self, dialect, name, arguments):
        try:
            reply = getattr(dialect, name)(*arguments)
        except _Refused as refused:
            return self.send(refused.args[0].status, dialect.error(refused.args[0]))
        if reply is DROP:
            self.close_connection = True
            return None
        return self.send(200, *reply if isinstance(reply, tuple) else [reply])

    def send(self, status, value, headers=()):
        body = (value if isinstance(value, str) else json.dumps(value)).encode()
        with suppress(OSError):
            self.send_response(status)
            for header in [
                ("Content-Type", "application/json"),
                ("Content-Length", len(body)),
                *headers,
            ]:
                self.send_header(*header)
            self.end_headers()
            self.wfile.write(body)

    def log_message(self, *args):
        pass


class _Refused(Exception):
    pass


def _lines(values):
    return "".join(json.dumps(each) + "\n" for each in values)


def _time(seconds):
    return datetime.fromtimestamp(seconds, UTC).isoformat().replace("+00:00", "Z")


class _Dialect:
    def __init__(self, handler):
        self.server, self.data, self.account = handler.server, handler.data, handler.account

    def made(self, calls, file=""):
        batch = Batch(f"{self.prefix}{next(self.server.numbers)}", self.account, calls, file)
        if isinstance(fate := self.server.on_create(batch), Failure):
            raise _Refused(fate)
        with self.server.lock:
            self.server.batches[batch.id] = batch
        return DROP if fate is DROP else self.shown(batch)

    def found(self, id):
        if (batch := self.server.batches.get(id)) is None or batch.key != self.account:
            raise _Refused(Failure(404, "not_found_error", f"No batch found with id '{id}'."))
        return batch

    def own(self):
        with self.server.lock:
            batches = [each for each in self.server.batches.values() if each.key == self.account]
        return [self.shown(each) for each in reversed(batches) if each.id.startswith(self.prefix)]

    def poll(self, id):
        with self.server.lock:
            (batch := self.found(id)).polls += 1
            if batch.state == "in_progress" and not self.server.holds:
                self.server.end(batch)
            return self.shown(batch)

    def cancel(self, id):
        with self.server.lock:
            if (batch := self.found(id)).state == "in_progress":
                batch.state = "cancelling"
            if batch.state == "cancelling" and not self.server.slow_to_cancel:
                self.server.end(batch, "cancelled", after=0)
            return self.shown(batch)

    def live(self, model=None):
        body = json.loads(self.data)
        call = Call("live", model or body["model"], body, body.get("service_tier") == "flex")
        with self.server.lock:
            self.server.run(call)
        if isinstance(call.outcome, Failure):
            raise _Refused(call.outcome)
        return self.response(call)

    def keep(self, text):
        self.server.files[name := f"file-{next(self.server.numbers)}"] = text
        return name

    def requests_in(self, file):
        return [json.loads(line) for line in self.server.files[file].split("\n")]

    def delete(self, name):
        return {"id": name, "object": "file", "deleted": bool(self.server.files.pop(name, None))}


class _OpenAI(_Dialect):
    prefix = "batch_"
    routes = {  # noqa: RUF012
        "POST /v1/responses": "live",
        "POST /v1/files": "upload",
        "GET /v1/files/(.+)/content": "content",
        "DELETE /v1/files/(.+)": "delete",
        "POST /v1/batches": "create",
        "GET /v1/batches": "list",
        "GET /v1/batches/(.+)": "poll",
        "POST /v1/batches/(.+)/cancel": "cancel",
    }

    def upload(self):
        text = re.search(rb'(?s)\{"custom_id".*\}', self.data)[0].decode()
        return {"id": self.keep(text), "object": "file", "purpose": "batch"}

    def create(self):
        lines = self.requests_in(file := json.loads(self.data)["input_file_id"])
        return self.made([Call(n["custom_id"], n["body"]["model"], n["body"]) for n in lines], file)

    def list(self):
        return {"object": "list", "data": self.own(), "has_more": False}

    def content(self, name):
        kind, _, id = name.partition("-")
        if kind == "file":
            if name not in self.server.files:
                raise _Refused(Failure(404, "not_found_error", f"No such File object: {name}"))
            return self.server.files[name]
        calls = [each for each in reversed(self.found(id).calls) if each.outcome is not None]
        return _lines(
            {"custom_id": call.id, "response": self.result(call)}
            for call in calls
            if isinstance(call.outcome, Failure) == (kind == "errors")
        )

    def result(self, call):
        if isinstance(call.outcome, Failure):
            return {"status_code": call.outcome.status, "body": self.error(call.outcome)}
        return {"status_code": 200, "body": self.response(call)}

    def shown(self, batch):
        ran = batch.state in ("completed", "expired", "cancelled")
        return {
            "id": batch.id,
            "object": "batch",
            "status": batch.state,
            "created_at": int(batch.created),
            "input_file_id": batch.file,
            "output_file_id": f"output-{batch.id}" if ran else None,
            "error_file_id": f"errors-{batch.id}" if ran else None,
            "errors": {"data": batch.errors},
            "request_counts": {"total": len(batch.calls) * bool(batch.polls)},
        }

    def response(self, call):
        (text, cut), (asked, said) = call.said, call.tokens
        content = [{"type": "output_text", "text": text, "annotations": []}]
        return {
            "id": "resp_1",
            "object": "response",
            "created_at": 1,
            "model": call.model,
            "status": "incomplete" if cut else "completed",
            "incomplete_details": {"reason": "max_output_tokens"} if cut else None,
            "service_tier": call.body.get("service_tier", "default"),
            "output": [{"type": "message", "id": "msg_1", "role": "assistant", "content": content}],
            "usage": {"input_tokens": asked, "output_tokens": said, "total_tokens": asked + said},
        }

    def error(self, failure):
        return {"error": {"message": failure.message, "type": failure.code, "code": failure.code}}


class _Anthropic(_Dialect):
    prefix = "msgbatch_"
    routes = {  # noqa: RUF012
        "POST /v1/messages": "live",
        "POST /v1/messages/batches": "create",
        "GET /v1/messages/batches": "list",
        "GET /v1/messages/batches/(.+)/results": "results",
        "GET /v1/messages/batches/(.+)": "poll",
        "POST /v1/messages/batches/(.+)/cancel": "cancel",
    }

    def create(self):
        requests = json.loads(self.data)["requests"]
        return self.made(
            [Call(n["custom_id"], n["params"]["model"], n["params"]) for n in requests]
        )

    def list(self):
        return {"data": self.own(), "has_more": False}

    def results(self, id):
        calls = reversed(self.found(id).calls)
        return _lines({"custom_id": call.id, "result": self.result(call)} for call in calls)

    def result(self, call):
        if isinstance(call.outcome, Failure):
            return {"type": "errored", "error": self.error(call.outcome)}
        if call.ending:
            return {"type": call.ending}
        return {"type": "succeeded", "message": self.response(call)}

    def shown(self, batch):
        state = {"in_progress": "in_progress", "cancelling": "canceling"}.get(batch.state, "ended")
        counts = dict.fromkeys(("succeeded", "errored", "canceled", "expired"), 0)
        return {
            "id": batch.id,
            "type": "message_batch",
            "processing_status": state,
            "created_at": _time(batch.created),
            "request_counts": counts | {"processing": len(batch.calls)},
            "results_url": f"{self.server.url}/v1/messages/batches/{batch.id}/results",
        }

    def response(self, call):
        (text, cut), (asked, said) = call.said, call.tokens
        return {
            "id": "msg_1",
            "type": "message",
            "role": "assistant",
            "model": call.model,
            "content": [{"type": "text", "text": text}],
            "stop_reason": "max_tokens" if cut else "end_turn",
            "usage": {"input_tokens": asked, "output_tokens": said},
        }

    def error(self, failure):
        kinds = {400: "invalid_request_error", 401: "authentication_error", 429: "rate_limit_error"}
        kind = kinds.get(
            failure.status, "not_found_error" if failure.status == 404 else "api_error"
        )
        return {"type": "error", "error": {"type": kind, "message": failure.message}}


class _Google(_Dialect):
    prefix = "batches/"
    routes = {  # noqa: RUF012
        "POST /v1beta/models/(.+):generateContent": "live",
        "POST /upload/v1beta/files": "begin_upload",
        "POST /uploading": "upload",
        "GET (?:/download)?/v1beta/files/(.+):download": "results",
        "DELETE /v1beta/files/(.+)": "delete",
        "POST /v1beta/models/(.+):batchGenerateContent": "create",
        "GET /v1beta/batches": "list",
        "GET /v1beta/(batches/.+)": "poll",
        "POST /v1beta/(batches/.+):cancel": "cancel",
    }

    def begin_upload(self):
        return {}, [("X-Goog-Upload-URL", f"{self.server.url}/uploading")]

    def upload(self):
        file = {"name": f"files/{self.keep(self.data.decode())}"}
        return {"file": file}, [("X-Goog-Upload-Status", "final")]

    def create(self, model):
        file = json.loads(self.data)["batch"]["inputConfig"]["fileName"].removeprefix("files/")
        return self.made(
            [Call(n["key"], model, n["request"]) for n in self.requests_in(file)], file
        )

    def list(self):
        return {"operations": self.own()}

    def results(self, name):
        calls = [each for each in self.found(f"batches/{name[3:]}").calls if not each.ending]
        return _lines(
            {"key": call.id}
            | (
                {
                    "error": {
                        "code": 3 if call.outcome.status == 400 else 13,
                        "message": call.outcome.message,
                    }
                }
                if isinstance(call.outcome, Failure)
                else {"response": self.response(call)}
            )
            for call in calls
        )

    def shown(self, batch):
        names = {"in_progress": "RUNNING", "cancelling": "RUNNING", "completed": "SUCCEEDED"}
        state = names.get(batch.state, batch.state.upper())
        has_results = state != "RUNNING" and any(not call.ending for call in batch.calls)
        output = {"output": {"responsesFile": f"files/out{batch.id[8:]}"}} if has_results else {}
        facts = {"model": f"models/{batch.calls[0].model}", "createTime": _time(batch.created)}
        ending = {"done": True, "error": batch.errors[0]} if batch.errors else {}
        return {
            "name": batch.id,
            "metadata": facts | output | {"state": f"BATCH_STATE_{state}"},
        } | ending

    def response(self, call):
        (text, cut), (asked, said) = call.said, call.tokens
        content = {"role": "model", "parts": [{"text": text}]}
        return {
            "candidates": [{"content": content, "finishReason": "MAX_TOKENS" if cut else "STOP"}],
            "modelVersion": call.model,
            "usageMetadata": {
                "promptTokenCount": asked,
                "candidatesTokenCount": said,
                "totalTokenCount": asked + said,
            },
        }

    def error(self, failure):
        return {"error": {"code": failure.status, "message": failure.message}}
