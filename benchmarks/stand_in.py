"""The least that an OpenAI-compatible server can do, so that its own cost stays out of the way."""

import asyncio
import json
import re
import sys

from benchmarks import workload


async def answer(reader, writer):
    while not reader.at_eof():
        try:
            head = await reader.readuntil(b"\r\n\r\n")
        except (asyncio.IncompleteReadError, ConnectionError):
            return
        body = await reader.readexactly(int(re.search(rb"(?i)content-length: (\d+)", head)[1]))
        message = {
            "role": "assistant",
            "content": workload.draft(int(re.search(rb"draft (\d+)", body)[1])),
        }
        reply = {
            "id": "1",
            "object": "chat.completion",
            "created": 1,
            "model": "stand-in",
            "choices": [{"index": 0, "message": message, "finish_reason": "stop"}],
            "usage": {"prompt_tokens": 10, "completion_tokens": 256, "total_tokens": 266},
        }
        text = json.dumps(reply).encode()
        writer.write(
            b"HTTP/1.1 200 OK\r\nContent-Type: application/json\r\nContent-Length: %d\r\n\r\n%b"
            % (len(text), text)
        )


async def main(port):
    await (await asyncio.start_server(answer, "127.0.0.1", port, backlog=2048)).serve_forever()


if __name__ == "__main__":
    asyncio.run(main(int(sys.argv[1])))
