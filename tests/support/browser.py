import os
from contextlib import contextmanager

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.support.basics import ROOT, program

expect.set_options(timeout=30_000)
_OFFLINE = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-quic",
    "--disable-sync",
]
_AXE = ROOT / ".venv-axe/node_modules/axe-core/axe.min.js"


@contextmanager
def browser_page():
    """A page in headless Chromium. Its `errors` and `hosts` record what went wrong and whom it called."""
    path = program("chromium", "chromium-browser", "google-chrome")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=path, args=_OFFLINE)
        page = browser.new_context(viewport={"width": 1200, "height": 800}).new_page()
        page.errors, page.hosts = [], set()
        page.on("pageerror", lambda error: page.errors.append(str(error)))
        page.on(
            "console",
            lambda line: "Content Security Policy" in line.text and page.errors.append(line.text),
        )
        page.on("request", lambda request: page.hosts.add(request.url.split("/")[2]))
        yield page
        browser.close()


def accessibility_faults(page):
    """What axe finds on the page as it is. `.ci/run` installs it."""
    if not _AXE.exists():
        (pytest.fail if os.environ.get("CI") else pytest.skip)("axe-core is not installed")
    page.evaluate(_AXE.read_text())
    found = page.evaluate("axe.run()")["violations"]
    return [(each["id"], node["html"][:150]) for each in found for node in each["nodes"]]


def click(page, target, then):
    with page.expect_navigation():
        page.click(target)
    expect(page.locator("main")).to_contain_text(then)
