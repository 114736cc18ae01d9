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
from typing import IO, cast
from urllib.parse import quote

import redis

from redraft.core.errors import NeedsRepair, RedraftError, Unavailable
from redraft.core.ids import digest
from redraft.storage.redis.address import Address

log = logging.getLogger("redraft.store")

_START_SECONDS = 120
_LEAST_FREE_BYTES = 8 * 1024 * 1024
_joined: dict[Path, Embedded] = {}

_FILES = "appendonly.aof*"
_DATA = ("appendonlydir/appendonly.aof.manifest", "appendonly.aof")
"""As Redis 7 and later keep it, and as Redis 6 does."""


class Embedded(Address):
    """The address of a folder's Redis, which any of its users starts again if it dies."""

    is_embedded = True

    def __init__(self, url: str, folder: Path) -> None:
        super().__init__(url)
        self.is_in_memory = not url.startswith("unix:")
        self._folder, self._reviving = folder, threading.Thread()

    def revive(self) -> None:
        """Start the server in the background, unless it runs."""
        if not self.is_in_memory and not self._reviving.is_alive():
            self._reviving = threading.Thread(target=self._revive, daemon=True)
            self._reviving.start()

    @property
    def identity(self) -> str:
        """The same wherever its folder is moved."""
        return "the embedded Redis"

    def database_file(self, data_dir: Path, namespace: str) -> Path:
        """A file beside its own."""
        return self._folder / f"{namespace}.sqlite"

    def rewrite_log(self) -> None:
        """Have the append-only file written anew. The last user to leave sees that it has been."""
        if self.is_in_memory:
            return
        _write_if_possible(self._folder / "purged", "")
        with suppress(redis.RedisError), _client(self.url) as server:
            server.bgrewriteaof()

    def keep_a_copy(self) -> Path:
        """Copy the append-only file, unless an earlier try has. Gives the copy's folder."""
        copy = self._folder / "before-migration"
        if not copy.exists():
            partial = copy.with_suffix(".partial")
            shutil.rmtree(partial, ignore_errors=True)
            try:
                partial.mkdir()
                for file in self._folder.glob("appendonly*"):
                    if file.is_dir():
                        shutil.copytree(file, partial / file.name)
                    else:
                        shutil.copy(file, partial)
                partial.rename(copy)
            except OSError as error:
                raise NeedsRepair(f"Cannot copy the data in {self._folder}: {error}.") from None
        return copy

    def _revive(self) -> None:
        try:
            with _one_at_a_time(self._folder):
                if self._folder not in _joined:  # this process is ending, and may have stopped it
                    return
                if not _running(self._folder):
                    # It stops when a write fails, so on a full disk it would only stop again.
                    _check_room(self._folder)
                    _start(self._folder)
            self.problem = None
            log.warning("The embedded Redis had stopped, and was started again.")
        except RedraftError as error:
            self.problem = str(error)
            time.sleep(1)


def join(folder: Path) -> Embedded:
    """The folder's Redis, which is started if it is not running."""
    folder = folder.resolve()
    if folder not in _joined:
        with _one_at_a_time(folder):
            _write_if_possible(folder / ".gitignore", "*\n")
            users = (folder / "users.lock").open("w")
            fcntl.flock(users, fcntl.LOCK_SH)
            _joined[folder] = Embedded(_running(folder) or _start(folder), folder)
        atexit.register(_leave, folder, users, os.getpid())
    return _joined[folder]


def server_program() -> str | None:
    """From PATH, or from beside this Python, where `make` puts one."""
    path = os.pathsep.join([os.environ.get("PATH", ""), str(Path(sys.executable).parent)])
    return shutil.which("redis-server", path=path) or shutil.which("valkey-server", path=path)


@contextmanager
def _one_at_a_time(folder: Path) -> Iterator[None]:
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        with (folder / "start.lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            yield
    except OSError as error:
        raise RedraftError(
            f"Cannot keep the embedded Redis in {folder}: {error.strerror}. "
            "Put that right, or set REDRAFT_DATA_DIR or REDRAFT_REDIS_URL."
        ) from None


def _write_if_possible(path: Path, text: str) -> None:
    """A full disk must not stop an export of what the folder holds."""
    with suppress(OSError):
        path.write_text(text)


def _running(folder: Path) -> str | None:
    urls = [_socket_url(folder)]
    with suppress(FileNotFoundError, UnicodeError):
        urls.append((folder / "url").read_text())
    return next(filter(_answers, dict.fromkeys(urls)), None)


def _answers(url: str) -> bool:
    """Whether a server is there. It waits while that loads its data."""
    with suppress(ValueError), _client(url) as server:
        while True:
            try:
                return bool(server.ping())
            except redis.BusyLoadingError:
                time.sleep(0.05)
            except redis.ResponseError:  # it is there, but cannot save
                return True
            except redis.TimeoutError:  # a second server must not open the same files
                raise Unavailable(
                    f"The embedded Redis at {url} runs, but does not answer."
                ) from None
            except redis.RedisError:
                break
    return False


def _client(url: str) -> redis.Redis:
    return redis.Redis.from_url(url, protocol=2, socket_timeout=_START_SECONDS)


def _start(folder: Path) -> str:
    program = server_program()
    url = _start_real(program, folder) if program else _start_fake()
    _write_if_possible(folder / "url", url)
    return url


def _start_real(program: str, folder: Path) -> str:
    started = _start_server(program, folder)
    if not started and mend(program, folder):
        started = _start_server(program, folder)
    if started:
        return _socket_url(folder)
    _check_room(folder)
    raise NeedsRepair(f"The embedded Redis did not start. See {folder / 'redis.log'}.")


def _check_room(folder: Path) -> None:
    """Raises `NeedsRepair` if the disk is full. A write finds a quota too, which the free space does not show."""
    try:
        with tempfile.TemporaryFile(dir=folder) as file:
            file.write(bytes(_LEAST_FREE_BYTES))
    except OSError as error:
        raise NeedsRepair(
            f"The embedded Redis cannot write to its disk: {error.strerror}. Free some space for {folder}."
        ) from None


def _start_server(program: str, folder: Path) -> bool:
    options = {
        "port": 0,
        "unixsocket": _socket_path(folder),
        "unixsocketperm": 600,
        "dir": folder,
        "appendonly": "yes",
        "appendfsync": "always",
        # Left to itself, Redis can keep the first half of a script that was cut off.
        "aof-load-truncated": "no",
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
    deadline = time.monotonic() + _START_SECONDS
    while not _answers(_socket_url(folder)):
        if server.returncode is not None or time.monotonic() > deadline:
            server.kill()
            return False
        time.sleep(0.01)
    return True


def _socket_url(folder: Path) -> str:
    return f"unix://{quote(str(_socket_path(folder)))}"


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
        "No redis-server or valkey-server is on PATH, so this run uses a slow stand-in. "
        "Its results are kept all the same. Install Redis, or set REDRAFT_REDIS_URL."
    )
    server = TcpFakeServer(("127.0.0.1", 0))
    server.daemon_threads = True
    server.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    return f"redis://127.0.0.1:{server.server_address[1]}"


def _leave(folder: Path, users: IO[str], joined_by: int) -> None:
    if os.getpid() != joined_by:
        return
    url = _joined.pop(folder).url
    if not folder.exists():
        return
    with suppress(RedraftError, redis.RedisError), _one_at_a_time(folder), users:
        fcntl.flock(users, fcntl.LOCK_EX | fcntl.LOCK_NB)  # fails while anyone else uses it
        (folder / "url").unlink(missing_ok=True)
        if url.startswith("unix:"):
            with _client(url) as server:
                if (folder / "purged").exists():
                    _rewrite_and_wait(server)
                    (folder / "purged").unlink()
                server.shutdown()


def _rewrite_and_wait(server: redis.Redis) -> None:
    def wait() -> None:
        flags = ("aof_rewrite_in_progress", "aof_rewrite_scheduled")
        while any(map(cast(dict[str, int], server.info("persistence")).get, flags)):
            time.sleep(0.02)

    wait()  # one that is under way may have begun before the purge
    server.bgrewriteaof()
    wait()


def mend(program: str, folder: Path) -> bool:
    """Cut the file back to its last whole script, after saving a copy. False if it was not torn."""
    data = next((path for name in _DATA if (path := folder / name).exists()), None)
    if not data or _check(program, data):
        return False
    copy = folder / "damaged"
    shutil.rmtree(copy, ignore_errors=True)
    copy.mkdir()
    try:
        for file in data.parent.glob(_FILES):
            shutil.copy(file, copy)
    except OSError:
        shutil.rmtree(copy)
        raise
    if mended := _check(program, "--fix", data):
        log.warning(
            "The embedded Redis's data ended in a damaged part, which was cut off (%s bytes). "
            "Work in that part will run again. The damaged files are kept in %s.",
            f"{_size(copy) - _size(data.parent):,}",
            copy,
        )
    return mended


def _size(folder: Path) -> int:
    return sum(file.stat().st_size for file in folder.glob(_FILES))


def _check(program: str, *arguments: str | Path) -> bool:
    """Run the checker. Where it is not installed, the server acts as one under that name."""
    name = f"{Path(program).name.partition('-')[0]}-check-aof"
    checker = shutil.which(name, path=Path(program).parent) or program
    done = subprocess.run([name, *arguments], executable=checker, input=b"y\n", capture_output=True)
    return done.returncode == 0
