import pytest


@pytest.fixture(params=["sqlite", "postgres"])
def new_database(request):
    """Here, each test with a harness or a deployment runs on both databases."""
    if request.param == "sqlite":
        return lambda: None
    return request.getfixturevalue("shared_postgres").new_database
