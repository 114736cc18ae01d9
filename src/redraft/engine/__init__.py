"""What a job's code runs on: `ctx`, checkpoints, model calls and the steps of an attempt."""
