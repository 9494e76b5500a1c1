import os
from pathlib import Path

import pytest
from hypothesis import settings

from tests.support.ranks import Ranks

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=50)
settings.load_profile("seeded")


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
