"""Mends an embedded Redis's append-only file, which a power cut or a full disk can leave torn."""

from __future__ import annotations

import logging
import shutil
import subprocess
from pathlib import Path

log = logging.getLogger("redraft.store")

_FILES = "appendonly.aof*"
_DATA = ("appendonlydir/appendonly.aof.manifest", "appendonly.aof")
"""As Redis 7 and later keep it, and as Redis 6 does."""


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
