"""Tokenising on many ranks and cores, and locks on a mount without flock."""

import errno
import fcntl
import logging
import os
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from d3ds import files
from d3ds.console import log
from d3ds.data.tokens import cache, cache_workers
from d3ds.errors import D3dsError
from tests.data.test_corpus import python, stream

PATIENCE = 120


@pytest.fixture
def shards(write, tmp_path):
    """A folder of four shards, and its tokens."""
    texts = [f"shard {number}" * (1 + 7 * number % 4) for number in range(4)]
    for number, text in enumerate(texts):
        write(f"set/a.{number}.jsonl", [{"text": text}])
    tokens = [token for text in texts for token in [*text.encode(), 256]]
    return tmp_path / "set", tokens[: len(tokens) // 4 * 4]


@pytest.fixture
def no_flock(monkeypatch):
    def flock(*_):
        raise OSError(errno.ENOSYS, "Function not implemented")

    monkeypatch.setattr(fcntl, "flock", flock)
    files._warn_of_leases.cache_clear()


@pytest.mark.parametrize("mount", ["flock", "no flock"])
def test_ranks_tokenise_different_shards_at_once(shards, parts, monkeypatch, request, mount):
    if mount == "no flock":
        request.getfixturevalue("no_flock")
    both_at_work, made, prepare = threading.Barrier(2), [], cache.prepare
    one_at_a_time = threading.Lock()  # unlike ranks, threads share their logger

    def meet_and_prepare(shards, *rest, **options):
        both_at_work.wait(PATIENCE)
        with one_at_a_time:
            made.append(shards[0].origin.name)
            prepare(shards, *rest, **options)

    monkeypatch.setattr(cache, "prepare", meet_and_prepare)
    folder, tokens = shards
    with ThreadPoolExecutor(2) as ranks:
        results = list(ranks.map(parts, [folder, folder]))
    assert [stream(part) for [part] in results] == [tokens, tokens]
    assert sorted(made) == [f"a.{number}.jsonl" for number in range(4)]


def test_a_waiting_rank_gets_the_error_without_reading_again(write, parts, monkeypatch):
    path, attempts, is_waiting = write("a.jsonl", [{"text": 1}]), [], threading.Event()
    prepare, lock = cache.prepare, cache.lock

    def slow_prepare(*arguments, **options):
        attempts.append(is_waiting.wait(PATIENCE))
        prepare(*arguments, **options)

    def watched_lock(path, *, wait, **options):
        if wait and path.parent.name == "tokens":
            is_waiting.set()
        return lock(path, wait=wait, **options)

    monkeypatch.setattr(cache, "prepare", slow_prepare)
    monkeypatch.setattr(cache, "lock", watched_lock)
    with ThreadPoolExecutor(2) as ranks:
        errors = [job.exception() for job in [ranks.submit(parts, path) for _ in range(2)]]
    assert all("line 1" in str(error) for error in errors)
    assert attempts == [True]
    with pytest.raises(D3dsError, match="line 1"):  # a later start does try again
        parts(path)
    assert attempts == [True, True]


def test_processes_give_the_same_tokens_warnings_and_errors(
    shards, write, parts, warned, monkeypatch
):
    monkeypatch.setattr(cache_workers, "cores_per_rank", lambda: 2)
    monkeypatch.setattr(cache_workers, "_BYTES_WORTH_A_PROCESS", 1)
    monkeypatch.delattr(cache, "prepare")  # so only another process can tokenise
    folder, tokens = shards
    with (folder / "a.2.jsonl").open("a") as file:
        file.write("broken\n")
    assert stream(parts(folder, skip_broken=True)[0]) == tokens
    assert warned().count("skipped set/a.2.jsonl, line 2") == 1
    with pytest.raises(D3dsError, match=r"a\.2\.jsonl, line 2"):
        parts(folder)


def entries_in(folder):
    return {path: path.stat().st_ino for path in folder.glob(".cache/*/tokens/*")}


def test_a_node_that_remembers_an_entry_as_absent_does_not_replace_it(
    shards, parts, tmp_path, monkeypatch
):
    """As under NFS, the names stay absent until this node creates a file in their folder."""
    folder, tokens = shards
    [mapped] = parts(folder)
    before, real_stat, real_open = entries_in(tmp_path), os.stat, os.open
    absent = {str(path) for path in before if path.suffix == ".idx"}
    assert len(absent) == 4

    def stat(path, **options):
        if str(path) in absent:
            raise FileNotFoundError(errno.ENOENT, "remembered", path)
        return real_stat(path, **options)

    def open_file(path, flags, *rest, **options):
        if flags & os.O_EXCL and Path(path).parent.name == "tokens":
            absent.clear()
        return real_open(path, flags, *rest, **options)

    monkeypatch.setattr(os, "stat", stat)
    monkeypatch.setattr(os, "open", open_file)
    assert stream(parts(folder)[0]) == stream(mapped) == tokens
    assert entries_in(tmp_path) == before


@pytest.mark.parametrize("kind", ["tokens", "samples"])
def test_an_entry_that_cannot_be_read_just_now_is_not_replaced(write, parts, monkeypatch, kind):
    path, read = write("a.jsonl", [{"question": "Q?", "answer": "A"}]), Path.read_bytes
    [mapped] = parts(path, seq_len=99)

    def read_bytes(file):
        if file.parent.name == kind:
            raise OSError(errno.ESTALE, os.strerror(errno.ESTALE))
        return read(file)

    monkeypatch.setattr(Path, "read_bytes", read_bytes)
    with pytest.raises(D3dsError, match=r"cannot read .*Stale file handle"):
        parts(path, seq_len=99)
    assert len(mapped[0].input_ids) > 3


def test_a_silent_rank_leaves_its_warnings_for_the_others(write, parts, warned):
    path = write("a.csv", "id,text\n1\n2,some text\n")
    log.setLevel(logging.ERROR)
    parts(path, skip_broken=True)
    assert not warned()
    log.setLevel(logging.INFO)
    parts(path.rename(path.with_name("moved.csv")), skip_broken=True)
    assert warned().startswith("skipped moved.csv, line 2: the row has 1 cell")


def test_without_flock_a_lock_still_has_one_holder(no_flock, tmp_path, warned, monkeypatch):
    monkeypatch.setattr(files, "LEASE_SECONDS", 3.0)
    with files.lock(tmp_path / "lock", wait=False):
        assert files.lock(tmp_path / "lock", wait=False, at_once=True) is None
        assert files.lock(tmp_path / "lock", wait=False) is None  # outlasts one lease
    assert "has no flock" in warned()
    files.lock(tmp_path / "lock", wait=False, at_once=True).close()
    assert [path.name for path in tmp_path.iterdir()] == ["lock"]


def test_without_flock_a_dead_holder_s_lock_is_taken_over(no_flock, shards, tmp_path):
    lease = tmp_path / "lock.lease"
    code = "import os, pathlib, d3ds.files as f; held = f._lease(pathlib.Path(sys.argv[3]), 0)"
    python(f"{code}; os._exit(1)", shards[0], tmp_path / "cache", lease).communicate()
    assert lease.exists()
    files.lock(tmp_path / "lock", wait=False).close()
    assert not lease.exists()
