"""Keeps worker processes running, and stops them together."""

from __future__ import annotations

import gc
import importlib
import json
import logging
import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass

from redraft.core.errors import RedraftError

log = logging.getLogger("redraft.worker")

CANNOT_START = 2
_HEALTHY_AFTER = 5.0
_LEAST_REST, _MOST_REST = 0.1, 2.0
# -P: the folder joins the import path only when the app is loaded, and cannot hide a library.
_PROGRAM = (sys.executable, "-P", "-m", "redraft")


class Standby:
    """The parent's handle on the child, with as much of `subprocess.Popen` as a supervisor uses.

    It is forked ahead of its need, so that the two share their imports. A fork is safe only before
    the user's code or any thread has run, so the child waits to be told its command.
    """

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
        _close(self)

    def _reap(self, options: int) -> int | None:
        if self._code is not None:
            return self._code
        try:
            pid, status = os.waitpid(self.pid, options)
            if pid:
                self._code = os.waitstatus_to_exitcode(status)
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


_Process = subprocess.Popen[bytes] | Standby


@dataclass
class _Child:
    process: _Process | None = None
    started: float = 0
    rest: float = 0


class Supervisor:
    """Starts worker processes, each as `redraft ARGUMENTS`, and starts again any that dies."""

    def __init__(
        self,
        arguments: Sequence[str],
        env: Mapping[str, str],
        count: int,
        drain: float,
        standby: Standby | None = None,
    ) -> None:
        self._arguments, self._env, self._drain, self._standby = arguments, env, drain, standby
        self._children = [_Child() for _ in range(count)]

    def restart_dead(self) -> None:
        """Start whatever is not running. Call it a few times a second."""
        now = time.monotonic()
        for child in self._children:
            if child.process and (code := child.process.poll()) is not None:
                if code == CANNOT_START:
                    raise RedraftError("A worker process could not start. Its message is above.")
                log.warning(
                    "Worker process %d ended with code %d. Restarting it.", child.process.pid, code
                )
                _close(child.process)
                if now - child.started > _HEALTHY_AFTER:
                    child.rest = 0
                else:
                    child.rest = min(max(_LEAST_REST, 2 * child.rest), _MOST_REST)
                child.process, child.started = None, now
            if child.process is None and now >= child.started + child.rest:
                child.process, child.started = self._start(), now

    def stop(self) -> None:
        """Drain. A second Ctrl-C hands its runs back at once."""
        processes = [child.process for child in self._children if child.process]
        for process in processes:
            process.send_signal(signal.SIGTERM)
        try:
            _wait(processes, self._drain + 10)
        except KeyboardInterrupt:
            self.hurry()
            _wait(processes, 8)
        finally:
            for process in processes:
                process.kill()
                process.wait()
                _close(process)

    def hurry(self) -> None:
        """Have the processes hand their runs back at once."""
        for child in self._children:
            if child.process:
                child.process.send_signal(signal.SIGQUIT)

    def _start(self) -> _Process:
        standby, self._standby = self._standby, None
        if standby:
            return standby.start(self._arguments, self._env)
        # Its own process group, so that Ctrl-C reaches it once, through us. It stops by
        # itself when its standard input closes, which is how it notices that we were killed.
        return subprocess.Popen(
            [*_PROGRAM, *self._arguments], env=self._env, stdin=subprocess.PIPE, process_group=0
        )


def stop_with_parent() -> None:
    """In a child: drain and exit when the supervisor is gone."""
    pipe = os.dup(0)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)

    def watch() -> None:
        os.read(pipe, 1)
        os.kill(os.getpid(), signal.SIGTERM)

    threading.Thread(target=watch, name="redraft-parent", daemon=True).start()


def _wait(processes: Sequence[_Process], seconds: float) -> None:
    deadline = time.monotonic() + seconds
    while any(process.poll() is None for process in processes) and time.monotonic() < deadline:
        time.sleep(0.02)


def _close(process: _Process) -> None:
    if process.stdin:
        with suppress(BrokenPipeError):
            process.stdin.close()
