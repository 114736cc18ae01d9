"""Keeps two runs of one batch on this machine apart."""

from __future__ import annotations

import fcntl
import os
import tempfile
from contextlib import AbstractContextManager
from pathlib import Path

from redraft.session.identity import digest

ANOTHER_RUN = "Another run of this batch is under way. Waiting for it to end."


class RunLock(AbstractContextManager["RunLock"]):
    """Two runs of one batch would share a queue, and each would stop the other's rows."""

    def __init__(self, address: str, batch: str) -> None:
        name = f"redraft-{os.getuid()}-{digest(address + batch, 8)}.lock"
        self._file = (Path(tempfile.gettempdir()) / name).open("a")

    def take(self, *, wait: bool = False) -> bool:
        """Says whether this run now has the lock."""
        try:
            fcntl.flock(self._file, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
        except BlockingIOError:
            return False
        return True

    def __exit__(self, *exception: object) -> None:
        self._file.close()
