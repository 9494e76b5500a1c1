"""Compiling is start-up, and no part of what planning or a step costs. The clock is made up."""

import contextlib
import threading

import numba
import numpy as np
import pytest
import torch
from numba.extending import overload

import d3ds
from d3ds.report.page import write_report
from d3ds.stopwatch import Stopwatch, clock


@pytest.fixture
def now(monkeypatch):
    """Holds the time, which moves only when a test adds to it."""
    seconds = [0.0]
    monkeypatch.setattr("time.perf_counter", lambda: seconds[0])
    return seconds


def slow_to_compile(now):
    """Return a Numba kernel whose first call takes 100 seconds."""

    def part():
        pass

    @overload(part)
    def _():
        now[0] += 100
        return lambda: 0

    return numba.njit(lambda: part())


def test_a_first_run_does_not_count_its_kernels_as_planning(now, tmp_path):
    kernel = slow_to_compile(now)

    class TwoSeconds(d3ds.Policy):
        def plan(self, window):
            kernel()
            now[0] += 2
            return d3ds.Plan(order=np.arange(len(window.samples)))

    network = torch.nn.Linear(1, 1)
    optimizer = torch.optim.SGD(network.parameters(), 0)
    keywords = {"batch_size": 2, "steps": 12, "window": 4, "optimizer": optimizer}
    store = tmp_path / "own.zarr"
    scheduler = d3ds.attach(network, range(40), policy=TwoSeconds(), store=store, **keywords)
    for _ in scheduler:
        optimizer.step()
    assert now[0] >= 106
    assert scheduler.figures["seconds"] == 6
    assert "Planning the order took 6.0 s." in write_report(store).read_text()


@pytest.mark.parametrize("is_waited_for", [False, True])
def test_another_threads_compiling_is_left_out_only_if_the_loop_waits(now, is_waited_for):
    """Training goes on beside a thread that plans ahead, so that time is the steps' own."""
    thread, started = threading.Thread(target=slow_to_compile(now)), clock()
    with Stopwatch()("schedule") if is_waited_for else contextlib.nullcontext():
        thread.start()
        thread.join()
    assert now[0] >= 100
    assert clock() - started == pytest.approx(0 if is_waited_for else now[0])


def test_torchs_compiling_is_no_part_of_a_step(now):
    def backend(graph, _):
        now[0] += 100
        return graph.forward

    clock.follow_torch()
    started = clock()
    torch.compile(lambda x: x + 1, backend=backend)(torch.ones(1))
    now[0] += 2
    assert (now[0], clock() - started) == pytest.approx((102, 2))
