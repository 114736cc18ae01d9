"""What `ctx` does during a pass: checkpoints, model calls, metering, questions and plans."""
