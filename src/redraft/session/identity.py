"""Session ids and fingerprints. Stored data depends on these, so they never change."""

import json
import os
from hashlib import blake2b

_CANONICAL = json.JSONEncoder(sort_keys=True, separators=(",", ":"))


def digest(text: str, size: int = 16) -> str:
    """A hash of `size` bytes, in hex."""
    return blake2b(text.encode(errors="surrogatepass"), digest_size=size).hexdigest()


def derived_id(*parts: str) -> str:
    """An id that is always the same for the same parts."""
    return digest(_CANONICAL.encode(parts))


def row_id(batch: str, job: str, kind: str, name: str) -> str:
    """The session id of a batch's row.

    `kind` says what `name` is: the row's "key", its "content", or a "bad" row's content.
    """
    return digest(f"{batch}/{job}/{kind}/{name}")


def random_id(size: int = 16) -> str:
    """A new id of `size` bytes, in hex."""
    return os.urandom(size).hex()


def fingerprint(stored: str) -> str:
    """A hash of stored JSON that ignores the order of an object's keys."""
    return digest(_CANONICAL.encode(json.loads(stored)) if stored[0] in "[{" else stored, 12)
