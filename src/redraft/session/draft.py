"""A draft as it is checkpointed, between being written and being assessed."""

from dataclasses import dataclass
from typing import Any

from pydantic import ConfigDict

from redraft.session.frozen import Frozen
from redraft.session.plan import Move
from redraft.session.score import Assessment


class Draft(Frozen):
    """What a generator wrote, as JSON values."""

    # NaN must reach the journal, which refuses it, and not turn into null on the way.
    model_config = ConfigDict(ser_json_inf_nan="constants")

    value: Any = None
    fault: str | None = None
    """Why it cannot pass, in words, when the reply was not usable."""
    flaw: str | None = None
    text: str | None = None
    """What there was of a reply that was not usable."""
    reply: str | None = None
    """The reply as it came, if something was removed from it."""
    model: str | None = None
    moves: tuple[Move, ...] = ()
    """Moves that the generator asked for. A replay skips the generator, so they are kept here."""


@dataclass(frozen=True, slots=True)
class Scored:
    """An assessed draft, ready to be recorded as an attempt."""

    json: str
    digest: str
    assessment: Assessment
    repeated: bool = False
    model: str | None = None
    moves: tuple[Move, ...] = ()
    flaw: str | None = None
    text: str | None = None
    reply: str | None = None
