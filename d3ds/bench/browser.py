"""A headless Chromium, in which the benchmark and the tests open reports."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

NO_CHROMIUM = "there is no Chromium on PATH, or in the variable CHROMIUM"
_QUIET = ["--disable-gpu", "--disable-background-networking", "--disable-component-update"]


def find_chromium() -> str | None:
    names = (os.environ.get("CHROMIUM", "chromium"), "chromium-browser", "google-chrome")
    return next(filter(None, map(shutil.which, names)), None)


@contextmanager
def chromium() -> Iterator[Any]:
    """Start the browser that `find_chromium` finds, and yield Playwright's handle on it."""
    from playwright.sync_api import sync_playwright

    with sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=find_chromium(), args=_QUIET)
