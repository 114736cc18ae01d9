"""Models and rules. Nothing here talks to Redis or to a model."""
