"""Has each process of the shop submit a product when it is saved."""

from importlib import import_module

from django.apps import AppConfig


class Shop(AppConfig):
    name = "producers.shop"

    def ready(self) -> None:
        import_module(f"{self.name}.jobs")
