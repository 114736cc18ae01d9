import pytest

from redraft import Client
from tests.support import listings


@pytest.fixture
def shop(harness):
    harness.include(listings.blurb, listings.listing, listings.shipment)
    return harness


@pytest.fixture
def without_code(shop):
    """A client that has only what the workers have said of the jobs."""
    with Client(settings=shop.settings) as client:
        yield client


@pytest.fixture
def run(shop):
    """Runs rows as the batch "b", and gives their results by key."""

    def run(job, rows, **options):
        batch = shop.client.submit_batch(job, rows, name="b", **options)
        shop.drain()
        return {each.key: each for each in batch.results()}

    yield run
    if shop.client.batches():
        shop.client.batch("b").purge(force=True)
