"""What a job's author touches: Job, Context, checks, the judge, model calls, built-in jobs."""
