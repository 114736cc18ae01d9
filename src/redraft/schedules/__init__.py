"""Batches that run on a cron schedule."""
