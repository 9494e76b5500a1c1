"""Runs that release 0.1.0 began go on as they would have.

Each has a checkpoint inside a window, and a store that is at least one window further. A commit's
line holds timings, so a line that stays the same shows that its plan was used and not made again.
"""

import contextlib
import shutil

import pytest

from tests.released import cases
from tests.released.recording import FOLDER, recorded
from tests.support.runs import metrics_of, train_on_rank


@pytest.mark.parametrize("start", [cases.SAVED_AT, 0], ids=["from its state", "from the start"])
@pytest.mark.parametrize("name", cases.STOPPED_LOOPS)
def test_a_stopped_loop_goes_on_with_its_stored_plans(name, start, tmp_path):
    shutil.unpack_archive(FOLDER / "loops.zip", tmp_path)
    expected, store = recorded("loops")[name], tmp_path / name / "store.zarr"
    assert cases.ledger(store) == expected["ledger"][: cases.KILLED_AT]
    stored = cases.commit_lines(store)
    assert 1 < len(stored) < len(expected["bases"])

    loop = cases.Loop(name, store, expected["seed"])
    if start:
        loop.load(tmp_path / name / "state.pt")
    loop.train()

    assert cases.ledger(store) == expected["ledger"]
    assert loop.losses == pytest.approx(expected["losses"][start:], rel=1e-4)
    assert cases.commit_lines(store)[: len(stored)] == stored
    assert cases.bases(store) == expected["bases"]
    cases.command("store", "verify", store)


@pytest.mark.parametrize("name", cases.STOPPED_LOOPS)
def test_without_a_store_its_state_alone_keeps_the_order(name, tmp_path):
    shutil.unpack_archive(FOLDER / "loops.zip", tmp_path)
    expected = recorded("loops")[name]
    loop = cases.Loop(name, None, expected["seed"]).load(tmp_path / name / "state.pt").train()
    assert loop.losses == pytest.approx(expected["losses"][cases.SAVED_AT :], rel=1e-4)


def train_in(folder):
    with contextlib.chdir(folder):
        return train_on_rank(folder / "config.yaml")


@pytest.mark.parametrize(
    ("name", "size", "checkpoint"),
    [
        ("zero3-d3", 2, 4),
        ("zero3-d3", 1, 4),
        ("balanced-mixture", 1, 6),
        ("staged-conversations", 1, 5),
    ],
)
def test_a_killed_run_goes_on_with_its_stored_plans(name, size, checkpoint, ranks, tmp_path):
    shutil.unpack_archive(FOLDER / f"{name}.zip", tmp_path)
    expected, run = recorded("runs")[name], tmp_path / "run"
    store = run / "sketches.zarr" / expected["stage"]
    trained, stored = cases.ledger(run), cases.commit_lines(store)
    assert len(trained) > checkpoint
    assert trained == expected["ledger"][: len(trained)]
    assert 1 < len(stored) < len(expected["bases"])

    log = ranks[size].first(train_in, tmp_path)

    assert f"after step {checkpoint}" in log
    assert cases.ledger(run) == expected["ledger"], log
    tokens, losses = zip(*expected["metrics"], strict=True)
    assert [line["tokens"] for line in metrics_of(run)] == list(tokens)
    assert [line["loss"] for line in metrics_of(run)] == pytest.approx(losses, rel=1e-4)
    assert cases.commit_lines(store)[: len(stored)] == stored
    # Only this stage's: the next one's hash the weights it starts from, and so their rounding.
    assert cases.bases(store) == expected["bases"]
    cases.command("store", "verify", run)
