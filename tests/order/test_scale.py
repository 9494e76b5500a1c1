"""The order's state, and a resume, at 10^9 samples in 1,000 sources."""

import json

import numpy as np
import pytest

import d3ds
from d3ds.bench.check import write_configs
from d3ds.order.state import OrderState
from tests.support.orders import mixture
from tests.support.paper_runs import PaperEngine
from tests.support.runs import cli

SOURCES, SAMPLES = 1000, 10**6


class Counting:
    """A source that notes which samples are read."""

    def __init__(self, number, reads):
        self._number, self._reads = number, reads

    def __len__(self):
        return SAMPLES

    def __getitem__(self, index):
        self._reads.append(self._number * SAMPLES + index)
        return np.array([self._number, index % 50, index % 7])


@pytest.mark.parametrize("weighted", [False, True])
def test_a_resume_reads_no_sample_that_it_does_not_train(weighted):
    reads, engine = [], PaperEngine()
    datasets = {str(n): Counting(n, reads) for n in range(SOURCES)}
    mix = {"weights": {name: 1 + int(name) % 3 for name in datasets}} if weighted else None
    keywords = {"optimizer": engine.optimizer, "batch_size": 1000, "steps": 10**5, "mix": mix}
    scheduler = d3ds.attach(engine, datasets, policy="shuffle", window=2, **keywords)
    steps = scheduler.by_step()
    for _ in range(2):
        next(steps), engine.step()
    saved = json.dumps(scheduler.state_dict())
    assert len(saved) < 10**6
    next(steps)
    [expected] = scheduler.micro_batches

    resumed = d3ds.attach(engine, datasets, policy="shuffle", window=2, **keywords)
    reads.clear()  # of each source's fingerprint
    resumed.load_state_dict(json.loads(saved))
    assert reads == []
    next(resumed.by_step())
    assert reads == expected.ids.tolist()


def test_the_state_stays_small_however_far_a_run_is():
    order = mixture([SAMPLES] * SOURCES, 1024, steps=10**7, weights=range(1, SOURCES + 1))
    state = order.skip(order.begin(OrderState()), 0, 5 * 10**6)
    drawn = order.draw(state, 5 * 10**6, 5 * 10**6 + 40)
    # A policy has reordered the window, and half of it is trained.
    state = order.after(drawn.state, drawn.samples[1::2])
    assert max(cursor.epoch for cursor in state.cursors.values()) == 10
    assert len(json.dumps(state.to_json())) < 10**6


def test_a_pool_takes_at_most_a_bit_for_each_sample():
    """Each source has a bitmap of its own, so one stands for all. It goes through a whole epoch."""
    size, generator = 4 << 16, np.random.default_rng(0)
    order = mixture([size], 1024, steps=300)
    state, step, largest = order.begin(OrderState()), 0, 0
    while step < order.steps:
        drawn = order.draw(state, step, step + 16, pool=4)
        by_slot = drawn.samples.reshape(len(drawn.samples), 4, -1)
        choice = generator.integers(4, size=by_slot[:, :1].shape)
        chosen = np.take_along_axis(by_slot, choice, 1)
        state = order.after(drawn.state, np.where(chosen < 0, by_slot[:, :1], chosen))
        [cursor] = OrderState.from_json(state.to_json()).cursors.values()
        step, largest = step + len(by_slot), max(largest, len(cursor.ahead.serialize()))
    headers = 64
    assert size / 16 < largest <= size / 8 + headers
    assert cursor.epoch == 1


@pytest.mark.slow
def test_check_takes_the_configs_of_its_benchmark(tmp_path):
    steps, stages, exclusions = (cli("check", c) for c in write_configs(tmp_path, 4, 6).values())
    assert "steps: 1,000,000,000,000, in" in steps
    assert stages.count("\nstage stage-") == 4
    assert "excluded: 6 documents, with 384 tokens; that empties 12 samples" in exclusions
