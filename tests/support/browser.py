"""A page in the system's Chromium."""

import contextlib
import shutil

from playwright.sync_api import sync_playwright


def find_chromium():
    return next(filter(None, map(shutil.which, ["chromium", "google-chrome"])), None)


@contextlib.contextmanager
def opened(url):
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=find_chromium())
        permissions = ["clipboard-read", "clipboard-write"]
        yield browser.new_context(base_url=url, permissions=permissions).new_page()
        browser.close()
