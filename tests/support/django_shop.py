"""The Django service in producers/shop/, as real processes on a real Postgres."""

import shutil
import sys

import psycopg

from tests.support.basics import ROOT, free_port, listening, until


class DjangoShop:
    """It runs from a copy in the deployment's folder, which a test may edit."""

    def __init__(self, fleet, postgres):
        self.fleet, self.postgres, self.port = fleet, postgres, free_port()
        self.code = fleet.folder / "producers/shop"
        shutil.copytree(ROOT / "producers/shop", self.code)
        (self.code.parent / "__init__.py").touch()
        with psycopg.connect(postgres.url, autocommit=True) as db:
            db.execute("CREATE DATABASE shop")
        fleet.env |= {
            "PYTHONPATH": f"{fleet.folder}:{ROOT}",
            "PYTHONDONTWRITEBYTECODE": "1",
            "DJANGO_SETTINGS_MODULE": "producers.shop.settings",
            "PGHOST": "127.0.0.1",
            "PGPORT": str(postgres.port),
            "PGUSER": "redraft",
            "SHOP_SECRET_KEY": "test",
            "SHOP_BROKER_URL": fleet.url,
        }
        fleet.set(app="producers.shop.jobs:app", webhook_secret="between-us")
        fleet.set(webhook_url=f"http://127.0.0.1:{self.port}/texts")
        self.manage("migrate", "--run-syncdb")
        self.shell("for name in ('acme', 'globex'): Customer.objects.create(name=name)")

    def manage(self, *arguments):
        return self.fleet.run(sys.executable, "-m", "django", *arguments)

    def shell(self, code):
        return self.manage("shell", "-v", "0", "-c", code)

    def web(self):
        command = ["runserver", "--noreload", f"127.0.0.1:{self.port}"]
        process = self.fleet.start(sys.executable, "-m", "django", *command)
        until(lambda: listening(self.port))
        return process

    def celery(self):
        command = ["worker", "--pool", "solo", "--without-mingle"]
        return self.fleet.start(sys.executable, "-m", "celery", "-A", "producers.shop", *command)

    def query(self, sql):
        with psycopg.connect(self.postgres.url, dbname="shop", autocommit=True) as db:
            return db.execute(sql).fetchall()

    def connections(self):
        others = "datname = 'shop' AND pid != pg_backend_pid()"
        return self.query(f"SELECT count(*) FROM pg_stat_activity WHERE {others}")[0][0]
