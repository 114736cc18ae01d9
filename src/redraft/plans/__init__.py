"""Sessions that write several things in turn."""
