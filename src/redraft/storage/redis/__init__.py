"""Connections to Redis, and the scripts that move a session."""
