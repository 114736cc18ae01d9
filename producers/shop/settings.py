"""Postgres is found by libpq's own variables, such as PGHOST."""

import os

SECRET_KEY = os.environ["SHOP_SECRET_KEY"]
ALLOWED_HOSTS = ["127.0.0.1", "localhost"]
INSTALLED_APPS = ["producers.shop"]
ROOT_URLCONF = "producers.shop.urls"
DEFAULT_AUTO_FIELD = "django.db.models.BigAutoField"
DATABASES = {"default": {"ENGINE": "django.db.backends.postgresql", "NAME": "shop"}}
CELERY_BROKER_URL = os.environ["SHOP_BROKER_URL"]
