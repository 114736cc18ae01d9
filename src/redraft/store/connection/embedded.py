"""A private Redis for one folder, shared by the processes that use it and stopped by the last.

Each user holds a shared lock on `users.lock`. The kernel drops it when a process dies, so the
count stays right after a kill, and the next command to leave stops the server.
"""

from __future__ import annotations

import atexit
import fcntl
import logging
import os
import shutil
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO
from urllib.parse import quote

import redis

from redraft.errors import RedraftError, Unavailable
from redraft.session.identity import digest

log = logging.getLogger("redraft.store")

_START_SECONDS = 120
_joined: dict[Path, str] = {}


def join(folder: Path) -> str:
    """The URL of the folder's Redis, which is started if it is not running."""
    folder = folder.resolve()
    if folder in _joined:
        return _joined[folder]
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        (folder / ".gitignore").write_text("*\n")
        with _one_at_a_time(folder):
            users = (folder / "users.lock").open("w")
            fcntl.flock(users, fcntl.LOCK_SH)
            url = _running(folder) or _start(folder)
    except OSError as error:
        raise RedraftError(
            f"Cannot keep the embedded Redis in {folder}: {error.strerror}. "
            "Set REDRAFT_DATA_DIR or REDRAFT_REDIS_URL."
        ) from None
    atexit.register(_leave, folder, users, url, os.getpid())
    _joined[folder] = url
    return url


def server_program() -> str | None:
    """From PATH, or from beside this Python, where `make` puts one."""
    path = os.pathsep.join([os.environ.get("PATH", ""), str(Path(sys.executable).parent)])
    return shutil.which("redis-server", path=path) or shutil.which("valkey-server", path=path)


@contextmanager
def _one_at_a_time(folder: Path) -> Iterator[None]:
    with (folder / "start.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield


def _running(folder: Path) -> str | None:
    with suppress(FileNotFoundError):
        url = (folder / "url").read_text()
        if _answers(url):
            return url
    return None


def _answers(url: str) -> bool:
    """Waits while the server loads its data."""
    with redis.Redis.from_url(url, protocol=2, socket_timeout=_START_SECONDS) as server:
        while True:
            try:
                return bool(server.ping())
            except redis.BusyLoadingError:
                time.sleep(0.05)
            except redis.RedisError:
                return False


def _start(folder: Path) -> str:
    program = server_program()
    url = _start_server(program, folder) if program else _start_fake()
    (folder / "url").write_text(url)
    return url


def _start_server(program: str, folder: Path) -> str:
    path = _socket_path(folder)
    options = {
        "port": 0,
        "unixsocket": path,
        "unixsocketperm": 600,
        "dir": folder,
        "appendonly": "yes",
        "save": "",
        "maxmemory-policy": "noeviction",
    }
    flags = [word for name, value in options.items() for word in (f"--{name}", str(value))]
    with (folder / "redis.log").open("w") as output:
        # Its own process group: Ctrl-C must reach it only after the workers have handed back.
        server = subprocess.Popen(
            [program, *flags],
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            start_new_session=True,
        )
    threading.Thread(target=server.wait, daemon=True).start()
    url, deadline = f"unix://{quote(str(path))}", time.monotonic() + _START_SECONDS
    while not _answers(url):
        if server.returncode is not None or time.monotonic() > deadline:
            server.kill()
            raise Unavailable(f"The embedded Redis did not start. See {folder / 'redis.log'}.")
        time.sleep(0.01)
    return url


def _socket_path(folder: Path) -> Path:
    path = folder / "redis.sock"
    if len(bytes(path)) < 100 and quote(str(path)) == str(path):
        return path
    # A socket's path is limited to about 100 bytes, and Flower does not unquote one.
    private = Path(tempfile.gettempdir()) / f"redraft-{os.getuid()}"
    private.mkdir(mode=0o700, exist_ok=True)
    if private.lstat().st_uid != os.getuid() or private.lstat().st_mode & 0o077:
        raise RedraftError(f"{private} must be a folder that only you can use.")
    return private / f"{digest(str(folder), 8)}.sock"


def _start_fake() -> str:
    from fakeredis import TcpFakeServer

    log.warning(
        "No redis-server or valkey-server is on PATH, so this run uses an in-memory stand-in: "
        "nothing survives it. Install Redis, or set REDRAFT_REDIS_URL."
    )
    server = TcpFakeServer(("127.0.0.1", 0))
    server.daemon_threads = True
    server.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    return f"redis://127.0.0.1:{server.server_address[1]}"


def _leave(folder: Path, users: IO[str], url: str, joined_by: int) -> None:
    if os.getpid() != joined_by:
        return
    with suppress(OSError, redis.RedisError), _one_at_a_time(folder), users:
        fcntl.flock(users, fcntl.LOCK_EX | fcntl.LOCK_NB)  # fails while anyone else uses it
        (folder / "url").unlink()
        if url.startswith("unix:"):
            with redis.Redis.from_url(url, protocol=2, socket_timeout=_START_SECONDS) as server:
                server.shutdown()
