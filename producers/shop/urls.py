"""The shop's one route."""

from django.urls import path

from .jobs import receive

urlpatterns = [path("texts", receive)]
