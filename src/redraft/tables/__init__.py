"""Rows in and out: reading files, filling templates, fitting cells to types, and exports."""
