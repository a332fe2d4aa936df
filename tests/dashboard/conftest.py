import pytest

from support.browser import chromium


# Not for the session: while Playwright is open, its event loop keeps async tests from running.
@pytest.fixture(scope="module")
def browser():
    with chromium() as opened:
        yield opened
