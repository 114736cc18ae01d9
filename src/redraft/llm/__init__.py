"""Calling a model: requests, providers, their errors and prices."""
