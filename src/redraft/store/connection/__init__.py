"""Reaching Redis: its address, the shared connections, and the embedded server."""
