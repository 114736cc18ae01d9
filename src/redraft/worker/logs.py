"""Log lines that carry their session's id and no secret, as text or as JSON."""

from __future__ import annotations

import json
import logging
from contextvars import ContextVar
from datetime import UTC, datetime
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from redraft.core.settings import Settings

current_run: ContextVar[Any] = ContextVar("current_run", default=None)
"""The `Run` of run.py, or None. It is also set for a job's own log calls, in its threads too."""


class _Formatter(logging.Formatter):
    def __init__(self, settings: Settings, inner: logging.Formatter | None = None) -> None:
        super().__init__("%(asctime)s %(levelname)s %(session)s%(message)s")
        self._settings, self._inner = settings, inner

    def format(self, record: logging.LogRecord) -> str:
        run, redact = current_run.get(), self._settings.redact
        if self._settings.log_format == "text":
            record.session = f"[{run.job} {run.lease.id}] " if run else ""
            if self._inner is None:
                return redact(super().format(record))
            return redact(f"{record.session}{self._inner.format(record)}")  # type: ignore[attr-defined]
        entry = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "logger": record.name,
            "message": redact(record.getMessage()),
        }
        if run:
            entry |= {"job": run.job, "session_id": run.lease.id}
        if record.exc_info:
            entry["exception"] = redact(self.formatException(record.exc_info))
        return json.dumps(entry)


def configure(settings: Settings, level: str) -> None:
    """Set up logging for `redraft worker`. At "info" each run gets a line."""
    handler = logging.StreamHandler()
    handler.setFormatter(_Formatter(settings))
    logging.basicConfig(level=level.upper(), handlers=[handler], force=True)
    if level != "debug":  # these would say the same again, or log each request's URL
        for chatty in ("celery", "kombu", "httpx2", "httpx"):
            logging.getLogger(chatty).setLevel(max(logging.WARNING, logging.root.level))
        # The store reports an outage of Redis in one line. Celery would add a traceback a second.
        logging.getLogger("celery.worker.consumer.consumer").setLevel(logging.CRITICAL)


def announce(message: str) -> None:
    """Log a line about the process itself, which is shown at any level."""
    logger = logging.getLogger("redraft.process")
    logger.setLevel(logging.INFO)
    logger.info("%s", message)


def hide_secrets(settings: Settings) -> None:
    """Under stock `celery worker`, wraps the formatters that Celery has set up."""
    for handler in logging.root.handlers:
        if not isinstance(handler.formatter, _Formatter):
            handler.setFormatter(_Formatter(settings, handler.formatter or logging.Formatter()))
