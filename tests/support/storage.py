"""Looks into both stores."""

from sqlalchemy import create_engine, text

from redraft.client.synchronous import wait_for
from redraft.storage.sql.tables import metadata


def on_store(client, action):
    """Gives `action(store)`, run on a blocking client's loop."""

    async def run():
        return await action(client._connection.store)

    return wait_for(run())


def hand_over(client):
    on_store(client, lambda store: store.sql.hand_over())


def query(client, statement, **values):
    """Rows from the client's database, read as an analyst would."""
    engine = create_engine(on_store(client, lambda store: store.sql.database()).url)
    with engine.connect() as db:
        rows = [*map(tuple, db.execute(text(statement), values))]
    engine.dispose()
    return rows


def everything_in(client):
    """All that its tables hold, as one text."""
    return str([query(client, f"SELECT * FROM {name}") for name in metadata.tables])


def kinds_of_keys(harness):
    return {key.split(":")[1] for key in harness.db.scan_iter(f"{harness.prefix}*", count=5000)}


def empty_redis(harness):
    """As FLUSHALL would, for a namespace on a Redis that other tests use too."""
    harness.db.delete(*harness.db.keys(f"{harness.prefix}*"))
