import pytest

from tests.support.browser import browser_page


@pytest.fixture
def page():
    with browser_page() as page:
        yield page
    assert (page.errors, len(page.hosts)) == ([], 1)
