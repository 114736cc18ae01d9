"""Rows in and out of files and frames."""
