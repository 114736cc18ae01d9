"""The shop's own task, which its own Celery worker runs."""

from celery import shared_task
from django.db import DatabaseError
from django.db.models import F

from .models import Product


@shared_task(autoretry_for=[DatabaseError], max_retries=None, default_retry_delay=2)
def reindex(id: int) -> None:
    Product.objects.filter(id=id).update(indexed_text=F("text"))
