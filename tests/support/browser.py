from contextlib import contextmanager

from playwright.sync_api import expect, sync_playwright

from tests.support.basics import program

expect.set_options(timeout=30_000)
_OFFLINE = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-quic",
    "--disable-sync",
]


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
