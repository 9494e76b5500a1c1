"""An iterable dataset with a state of its own resumes from it."""

import json
import random

import numpy as np
import pytest

from d3ds.errors import D3dsError
from d3ds.order.iterable import IterableSource
from d3ds.order.segments import Segments
from tests.support.engines import logged_messages


class Stateful:
    """50 samples, which depend on the epoch and on the global generator."""

    def __init__(self, extra=None, first=0):
        self.place = self.start = self.reads = self.epoch = 0
        self.extra, self.first = extra, first

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        self.place, self.start = self.start, 0
        while self.place < 50:
            self.place, self.reads = self.place + 1, self.reads + 1
            yield self.first + self.place, self.epoch, random.random()

    def state_dict(self):
        return {"place": np.int64(self.place), "array": np.arange(3), "extra": self.extra}

    def load_state_dict(self, state):
        self.start = int(state["place"])


def source_of(iterable):
    return IterableSource(iterable, Segments([(0, 4)]), oversample=1, seed=0)


def read(source, windows):
    """Windows of 3 steps of 4 samples."""
    samples = []
    for _ in range(windows):
        first = len(source)
        source.buffer(first // 4, 3, repeat=True)
        samples += [source[index] for index in range(first, len(source))]
    return samples


def resumed(make, windows):
    """The dataset of a source that has gone on exactly, from a state that was saved twice."""
    source = source_of(make())
    read(source, windows)
    state, step, expected = source.state(), len(source) // 4, read(source, 6)
    for _ in range(2):
        source = source_of(dataset := make())
        source.restore(json.loads(json.dumps(state)), step)
        state, reads = source.state(), getattr(dataset, "reads", None)
    assert read(source, 6) == expected
    return reads


@pytest.mark.parametrize("windows", [1, 3, 4, 5, 7])
def test_only_the_current_window_is_read_again(windows):
    assert resumed(Stateful, windows) == 12


@pytest.mark.parametrize("extra", [random.Random(), lambda: None], ids=["object", "function"])
def test_a_state_that_is_not_plain_falls_back_on_reading_the_pass(extra):
    assert resumed(lambda: Stateful(extra), 3) == 36


def test_other_samples_are_refused():
    source = source_of(Stateful())
    read(source, 3)
    with pytest.raises(D3dsError, match="now gives other samples"):
        source_of(Stateful(first=1)).restore(source.state(), len(source) // 4)


@pytest.mark.parametrize("windows", [3, 7])
@pytest.mark.parametrize("shuffled", [False, True])
def test_a_streaming_dataset_of_hugging_face(shuffled, windows):
    datasets = pytest.importorskip("datasets")

    def make():
        stream = datasets.Dataset.from_dict({"n": range(50)}).to_iterable_dataset(num_shards=5)
        return stream.shuffle(seed=0, buffer_size=8) if shuffled else stream

    with logged_messages() as messages:
        resumed(make, windows)
    assert any("Reading its pass again" in message for message in messages) == shuffled
