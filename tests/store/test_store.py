import json
import os
import shutil
import warnings
from pathlib import Path

import numpy as np
import pytest
import zarr

from d3ds.errors import D3dsError
from d3ds.store.contents import damage, ledger
from d3ds.store.log import LINE_BYTES, Commit, DamageError
from d3ds.store.reader import FORMAT_VERSION, Store
from d3ds.store.writer import StoreWriter
from d3ds.window import SKETCHES, ArraySpec
from tests.support.loops import Loop, numbered
from tests.support.runs import cli, snapshot

IDENTITY = {"window": 3, "sketch_dim": 5, "batch_size": 2, "seed": 0}
SPECS = {"gradient": SKETCHES, "advantage": ArraySpec(("steps", "steps"))}
VERSION_1 = Path(__file__).with_name("version-1.zarr")


def arrays_of(window, length=3):
    rng = np.random.default_rng(window)
    return {
        "samples": 6 * window + np.arange(2 * length).reshape(length, 2),
        "order": rng.permutation(length),
        "gradient": rng.normal(size=(length, 5)).astype(np.float32),
        "advantage": rng.normal(size=(length, length)).astype(np.float32),
    }


def append(writer, window, length=3):
    commit = Commit(window, 3 * window, length, f"basis {window}", {}, [], None, {"probe": 1.0})
    writer.append(commit, arrays_of(window, length), SPECS)


def write_store(root, windows=4, keep=None):
    writer = StoreWriter(root, IDENTITY, keep)
    writer.reserve(windows)
    for window in range(windows):
        append(writer, window)
    writer.record_trained(3 * windows - 1)
    writer.close()
    return root


@pytest.fixture
def root(tmp_path):
    return write_store(tmp_path / "sketches.zarr")


def test_plain_zarr_reads_it_and_a_short_window_is_padded(root):
    append(StoreWriter(root, IDENTITY, None), 4, length=2)
    with warnings.catch_warnings(action="error"):
        arrays = dict(zarr.open_group(root, mode="r").arrays())
    for name, value in arrays_of(2).items():
        np.testing.assert_equal(arrays[name][2], value)
    assert arrays["gradient"].shape == (5, 3, 5)
    assert arrays["order"][4, 2] == -1
    assert np.isnan(arrays["gradient"][4, 2]).all()
    store = Store(root)
    np.testing.assert_equal(store.read(store.commit(4), "advantage"), arrays_of(4, 2)["advantage"])


def test_the_ledger_ends_at_the_last_trained_step(root):
    assert list(ledger(root.parent)) == [
        {"step": step + 1, "samples": [2 * step, 2 * step + 1]} for step in range(11)
    ]
    info = json.loads(cli("store", "info", root))
    assert (info["windows"], info["planned_steps"], info["trained_steps"]) == (4, 12, 11)


def flip(path, place):
    content = bytearray(path.read_bytes())
    content[place] ^= 1
    path.write_bytes(content)


@pytest.mark.parametrize(
    ("harm", "words"),
    [
        (Path.unlink, "is missing"),
        (lambda chunk: os.truncate(chunk, 20), "truncated or corrupt"),
        (lambda chunk: os.truncate(chunk, 0), "truncated or corrupt"),
        (lambda chunk: flip(chunk, 30), "truncated or corrupt"),
        (lambda chunk: shutil.copy(chunk.with_name("c.1.0.0"), chunk), "other data"),
    ],
    ids=["missing", "truncated", "emptied", "flipped", "swapped"],
)
def test_a_damaged_chunk_is_reported_by_window_and_never_read(root, harm, words):
    harm(root / "gradient" / "c.2.0.0")
    store = Store(root)
    [message] = damage(store)
    assert message.startswith("window 2: ")
    with pytest.raises(DamageError, match=words):
        store.read(store.commit(2), "gradient")
    with pytest.raises(D3dsError, match="damaged in 1 place"):
        cli("store", "verify", root)


def test_any_flipped_bit_of_a_log_line_is_found(root):
    log = root / "log" / "commits.jsonl"
    for place in [*range(LINE_BYTES, LINE_BYTES + 300), 2 * LINE_BYTES - 1]:
        flip(log, place)
        with pytest.raises(DamageError, match="window 1"):
            Store(root).commit(1)
        flip(log, place)


def test_lost_log_lines_are_found(root):
    os.truncate(root / "log" / "commits.jsonl", 2 * LINE_BYTES + 10)
    assert "ends at step 6, but 11 steps were trained" in next(damage(Store(root)))


@pytest.mark.parametrize("is_new", [True, False], ids=["creating", "replacing"])
def test_death_at_any_flush_leaves_a_whole_store(tmp_path, monkeypatch, is_new):
    for fatal_flush in range(1, 99):
        root, flushes = tmp_path / str(fatal_flush), []
        if not is_new:
            write_store(root)

        def flush(descriptor, flushes=flushes, fatal_flush=fatal_flush):
            flushes.append(descriptor)
            if len(flushes) == fatal_flush:
                os._exit(9)

        monkeypatch.setattr(os, "fsync", flush)
        with warnings.catch_warnings(action="ignore"):  # of forking with threads
            child = os.fork()
        if not child:
            try:
                writer = StoreWriter(root, IDENTITY, None)
                writer.record_trained(0)
                append(writer, 0, length=2)
                os._exit(0)
            finally:
                os._exit(1)
        code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        monkeypatch.setattr(os, "fsync", lambda descriptor: None)
        writer = StoreWriter(root, IDENTITY, None)
        assert not list(damage(writer))
        append(writer, 0)
        assert (len(writer.log), list(damage(writer))) == (1, [])
        if code != 9:
            break
    assert (code, fatal_flush > 8) == (0, True)


def test_a_torn_line_commits_nothing_and_is_overwritten(root):
    with (root / "log" / "commits.jsonl").open("ab") as log:
        log.write(b'{"window":4,"fir')
    writer = StoreWriter(root, IDENTITY, None)
    assert len(writer.log) == 4
    append(writer, 4)
    assert (len(writer.log), list(damage(writer))) == (5, [])


def test_replacing_a_window_removes_the_later_ones(root):
    append(StoreWriter(root, IDENTITY, None), 1)
    assert (zarr.open_group(root, mode="r")["order"][2:] == -1).all()


def test_retention_removes_old_sketches_only(tmp_path):
    store = Store(write_store(tmp_path, windows=6, keep=2))
    assert sorted(path.name for path in tmp_path.glob("gradient/c.*")) == ["c.4.0.0", "c.5.0.0"]
    assert not list(damage(store))
    assert len(list(ledger(tmp_path))) == 17
    assert sorted(json.loads(cli("solve", tmp_path, "--window", 0))["order"]) == [0, 1, 2]
    with pytest.raises(D3dsError, match="keep_sketches has removed"):
        store.read(store.commit(3), "gradient")


def test_refusals_change_nothing(root, tmp_path):
    before, writer = snapshot(tmp_path), StoreWriter(root, IDENTITY, None)
    with pytest.raises(D3dsError, match="being written by another run"):
        StoreWriter(root, IDENTITY, None)
    writer.close()
    with pytest.raises(D3dsError, match="is not a sketch store"):
        StoreWriter(tmp_path, IDENTITY, None)
    assert snapshot(tmp_path) == before


def test_another_runs_store_is_refused_and_left_alone(tmp_path):
    Loop(numbered(20), store=tmp_path, policy="shuffle").train()
    before = snapshot(tmp_path)
    with pytest.raises(D3dsError, match=r"seed has changed \(from 0 to 1\)"):
        Loop(numbered(20), store=tmp_path, policy="shuffle", seed=1)
    assert snapshot(tmp_path) == before


def test_a_store_of_version_1_opens_whole():
    assert cli("store", "verify", VERSION_1) == "3 windows verified\n"
    assert [entry["samples"] for entry in ledger(VERSION_1)] == [
        [17, 19, 10, 5, 0, 2],
        [3, 1, 20, 8, 22, 13],
        [12, 18, 4, 14, 15, 11],
        [7, 9, 21, 16, 6, 18],
        [2, 20, 19, 8, 12, 0],
        [10, 4, 13, 14, 6, 16],
        [21, 17, 3, 1, 9, 5],
    ]
    assert json.loads(cli("solve", VERSION_1, "--window", 0))["order"] == [1, 0, 2]


def test_a_window_may_span_chunks_and_outgrow_its_array(tmp_path, monkeypatch):
    monkeypatch.setattr("d3ds.store.arrays._LARGEST_CHUNK", 24)
    writer = StoreWriter(tmp_path, IDENTITY, None)
    values = [np.random.default_rng(0).random(shape) for shape in [(2, 5), (3, 9), (1, 1), (3, 0)]]
    ids = {"samples": np.zeros((3, 2), np.int64)}
    for window, value in enumerate(values):
        writer.append(
            Commit(window, 3 * window, 3, "", {}, [], None, {}), ids | {"found": value}, {}
        )
    store, plain = Store(tmp_path), zarr.open_group(tmp_path, mode="r")["found"]
    for window, value in enumerate(values):
        np.testing.assert_equal(store.read(store.commit(window), "found"), value)
        np.testing.assert_equal(plain[window][tuple(map(slice, value.shape))], value)
    shutil.copy(tmp_path / "found" / "c.1.0.0", tmp_path / "found" / "c.1.0.1")
    assert "other data" in next(damage(store))
    writer.append(Commit(1, 3, 3, "", {}, [], None, {}), ids | {"found": values[2]}, {})
    assert np.isfinite(plain[1:]).sum() == 1


def test_a_store_of_version_1_takes_new_windows_and_keeps_its_old_ones(tmp_path):
    root = shutil.copytree(VERSION_1, tmp_path / "store")
    writer, before = StoreWriter(root, {}, None), list(ledger(root))
    arrays = {
        "samples": writer.read(writer.commit(0), "samples"),
        "gradient": np.ones((3, 9), "f4"),
    }
    writer.append(Commit(3, 7, 3, "", {}, [], None, {}), arrays, SPECS)
    store = Store(root)
    assert (store.attributes["format_version"], list(damage(store))) == (FORMAT_VERSION, [])
    assert [store.read(store.commit(n), "gradient").shape for n in (0, 3)] == [(3, 8), (3, 9)]
    assert list(ledger(root)) == before


def append_long(writer, window):
    """With more names than a line of the log holds."""
    many = {f"finding_{n}": np.full(2, window + n) for n in range(50)}
    commit = Commit(window, 3 * window, 3, "", {}, list(many), "é" * 999, {"probe": 2.0})
    writer.append(commit, arrays_of(window) | many, SPECS)


def test_a_commit_of_any_length_is_kept_replaced_and_set_aside(root, tmp_path):
    writer = StoreWriter(root, IDENTITY, None)
    for window in (4, 5, 5):
        append_long(writer, window)
    append(writer, 6)
    store = Store(root)
    assert (len(store.log), list(damage(store))) == (7, [])
    assert store.read(store.commit(5), "finding_49").tolist() == [54, 54]
    assert store.commit(4).fallback == "é" * 999
    assert [len(outline.chunks) for outline in store.log.outlines()] == [4] * 4 + [54, 54, 4]
    writer.copy_later_steps(12, tmp_path / "aside")
    writer.cut_back(12)
    append(writer, 4)
    assert len(Store(root).commit(4).chunks) == 4
    aside = Store(tmp_path / "aside")
    assert aside.read(aside.commit(4), "finding_1").tolist() == [5, 5]


def test_damage_to_a_long_commit_is_found(root):
    append_long(writer := StoreWriter(root, IDENTITY, None), 4)
    log = writer.log
    places = [(log.path, 4 * LINE_BYTES + n) for n in range(50)]
    for path, place in places + [(log.overflow, n) for n in range(0, 8000, 97)]:
        flip(path, place)
        with pytest.raises(DamageError, match="window 4"):
            log.read(4)
        flip(path, place)
    log.overflow.unlink()
    assert "window 4" in next(damage(Store(root)))
    assert list(log.outlines())[4] is None
