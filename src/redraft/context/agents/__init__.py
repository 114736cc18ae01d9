"""`ctx.run_agent`: a pydantic-ai agent whose requests and tool calls are checkpointed."""
