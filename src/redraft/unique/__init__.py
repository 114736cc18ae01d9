"""The check `unique`, which holds a draft against the other rows of its batch."""
