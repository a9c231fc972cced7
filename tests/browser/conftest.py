import pytest
from playwright.sync_api import expect

from tests.support import browser

expect.set_options(timeout=120_000)


@pytest.fixture
def page(server):
    if browser.find_chromium() is None:
        pytest.skip("Chromium is not installed")
    with browser.opened(server.url) as page:
        page.errors, requests = [], []
        page.on("console", lambda line: line.type == "error" and page.errors.append(line.text))
        page.on("pageerror", lambda error: page.errors.append(str(error)))
        page.on("request", lambda request: requests.append(request.url))
        yield page
    assert [
        url for url in requests if not url.startswith(("http://127.0.0.1:", "data:", "blob:"))
    ] == []
