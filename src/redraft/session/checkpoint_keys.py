"""The keys of the checkpoints in a session's journal."""

ATTEMPT_SCOPE = "a/"
"""Starts the key of a checkpoint that is dropped when its attempt ends."""
SESSION_SCOPE = "s/"
"""Starts the key of a checkpoint that lasts until the wipe."""
MESSAGES_KEY = f"{SESSION_SCOPE}@messages"
PLANNED_KEY = f"{ATTEMPT_SCOPE}@planner"
"""The checkpoint of the planner's output, which a caller can fill with a plan of its own."""


def draft_key(candidate: int = 0) -> str:
    """The key of the checkpoint that holds a candidate's draft."""
    return f"{ATTEMPT_SCOPE}{candidate}/@draft"
