"""The clients and their handles: a thin facade over the features."""
