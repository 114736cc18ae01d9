"""Defining a job: `Job`, its flow, its scorers, and how the user's functions are called."""
