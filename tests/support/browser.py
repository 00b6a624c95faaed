"""A real Chromium, driven by Playwright."""

import os
import shutil
from contextlib import contextmanager

from playwright.sync_api import sync_playwright

NAMES = os.environ.get("CHROMIUM", "chromium"), "chromium-browser", "google-chrome"
CHROMIUM = next(filter(None, map(shutil.which, NAMES)), None)
QUIET = ["--disable-gpu", "--disable-quic", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.*"]


@contextmanager
def chromium():
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=CHROMIUM, args=QUIET)
        try:
            yield browser
        finally:
            browser.close()


def new_page(browser, width=1366, height=768, **options):
    """A page with no cookies, and the list to which its console's errors are added."""
    page = browser.new_context(viewport={"width": width, "height": height}, **options).new_page()
    errors = []
    page.on("pageerror", lambda error: errors.append(str(error)))
    page.on(
        "console",
        lambda said: said.type == "error" and errors.append(f"{said.text} {said.location['url']}"),
    )
    return page, errors
