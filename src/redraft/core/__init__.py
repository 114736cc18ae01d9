"""A session's models and the pure rules on them. Nothing here does any I/O."""
