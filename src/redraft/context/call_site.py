"""Names the place in a job's code from which a method of `ctx` was called."""

from __future__ import annotations

from functools import lru_cache
from types import CodeType, FrameType

from redraft.session.identity import digest

_NOT_THE_JOB = ("redraft.", "asyncio.", "concurrent.")


def call_site(frame: FrameType | None) -> str:
    """A hash of the job's own frames from `frame` outwards: their code, and where each stands.

    It stays the same when a function only moves within its file, and changes when it is edited.
    """
    places = []
    while frame and not frame.f_globals.get("__name__", "").startswith(_NOT_THE_JOB):
        code = frame.f_code
        places.append(f"{_code_hash(code)}+{(frame.f_lineno or 0) - code.co_firstlineno}")
        frame = frame.f_back
    return digest(" ".join(places), 6)


@lru_cache(4096)
def _code_hash(code: CodeType) -> str:
    return digest(f"{code.co_code.hex()}{code.co_names}{[*map(_constant, code.co_consts)]}", 8)


def _constant(value: object) -> str:
    if isinstance(value, CodeType):
        return _code_hash(value)
    # The order of a set differs from one process to the next.
    return repr(sorted(map(repr, value)) if isinstance(value, frozenset) else value)
