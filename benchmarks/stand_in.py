"""The least that an OpenAI-compatible server can do, so that its own cost stays out of the way.

`GET /counts` gives the calls since it was last reset, and when the first came. `DELETE` resets them.
"""

import asyncio
import json
import re
import sys
import time

TEXT = (
    "This sturdy lamp, number {}, throws a warm and even light across a desk or a bedside table. Its arm bends "
    "to any angle and stays there, the base is heavy enough not to slide, "
    "and the switch is easy to find in the dark."
)
VERDICT = json.dumps({"issues": [], "grade": "excellent", "score": 1})


class Connection(asyncio.Protocol):
    calls, first = 0, None

    def __init__(self, seconds):
        self.seconds, self.received = seconds, b""

    def connection_made(self, transport):
        self.transport = transport

    def data_received(self, data):
        self.received += data
        head, blank, body = self.received.partition(b"\r\n\r\n")
        length = re.search(rb"(?i)content-length: (\d+)", head)
        if not blank or (length and len(body) < int(length[1])):
            return
        self.received = b""
        if head.startswith(b"DELETE"):
            Connection.calls, Connection.first = 0, None
        if not (row := re.search(rb"number (\d+)", body)):  # also Curator's look at the rate limits
            self.send({"calls": Connection.calls, "first": Connection.first})
            return
        Connection.calls, Connection.first = Connection.calls + 1, Connection.first or time.time()
        text = VERDICT if b"You judge" in body else TEXT.format(int(row[1]))
        reply = response(text) if b"/responses " in head else completion(text)
        asyncio.get_running_loop().call_later(self.seconds, self.send, reply)

    def send(self, reply):
        body = json.dumps(reply).encode()
        head = b"HTTP/1.1 200 OK\r\nContent-Type: application/json\r\nContent-Length: %d\r\n\r\n"
        if not self.transport.is_closing():
            self.transport.write(head % len(body) + body)


def completion(text):
    message = {"role": "assistant", "content": text}
    return {
        "id": "1",
        "object": "chat.completion",
        "created": 1,
        "model": "gpt-4o-mini",
        "choices": [{"index": 0, "message": message, "finish_reason": "stop"}],
        "usage": {"prompt_tokens": 20, "completion_tokens": 50, "total_tokens": 70},
    }


def response(text):
    content = [{"type": "output_text", "text": text, "annotations": []}]
    return {
        "id": "1",
        "object": "response",
        "created_at": 1,
        "model": "gpt-4o-mini",
        "status": "completed",
        "output": [{"type": "message", "id": "m", "role": "assistant", "content": content}],
        "usage": {"input_tokens": 20, "output_tokens": 50, "total_tokens": 70},
    }


async def main(port, seconds):
    loop = asyncio.get_running_loop()
    server = await loop.create_server(lambda: Connection(seconds), "127.0.0.1", port, backlog=2048)
    await server.serve_forever()


if __name__ == "__main__":
    asyncio.run(main(int(sys.argv[1]), float(sys.argv[2])))
