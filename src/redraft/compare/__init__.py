"""Comparing prompts and models on the same rows.

A comparison is a pipeline whose stages are its candidates, so it has one budget and keeps whole rows.
"""
