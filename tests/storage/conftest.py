import pytest


@pytest.fixture(params=["sqlite", "postgres"])
def new_database(request):
    """Here, each test with a harness or a deployment runs on both databases."""
    if request.param == "sqlite":
        return lambda: None
    return request.getfixturevalue("shared_postgres").new_database


def pytest_collection_modifyitems(items):
    """The slowest files run on Postgres only under `make chaos`."""
    slow = ("test_stored_rows.py", "test_damage.py", "test_memory_limit.py")
    for item in items:
        if item.path.name in slow and "[postgres" in item.name:
            item.add_marker("long")
