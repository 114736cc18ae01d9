"""What a worker must know of the Celery that is installed, which may be the service's own and older."""

from __future__ import annotations

import sys
from importlib import metadata
from typing import NoReturn

from redraft.core.errors import RedraftError

_NEEDED = {"celery": "5.7.", "kombu": "5.7.", "greenlet": ""}
"""How each version starts. celery_internals.py relies on private parts of the first two."""


def can_use_celery() -> bool:
    """Whether the `celery` extra's packages are here. Without them, a worker does without Celery."""
    try:
        return all(metadata.version(name).startswith(start) for name, start in _NEEDED.items())
    except metadata.PackageNotFoundError:
        return False


class MissingCelery:
    """`app.celery` without the extra. It fails only when used, since an app's module may name it."""

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_"):  # a tool that looks through the module
            raise AttributeError(name)
        raise RedraftError(
            "This needs the 'celery' extra, which has Celery 5.7. In a checkout of redraft, run: "
            "pip install '.[celery]'. `redraft worker` also runs without it."
        )


def share_current_app() -> bool:
    """Make the service's own Celery app that of every thread, as its own worker would. False if it has none.

    An app is current only in the thread that made it, and jobs run in others.
    """
    state = sys.modules.get("celery._state")
    current = state._tls.current_app if state else None
    if current:
        current.set_default()
    return bool(current)
