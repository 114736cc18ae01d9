"""The worker: its intake loop, the graph of a run, the heartbeat, the supervisor and Celery."""
