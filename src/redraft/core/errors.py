"""The errors that redraft raises at its callers."""

from __future__ import annotations

import importlib
from types import ModuleType
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from pydantic import ValidationError


class RedraftError(Exception):
    """Base class of every error that redraft raises on purpose."""


class Conflict(RedraftError):
    """The request does not fit the present state of the session or batch."""


class OtherJobFile(Conflict):
    """The key has a session that was submitted with the job file of this `name`."""

    name: str


class Superseded(Conflict):
    """A batch was stopped, purged or submitted again while this submit was loading it."""


class NotFound(RedraftError):
    """There is no such session, batch or schedule, or it has expired."""


class Forbidden(RedraftError):
    """A user's role or tenant does not allow the request."""


class InvalidInput(RedraftError, ValueError):
    """A value is malformed or over a limit. Nothing was changed."""


class BrokenChecks(InvalidInput):
    """A reviewer's edit breaks checks that they have not overruled. `faults` has each by its name."""

    def __init__(self, faults: dict[str, str]) -> None:
        super().__init__(faults)
        self.faults = faults

    def __str__(self) -> str:
        said = " ".join(dict.fromkeys(self.faults.values()))
        return f"The edit breaks {', '.join(self.faults)}. {said}"


class Unavailable(RedraftError):
    """Redis or the database is unreachable or full. Sending the same request again is safe."""


class NeedsRepair(Unavailable):
    """The embedded Redis cannot start or cannot save, so waiting for it will not help."""


def no_session(id: str) -> NotFound:
    """The error for an id that names no session."""
    return NotFound(f"There is no session {id}. It may have expired or been purged.")


def explain(error: ValidationError) -> str:
    """One line that names each bad field, without repeating its value."""
    problems = []
    for problem in error.errors(include_url=False, include_input=False)[:8]:
        field = ".".join(str(part) for part in problem["loc"])
        message = problem["msg"].removeprefix("Value error, ")
        problems.append(f"{field}: {message}" if field else message)
    return "; ".join(problems)


def import_extra(module: str, extra: str) -> ModuleType:
    """Import an optional dependency, or say how to install it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise RedraftError(
            f"This needs the '{extra}' extra ({error.name} is missing). "
            f"In a checkout of redraft, run: pip install '.[{extra}]'"
        ) from None
