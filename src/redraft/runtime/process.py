"""One worker process under `redraft worker`: a stock Celery worker with quiet defaults."""

from __future__ import annotations

import os
import socket
import sys
import threading
import warnings
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from celery import Celery, signals
from celery.exceptions import SecurityWarning

from redraft import telemetry
from redraft.errors import RedraftError
from redraft.runtime import logs
from redraft.runtime.supervisor import CANNOT_START, stop_with_parent

if TYPE_CHECKING:
    from redraft.settings import Settings


def work(celery: Celery, settings: Settings, queues: Sequence[str], log_level: str) -> None:
    """Run a worker until it is stopped, and exit with a code that its supervisor understands."""

    def set_up_logging(**details: Any) -> None:
        logs.configure(settings, log_level)

    stop_with_parent()
    telemetry.configure()  # a missing extra should stop the start, not crash it over and over
    signals.setup_logging.connect(set_up_logging, weak=False)
    warnings.simplefilter("ignore", SecurityWarning)  # about running as root, as containers do
    # Celery writes its shutdown notices here. Jobs still print through sys.stdout.
    sys.__stdout__ = open(os.devnull, "w")  # type: ignore[misc]  # noqa: SIM115
    celery.set_current()
    ready = threading.Event()
    signals.worker_ready.connect(lambda **details: ready.set(), weak=False)
    try:
        code = _run(celery, queues)
    except Exception as error:
        raise RedraftError(f"The worker cannot start: {type(error).__name__}: {error}") from None
    # Starting it again would fail again, so the supervisor must not.
    sys.exit(CANNOT_START if code and not ready.is_set() else code)


def _run(celery: Celery, queues: Sequence[str]) -> Any:
    worker = celery.Worker(
        hostname=f"redraft-{os.getpid()}@{socket.gethostname()}",
        queues=list(queues) or None,
        quiet=True,
        redirect_stdouts=False,
        without_mingle=True,
        without_gossip=True,
    )
    worker.start()
    return worker.exitcode
