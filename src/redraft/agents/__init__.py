"""`ctx.run_agent`: pydantic-ai's agents, with checkpoints and budgets."""
