import gc
import os
import shutil
from pathlib import Path

import pytest
from hypothesis import settings

from tests.support.ranks import Ranks

gc.set_threshold(100_000)  # saves a third of the time of imports
settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=50)
settings.load_profile("seeded")

_SECOND_LANE = ("tests/scheduler/", "tests/integrations/")
_SECOND_LANE += tuple(f"tests/train/test_{name}" for name in ("training", "resume", "methods"))


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Two lanes of like length. The second has the tests that share the larger launches."""
    items.sort(key=lambda item: "/integrations/" in item.nodeid)  # they leave idle threads behind
    for item in items:
        item.add_marker(pytest.mark.xdist_group(str(item.nodeid.startswith(_SECOND_LANE))))


@pytest.fixture(scope="session", autouse=True)
def _private_token_cache(tmp_path_factory):
    """Tests tokenise into their own cache, but share the user's downloaded models."""
    cache = Path(os.environ.get("XDG_CACHE_HOME", "~/.cache")).expanduser()
    os.environ.setdefault("HF_HOME", str(cache / "huggingface"))
    os.environ["XDG_CACHE_HOME"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session")
def shared_data():
    folder = Path(__file__).resolve().parents[2] / "shared" / "data"
    if not folder.is_dir():
        pytest.skip("the real data (../shared/data) is absent")
    return folder


@pytest.fixture(scope="session")
def ranks():
    """`ranks[n]` is a launch of n ranks, started when it is first used."""
    launches = {size: Ranks(size) for size in (1, 2, 3, 4)}
    yield launches
    for launch in launches.values():
        launch.stop()


@pytest.fixture(scope="module")
def browser():
    names = (os.environ.get("CHROMIUM", "chromium"), "chromium-browser", "google-chrome")
    program = next(filter(None, map(shutil.which, names)), None)
    if program is None:
        pytest.skip("there is no Chromium on PATH, or in the variable CHROMIUM")
    from playwright.sync_api import sync_playwright

    quiet = ["--disable-gpu", "--disable-background-networking", "--disable-component-update"]
    with sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=program, args=quiet)


@pytest.fixture
def open_page(browser):
    """Opens a file, which must ask for nothing else and raise nothing.

    A page that is given a name leaves its picture in the folder that SCREENSHOTS names, if any.
    """
    context, faults = browser.new_context(viewport={"width": 1200, "height": 720}, offline=True), []

    def open_page(path, name=None):
        page = context.new_page()
        page.on("request", lambda sent: sent.url == path.as_uri() or faults.append(sent.url))
        for event in ("pageerror", "console", "dialog"):
            page.on(event, lambda fault: faults.append(fault))
        page.goto(path.as_uri())
        if name and "SCREENSHOTS" in os.environ:
            page.screenshot(path=f"{os.environ['SCREENSHOTS']}/{name}.png", full_page=True)
        return page

    yield open_page
    context.close()
    assert not faults
