"""The worker: Celery's app, pool and task, the event loop, and the duties that run beside it."""
