import gc
import os
import sys
from pathlib import Path

import pytest
from hypothesis import settings

from d3ds.bench.browser import NO_CHROMIUM, chromium, find_chromium
from tests.support.ranks import Ranks

gc.set_threshold(100_000)  # saves a third of the time of imports
settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=50)
settings.load_profile("seeded")

_LAUNCHES = {size: Ranks(size) for size in (1, 2, 3, 4)}

# These share the launches of 3 and 4 ranks. The last two leave idle threads behind on them.
_ON_ONE_WORKER = (
    "tests/scheduler/",
    *(f"tests/train/test_{name}" for name in ("training", "resume", "methods")),
    "tests/backends/",
    "tests/integrations/",
)


def pytest_addoption(parser):
    parser.addoption(
        "--fast",
        action="store_true",
        help="only tests that start no ranks, browser or other Python, and need no model hub",
    )
    parser.addoption(
        "--variants",
        action="store_true",
        help="also further precisions, world sizes and settings of what the other tests cover",
    )


def _is_variant(item):
    parameters = item.callspec.params.values() if hasattr(item, "callspec") else ()
    is_of_an_engine = any(getattr(value, "is_variant", None) is True for value in parameters)
    return is_of_an_engine or bool(item.get_closest_marker("variant"))


def _is_heavy(item):
    return bool({"ranks", "browser"} & set(item.fixturenames) or item.get_closest_marker("slow"))


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    """Whichever worker is free takes the next file, heavy ones first, so that both end together."""
    if not config.getoption("variants"):
        config.hook.pytest_deselected(items=list(filter(_is_variant, items)))
        items[:] = [item for item in items if not _is_variant(item)]
    if config.getoption("fast"):
        config.hook.pytest_deselected(items=[item for item in items if _is_heavy(item)])
        items[:] = [item for item in items if not _is_heavy(item)]
    heavy_files = {item.path for item in items if _is_heavy(item)}
    places = {}
    for item in items:
        shared = [n for n, start in enumerate(_ON_ONE_WORKER) if item.nodeid.startswith(start)]
        if item.path not in heavy_files:
            places[item], group = (2, 0), item.path.stem
        elif shared:
            places[item], group = (0, shared[0]), "shared-ranks"
        else:
            places[item], group = (1, 0), item.path.stem
        item.add_marker(pytest.mark.xdist_group(group))
    items.sort(key=places.get)


@pytest.fixture(scope="session", autouse=True)
def _private_token_cache(tmp_path_factory):
    """Tests tokenise into their own cache, but share the user's downloaded models."""
    cache = Path(os.environ.get("XDG_CACHE_HOME", "~/.cache")).expanduser()
    os.environ.setdefault("HF_HOME", str(cache / "huggingface"))
    os.environ["XDG_CACHE_HOME"] = str(tmp_path_factory.mktemp("cache"))


def pytest_configure(config):
    if config.getoption("fast"):
        # As on a machine without the hub, where the tests that need it skip.
        os.environ.update(HF_HUB_OFFLINE="1", HF_HUB_CACHE=str(Path(__file__).parent / "no-hub"))
        sys.addaudithook(_skip_at_another_python)


def _skip_at_another_python(event, details):
    """No fixture tells of these tests, and each new process spends seconds on imports."""
    if event == "subprocess.Popen" and "PYTEST_CURRENT_TEST" in os.environ:
        program = Path(os.fsdecode(details[0]))
        if program.parent == Path(sys.executable).parent or program.name in ("sh", "bash"):
            pytest.skip(f"--fast: it starts {program.name}")


@pytest.fixture(scope="session")
def shared_data():
    folder = Path(__file__).resolve().parents[2] / "shared" / "data"
    if not folder.is_dir():
        pytest.skip("the real data (../shared/data) is absent")
    return folder


@pytest.fixture(scope="session")
def ranks():
    """`ranks[n]` is a launch of n ranks, started when it is first used."""
    yield _LAUNCHES
    for launch in _LAUNCHES.values():
        launch.stop()


@pytest.fixture(scope="module", autouse=True)
def _no_crowded_launches():
    yield
    for launch in _LAUNCHES.values():
        launch.stop_if_crowded()


@pytest.fixture(scope="module")
def browser():
    if find_chromium() is None:
        pytest.skip(NO_CHROMIUM)
    with chromium() as started:
        yield started


@pytest.fixture
def open_page(browser):
    """Opens a file, which must ask for nothing else and raise nothing.

    A page that is given a name leaves its picture in the folder that SCREENSHOTS names, if any.
    """
    screen, faults = {"width": 1200, "height": 720}, []
    context = browser.new_context(viewport=screen, offline=True, has_touch=True)

    def open_page(path, name=None, anchor=""):
        page = context.new_page()
        page.on("request", lambda sent: sent.url == path.as_uri() or faults.append(sent.url))
        for event in ("pageerror", "console", "dialog"):
            page.on(event, lambda fault: faults.append(fault))
        page.goto(path.as_uri() + anchor)
        if name and "SCREENSHOTS" in os.environ:
            page.screenshot(path=f"{os.environ['SCREENSHOTS']}/{name}.png", full_page=True)
        return page

    yield open_page
    context.close()
    assert not faults
