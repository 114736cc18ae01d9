"""The ready-made jobs and post steps. They use only what a user's job could."""
