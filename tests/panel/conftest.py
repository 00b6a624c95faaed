import pytest
from playwright.sync_api import expect

from tests.support.browser import CHROMIUM, chromium

expect.set_options(timeout=60_000)


@pytest.fixture
def browser():
    """Not for longer than a test: Playwright keeps an event loop running in this thread."""
    if CHROMIUM is None:
        pytest.skip("needs chromium on PATH, or its path in CHROMIUM")
    with chromium() as launched:
        yield launched
