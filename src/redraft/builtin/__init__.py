"""Ready-made jobs, checks and steps. They use only what a user's own job could use."""
