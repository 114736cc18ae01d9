import os
import random
import re
import secrets
import shutil
import socket
import time
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
_given_ports = set()


def until(condition, seconds=60, what=None):
    """Waits for a condition, and gives its value."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"Timed out waiting for {what or condition}"
        time.sleep(0.02)
    return value


def new_namespace():
    return f"t{secrets.token_hex(4)}"


def free_port():
    """Below the kernel's own range and apart for each pytest process, so nobody else takes it."""
    base = 12000 + 1000 * int(os.environ.get("PYTEST_XDIST_WORKER", "gw0")[2:])
    while True:
        port = base + random.SystemRandom().randrange(1000)
        with socket.socket() as probe:
            try:
                probe.bind(("127.0.0.1", port))
            except OSError:
                continue
        if port not in _given_ports:
            _given_ports.add(port)
            return port


def listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def program(*names):
    found = next(filter(None, map(shutil.which, names)), None)
    if not found:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{names[0]} is not installed")
    return found


class Ledger:
    """What jobs really did, kept outside Redis: one line for each event, from any process."""

    def __init__(self, path):
        self.path = Path(path)

    def write(self, *words):
        file = os.open(self.path, os.O_WRONLY | os.O_APPEND | os.O_CREAT)
        os.write(file, (" ".join(map(str, words)) + "\n").encode())
        os.close(file)

    def count(self, event):
        """The lines of one event. None is parsed, so that a long ledger can be polled."""
        data = self.path.read_bytes() if self.path.exists() else b""
        return (b"\n" + data).count(f"\n{event} ".encode())

    def lines(self, *prefix):
        text = self.path.read_text() if self.path.exists() else ""
        lines = [line.split() for line in text.split("\n")[:-1]]
        return [line[len(prefix) :] for line in lines if line[: len(prefix)] == [*map(str, prefix)]]


def python_examples(page):
    return re.findall(r"(?ms)^```python\n(.*?)^```", page.read_text())
