"""Budgets, each model's pace, outages and tenants."""
