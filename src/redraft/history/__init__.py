"""The history: every call, draft, score and decision, and what was spent."""
