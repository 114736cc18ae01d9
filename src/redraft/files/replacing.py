"""Writes a file so that it is whole or untouched, and no one's changes to the old one are lost.

A file that redraft writes carries a checksum of its content in the microseconds of its modification
time. That tells a file which someone has saved since, with no record kept anywhere else.
"""

from __future__ import annotations

import fcntl
import hashlib
import logging
import os
import shutil
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

from redraft.core.errors import InvalidInput

log = logging.getLogger(__name__)


@contextmanager
def replacing(path: Path) -> Iterator[IO[bytes]]:
    """A file with no name, whose content takes the place of `path` once it is complete."""
    path = path.resolve()
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryFile(dir=path.parent) as file:
            yield file
            _put_in_place(file, path)
    except OSError as error:
        raise InvalidInput(f"Cannot write {path}: {error.strerror or error}.") from None


def _put_in_place(content: IO[bytes], path: Path) -> None:
    """The part has one name, so if a kill in this short time leaves it, the next export takes it over."""
    part = path.with_name(f".{path.name[:100]}.part")
    while True:
        with open(os.open(part, os.O_WRONLY | os.O_CREAT | os.O_NOFOLLOW, 0o666), "wb") as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            # While this waited for the lock, another export may have renamed the part. Or someone
            # may move the old file away in the middle of the copy. Either way, it starts again.
            with suppress(FileNotFoundError):
                if os.path.samestat(os.fstat(file.fileno()), part.stat()):
                    return _copy(content, file, part, path)


def _copy(content: IO[bytes], file: IO[bytes], part: Path, path: Path) -> None:
    try:
        file.truncate()
        content.seek(0)
        shutil.copyfileobj(content, file)
        file.flush()
        os.fsync(file.fileno())
        if path.exists():
            shutil.copymode(path, part)
            _keep_if_changed(path, part)
        saved = (int(time.time()) - 1) * 10**9 + _checksum_in_nanos(_digest(part))
        with suppress(OSError):  # without it, the next export keeps a copy that it need not
            os.utime(part, ns=(saved, saved))
        part.replace(path)
    except BaseException:
        part.unlink(missing_ok=True)
        raise


def _keep_if_changed(path: Path, new: Path) -> None:
    digest, saved = _digest(path), path.stat()
    is_ours = saved.st_mtime_ns % 10**9 == _checksum_in_nanos(digest)
    if is_ours or not saved.st_size or digest == _digest(new):
        return
    copy = path.with_name(f"{path.stem[:100]}.changed-{digest[:8]}{path.suffix}")
    while copy.exists() and _digest(copy) != digest:  # someone has worked on in an earlier copy
        copy = copy.with_stem(f"{copy.stem}-2")
    shutil.copy2(path, copy)
    log.warning("%s is not as redraft last wrote it, so a copy of it is kept as %s.", path, copy)


def _digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _checksum_in_nanos(digest: str) -> int:
    return int(digest, 16) % 10**6 * 1000
