"""Writes a file so that it is whole or untouched, and a kill leaves nothing beside it."""

from __future__ import annotations

import fcntl
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

from redraft.errors import InvalidInput


@contextmanager
def replacing(path: Path) -> Iterator[IO[bytes]]:
    """A file with no name, whose content takes the place of `path` once it is complete."""
    path = path.resolve()
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryFile(dir=path.parent) as file:
            yield file
            file.seek(0)
            _put_in_place(file, path)
    except OSError as error:
        raise InvalidInput(f"Cannot write {path}: {error.strerror or error}.") from None


def _put_in_place(content: IO[bytes], path: Path) -> None:
    """The part has one name, so if a kill in this short time leaves it, the next export takes it over."""
    part = path.with_name(f".{path.name[:100]}.part")
    while True:
        with open(os.open(part, os.O_WRONLY | os.O_CREAT | os.O_NOFOLLOW, 0o666), "wb") as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            with suppress(FileNotFoundError):
                if os.path.samestat(
                    os.fstat(file.fileno()), part.stat()
                ):  # else another has used it
                    return _copy(content, file, part, path)


def _copy(content: IO[bytes], file: IO[bytes], part: Path, path: Path) -> None:
    try:
        file.truncate()
        shutil.copyfileobj(content, file)
        file.flush()
        os.fsync(file.fileno())
        if path.exists():
            shutil.copymode(path, part)
        part.replace(path)
    except BaseException:
        part.unlink(missing_ok=True)
        raise
