"""Starts a Python process for work that may have to be ended at a limit on memory or time."""

from __future__ import annotations

import os
import subprocess
import sys


def start_python(*arguments: str, stdin: int = subprocess.DEVNULL) -> subprocess.Popen[bytes]:
    """A process that imports from where this one does, and whose output is a pipe."""
    return subprocess.Popen(
        [sys.executable, "-P", *arguments],
        stdin=stdin,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        env=os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))},
    )
