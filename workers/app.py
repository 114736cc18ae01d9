"""The App. To add a job, write its file and name it here."""

from importlib import import_module

from redraft import App

app = App()
celery = app.celery

for module in ("describe", "post_review", "tutor", "answer", "release_note", "panel", "handbook"):
    import_module(f"workers.{module}")
