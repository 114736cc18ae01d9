"""What Redis's refusals mean: which ones will pass, and how to say the others to an operator."""

from __future__ import annotations

_PASSING = (
    *("OOM command not allowed", "when used memory > 'maxmemory'", "BUSY ", "MISCONF"),
    *("READONLY", "read only replica", "MASTERDOWN", "NOREPLICAS"),
)
_MEANINGS = {
    ("MISCONF",): "it cannot write to its disk. Free some space there",
    ("no permissions", "user executing the script can't", "acl failure in script"): (
        "its user lacks a right. `redraft doctor` lists what to grant"
    ),
    ("undeclared key", "without any input keys", "non local key", "not hash to the same slot"): (
        "it refuses scripts that name their own keys. Use a Redis or Valkey server with no cluster"
    ),
}


def will_pass(error: BaseException) -> bool:
    """Whether the same command may work later, with no change on our side."""
    return any(sign in str(error) for sign in _PASSING)


def explained(error: BaseException) -> str | None:
    """The cause and the cure, for an error that an operator can mend."""
    said = str(error).lower()
    for signs, meaning in _MEANINGS.items():
        if any(sign.lower() in said for sign in signs):
            return (
                f"{meaning} (Redis says: {str(error).partition(' script: ')[0].rstrip('.')[:200]})"
            )
    return None
