import pytest

from tests.support.shop import Shop


@pytest.fixture(params=["at hand", "by name"])
def shop(request, harness):
    return Shop(harness, request.param == "at hand")
