"""A worker process that is forked ahead of its need, so that it shares its parent's imports.

Importing is most of a worker's start. A fork is safe only before the user's code or any thread has
run, so the child waits, until its supervisor tells it what it would have been started with.
"""

from __future__ import annotations

import gc
import importlib
import json
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress


class Standby:
    """The parent's handle on the child, with as much of `subprocess.Popen` as a supervisor uses."""

    def __init__(self, pid: int, pipe: int) -> None:
        self.pid, self.stdin = pid, os.fdopen(pipe, "wb")
        self._code: int | None = None

    def start(self, arguments: Sequence[str], env: Mapping[str, str]) -> Standby:
        """Let it run the command with these arguments."""
        with suppress(BrokenPipeError):  # it has died, which `poll` will show
            self.stdin.write(json.dumps([arguments, dict(env)]).encode() + b"\n")
            self.stdin.flush()
        return self

    def poll(self) -> int | None:
        """Its exit code, or None while it runs."""
        return self._reap(os.WNOHANG)

    def wait(self) -> int | None:
        """Wait for its exit code."""
        return self._reap(0)

    def send_signal(self, number: int) -> None:
        """Signal it, unless it has ended."""
        if self.poll() is None:
            os.kill(self.pid, number)

    def kill(self) -> None:
        """End it at once."""
        self.send_signal(signal.SIGKILL)

    def close(self) -> None:
        """End it, if it has not ended, and leave nothing of it behind."""
        self.kill()
        self.wait()
        with suppress(BrokenPipeError):
            self.stdin.close()

    def _reap(self, options: int) -> int | None:
        try:
            if self._code is None and (ended := os.waitpid(self.pid, options))[0]:
                self._code = os.waitstatus_to_exitcode(ended[1])
        except ChildProcessError:  # SIGCHLD is ignored, so the system has reaped it
            self._code = 0
        return self._code


def fork(execute: Callable[[list[str]], int], modules: Iterable[str]) -> Standby | None:
    """Fork a child that imports `modules` and waits to `execute` a command. None if that is unsafe."""
    if (
        sys.platform != "linux"
        or threading.active_count() > 1
        or None in (sys.stdin, sys.stdout, sys.stderr)
    ):
        return None
    gc.freeze()  # or each collection would copy the pages that the two share
    reading, writing = os.pipe()
    if pid := os.fork():
        os.close(reading)
        return Standby(pid, writing)
    os.setpgid(0, 0)
    os.close(writing)
    os.dup2(reading, 0)
    os.close(reading)
    for module in modules:
        importlib.import_module(module)
    with os.fdopen(0, "rb", closefd=False) as pipe:
        order = pipe.readline()
    if not order:  # the parent is gone
        os._exit(0)
    arguments, env = json.loads(order)
    os.environ.update(env)
    raise SystemExit(execute(arguments))
