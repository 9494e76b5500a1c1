"""Checkpoints that are written while training goes on. Kills are in test_interruptions.py."""

import os
import resource
import subprocess
import sys
import threading
import time
from concurrent import futures
from contextlib import contextmanager
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import torch

import d3ds
from d3ds.backends.deepspeed import writing
from d3ds.backends.ranks import from_all_ranks, rank
from d3ds.bench.figures import Options
from d3ds.bench.suite import run_here
from d3ds.run import manifest
from tests.support.engines import (
    FP32_SUMS,
    OFFLOAD,
    Awkward,
    Setup,
    error_of,
    token_dataset,
    train,
    weights_of,
)
from tests.support.ranks import ROOT, TIMEOUT, cpu_environment
from tests.support.runs import assert_identical, metrics_of, train_on_rank, write_config


def attached(setup, seed=0):
    engine = setup.engine(Awkward(seed=seed))
    return engine, d3ds.attach(engine, token_dataset(), policy="shuffle", steps=5)


def names_in(folder):
    return sorted(path.name for path in folder.iterdir())


@contextmanager
def before_each_file(action):
    write = writing.write_file

    def act_and_write(path, content):
        action(path, content)
        return write(path, content)

    with mock.patch.object(writing, "write_file", act_and_write):
        yield


def train_during_the_write_and_resume(setup, folder):
    engine, scheduler = attached(setup)
    train(engine, scheduler, until=2)
    may_write, own = threading.Event(), {"list": [2], "tensor": torch.full((3,), 2)}
    with (
        before_each_file(lambda *_: may_write.wait(TIMEOUT)),
        mock.patch.object(manifest, "file_checksum", side_effect=AssertionError("it is read back")),
    ):
        state = {"scheduler": scheduler.state_dict(), **own}
        d3ds.save_checkpoint(engine, folder, state, background=True)
        own["list"].clear(), own["tensor"].zero_()
        wanted = train(engine, scheduler), weights_of(engine)
        assert from_all_ranks(names_in(folder)) == [["step-00000002.partial"]] * 2
        may_write.set()
        while not (folder / "step-00000002").exists():  # it needs no further call
            assert not writing.has_write_failed()
            time.sleep(0.01)
    engine, scheduler = attached(setup, seed=1)
    saved = d3ds.load_checkpoint(engine, folder)
    assert saved["list"] + saved["tensor"].tolist() == [2] * 4
    scheduler.load_state_dict(saved["scheduler"])
    np.testing.assert_equal((train(engine, scheduler), weights_of(engine)), wanted)


VARIANTS = [
    *(Setup(stage, precision) for stage in range(4) for precision in ("bf16", "fp16")),
    Setup(1, "bf16", more=FP32_SUMS),
    Setup(2, zero=OFFLOAD),
    Setup(3, zero=OFFLOAD | {"offload_param": {"device": "cpu"}}),
    Setup(2, more={"checkpoint": {"use_node_local_storage": True}}),
]


@pytest.mark.parametrize(
    "setup",
    [*map(Setup, range(4)), *(pytest.param(each, marks=pytest.mark.variant) for each in VARIANTS)],
    ids=str,
)
def test_later_steps_do_not_reach_the_checkpoint(ranks, tmp_path, setup):
    ranks[2].run(train_during_the_write_and_resume, setup, tmp_path)


def save_every_step(folder):
    engine, scheduler = attached(Setup(3))
    masters, on_disk = [], []

    def note(path, content):
        if "optim" in path.name:
            time.sleep(0.1)  # the next save comes meanwhile
            masters.append(content["optimizer_state_dict"]["fp32_flat_groups"][0])
            on_disk.append([name.removeprefix("step-0000000") for name in names_in(folder)])

    with before_each_file(note):
        for step in (1, 2, 3):
            train(engine, scheduler, until=step)
            d3ds.save_checkpoint(engine, folder, {}, keep=1, background=True)
        d3ds.wait_for_checkpoint()
    assert on_disk == [["1.partial"], ["1", "2.partial"], ["2", "3.partial"]]
    assert len({master.data_ptr() for master in masters}) == 1
    assert names_in(folder) == ["step-00000003"]


def test_writes_take_turns_in_one_buffer_and_prune_only_when_whole(ranks, tmp_path):
    ranks[2].run(save_every_step, tmp_path)


def save_with_little_memory(folder):
    engine, _ = attached(Setup(2))
    threads, memory = set(), SimpleNamespace(available=1000 if rank() == 1 else 10**12)
    with (
        before_each_file(lambda *_: threads.add(threading.current_thread())),
        mock.patch("psutil.virtual_memory", return_value=memory),
    ):
        d3ds.save_checkpoint(engine, folder, {}, background=True)
    assert threads == {threading.main_thread()}
    assert names_in(folder) == ["step-00000000"]


def test_a_host_that_is_short_of_memory_makes_no_copy(ranks, tmp_path):
    ranks[2].run(save_with_little_memory, tmp_path)


@contextmanager
def small_files_on_rank_1():
    soft, hard = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (3000 if rank() == 1 else soft, hard))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, (soft, hard))


def fail_on_one_rank(folder):
    engine, scheduler = attached(Setup(3))
    d3ds.save_checkpoint(engine, folder, {}, keep=1)
    train(engine, scheduler, until=1)
    with small_files_on_rank_1():
        d3ds.save_checkpoint(engine, folder, {}, keep=1, background=True)
        assert "File too large" in error_of(d3ds.save_checkpoint, engine, folder, {})
    d3ds.save_checkpoint(engine, folder, {"own": rank() and (lambda: 1)}, keep=1, background=True)
    assert "pickle" in error_of(d3ds.wait_for_checkpoint)
    assert from_all_ranks(names_in(folder)) == [["step-00000000"]] * 2
    d3ds.save_checkpoint(engine, folder, {}, keep=1)
    assert names_in(folder) == ["step-00000001"]


def test_a_failed_write_reaches_all_ranks_and_publishes_nothing(ranks, tmp_path):
    ranks[2].run(fail_on_one_rank, tmp_path)


def train_until_a_write_fails(config):
    start = writing.start_write

    def fail_before_the_next_step(write):
        with small_files_on_rank_1():
            start(write)
            futures.wait(writing._in_flight)

    with mock.patch.object(writing, "start_write", fail_before_the_next_step):
        return train_on_rank(config)


def test_a_failed_write_ends_a_run_at_its_next_step(ranks, tmp_path):
    config = write_config(tmp_path, train={"checkpoint_every": 5}, schedule={"policy": "shuffle"})
    for log in ranks[2].run(train_until_a_write_fails, config):
        assert log.endswith("checkpoints: File too large")
    assert len(metrics_of(tmp_path / "run")) == 6
    assert names_in(tmp_path / "run" / "checkpoints") == []


def train_on_a_slow_disk(config, *overrides, **keywords):
    """Returns the steps that were written in the background."""
    in_background = set()

    def linger(path, content):
        if threading.current_thread() is not threading.main_thread():
            in_background.add(manifest.checkpoint_step(path.parent.with_suffix("")))
            time.sleep(0.2)

    with before_each_file(linger):
        train_on_rank(config, *overrides, **keywords)
    return in_background


def test_a_stop_an_error_and_the_end_wait_for_the_write(ranks, tmp_path):
    config = write_config(tmp_path, train={"steps": 7}, schedule={"policy": "shuffle"})
    whole = f"output={tmp_path / 'whole'}", "train.checkpoint_in_background=false"
    assert not ranks[2].first(train_on_a_slow_disk, config, *whole)
    for end, in_background, saved in [
        ({"stop_at": 3}, {2}, [3, 2]),
        ({"crash_at": 2}, {4}, [4, 3]),
        ({}, {6}, [7, 6]),
    ]:
        assert ranks[2].first(train_on_a_slow_disk, config, **end) == in_background
        names = names_in(tmp_path / "run" / "checkpoints")
        assert names == sorted(map(manifest.checkpoint_name, saved))
    assert_identical(tmp_path / "run", tmp_path / "whole")


@pytest.mark.variant
def test_a_program_that_never_waits_still_ends_with_the_error():
    program = """
import time
import d3ds
from d3ds.backends.deepspeed.writing import start_write
def fail():
    time.sleep(0.5)
    raise d3ds.D3dsError("the disk is full")
start_write(fail)
"""
    command = [sys.executable, "-c", program]
    ended = subprocess.run(command, cwd=ROOT, env=cpu_environment(), capture_output=True, text=True)
    assert ended.returncode == 1
    assert "the last checkpoint was not saved: the disk is full" in ended.stderr


def bench_on_a_clock_that_counts_flushes(folder):
    """Flushes in any thread but that of training take no time."""
    flushes, fsync = [], os.fsync

    def count(descriptor):
        flushes.append(threading.current_thread() is threading.main_thread())
        fsync(descriptor)

    with (
        mock.patch("os.fsync", count),
        mock.patch("time.perf_counter", lambda: float(sum(flushes))),
        mock.patch("d3ds.bench.checkpoint.default_folder", lambda: folder),
    ):
        return [figure["samples"] for figure in run_here("checkpoint", Options(quick=True))]


def test_the_benchmark_sets_the_pause_against_a_save_in_the_foreground(ranks, tmp_path):
    foreground, pause, *_ = ranks[2].first(bench_on_a_clock_that_counts_flushes, tmp_path)
    assert (foreground, pause) == ([2], [0])  # a rank's share of four files, and none
    assert names_in(tmp_path) == []


def test_free_memory_heeds_the_limit_of_an_enclosing_cgroup(tmp_path):
    assert writing.free_memory(tmp_path) > 10**6
    (tmp_path / "proc/self").mkdir(parents=True)
    (tmp_path / "proc/self/cgroup").write_text("0::/job_7/task_0\n")
    for name, limit in [("job_7", "9000"), ("job_7/task_0", "max")]:
        (folder := tmp_path / "sys/fs/cgroup" / name).mkdir(parents=True)
        (folder / "memory.max").write_text(f"{limit}\n")
        (folder / "memory.stat").write_text("anon 3000\nfile 5000\nshmem 500\n")
    assert writing.free_memory(tmp_path) == 5500
