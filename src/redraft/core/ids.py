"""Session ids, fingerprints and checkpoint keys. Stored data depends on these, so they never change."""

import json
import os
from hashlib import blake2b

_CANONICAL = json.JSONEncoder(sort_keys=True, separators=(",", ":"))

ATTEMPT_SCOPE = "a/"
"""Starts the key of a checkpoint that is dropped when its attempt ends."""
SESSION_SCOPE = "s/"
"""Starts the key of a checkpoint that lasts until the wipe."""
MESSAGES_KEY = f"{SESSION_SCOPE}@messages"
PLANNED_KEY = f"{ATTEMPT_SCOPE}@planner"
"""The checkpoint of the planner's output, which a caller can fill with a plan of its own."""
DEFERRED = "@deferred"
"""Ends the key of the entry that follows a call through a provider's batch."""
SPARE = "@spare"
"""Ends the key of a deferred call from before a rerun, which is kept in case its request returns."""


def digest(text: str, size: int = 16) -> str:
    """A hash of `size` bytes, in hex."""
    return blake2b(text.encode(errors="surrogatepass"), digest_size=size).hexdigest()


def canonical(value: object) -> str:
    """A value as JSON that is the same whatever the order of an object's keys."""
    return _CANONICAL.encode(value)


def derived_id(*parts: str) -> str:
    """An id that is always the same for the same parts."""
    return digest(canonical(parts))


def row_id(batch: str, job: str, kind: str, name: str) -> str:
    """The session id of a batch's row.

    `kind` says what `name` is: the row's "key", its "content", or a "bad" row's content.
    """
    return digest(f"{batch}/{job}/{kind}/{name}")


def stage_id(row: str, job: str, label: str) -> str:
    """The session id of one stage of a pipeline's row. It starts with the row's own, up to the dot."""
    return f"{row}.{digest(f'{job}/{label}', 6)}"


def random_id(size: int = 16) -> str:
    """A new id of `size` bytes, in hex."""
    return os.urandom(size).hex()


def fingerprint(stored: str) -> str:
    """A hash of stored JSON that ignores the order of an object's keys."""
    return digest(canonical(json.loads(stored)) if stored[0] in "[{" else stored, 12)


def with_plain_numbers(stored: str) -> str:
    """Stored JSON with 20 in place of 20.0."""
    if ".0" not in stored:
        return stored

    def number(text: str) -> int | float:
        return int(text.removesuffix(".0")) if text.endswith(".0") else float(text)

    return canonical(json.loads(stored, parse_float=number))


def draft_key(candidate: int = 0) -> str:
    """The key of the checkpoint that holds a candidate's draft."""
    return f"{ATTEMPT_SCOPE}{candidate}/@draft"
