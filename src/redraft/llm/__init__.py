"""Calling a model: requests, providers, their errors and prices. Only providers.py imports pydantic-ai."""
