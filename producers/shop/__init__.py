"""A small Django service with a Celery app of its own. jobs.py is all that it needs for redraft."""

from celery import Celery

celery = Celery("shop")
celery.config_from_object("django.conf:settings", namespace="CELERY")
celery.autodiscover_tasks()
