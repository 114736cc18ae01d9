"""Where sessions are kept: in Redis while a worker will move them, and in SQL when they are at rest."""
