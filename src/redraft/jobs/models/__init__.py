"""Model providers, their prices and their faults. Only providers.py imports pydantic-ai."""
