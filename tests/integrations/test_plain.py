"""A loop of plain PyTorch: one process, DDP, loader workers and iterable datasets."""

import copy
import json
import os
import random
import subprocess
import sys

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, IterableDataset

import d3ds
from d3ds.store.contents import ledger
from tests.support.engines import Awkward, adamw, error_of, token_dataset
from tests.support.neighbours import assert_same_measurements, stored

SETTINGS = {"window": 3, "sketch_dim": 50}


class Loop:
    def __init__(self, dataset=None, dropout=True, ddp=None, recompute=False, **keywords):
        self.module = self.model = Awkward(recompute)
        self.module.block[2].p *= dropout
        if ddp is not None:
            self.model = torch.nn.parallel.DistributedDataParallel(self.module, **ddp)
        self.optimizer = adamw(self.module)
        torch.manual_seed(100 + (dist.get_rank() if dist.is_initialized() else 0))
        dataset = token_dataset() if dataset is None else dataset
        keywords = {"batch_size": 6, "micro_batch_size": 1} | SETTINGS | keywords
        self.scheduler = d3ds.attach(self.model, dataset, optimizer=self.optimizer, **keywords)

    def train(self, until=None):
        """Returns what it read. It clears the gradients late, so a probe finds the last step's."""
        read = []
        for batches in self.scheduler.by_step():
            self.optimizer.zero_grad()
            for batch, weight in zip(batches, self.scheduler.loss_weights, strict=True):
                (self.model(**batch) * weight / len(batches)).backward()
                read += batch["tokens"].tolist()
            self.optimizer.step()
            if self.scheduler.step == until:
                break
        return read

    def weights(self):
        return {name: value.numpy() for name, value in self.module.state_dict().items()}

    def take_over(self, other):
        self.module.load_state_dict(other.module.state_dict())
        self.optimizer.load_state_dict(copy.deepcopy(other.optimizer.state_dict()))
        self.scheduler.load_state_dict(json.loads(other.saved))

    def stop_after(self, step):
        read = self.train(step)
        self.saved = json.dumps(self.scheduler.state_dict())
        return read


def plain_run(**keywords):
    loop = Loop(**keywords)
    return loop.train(), loop.weights()


def test_replicas_that_nothing_keeps_equal_are_refused(ranks):
    for error in ranks[2].run(error_of, plain_run, steps=6):
        assert "the ranks hold different weights" in error


def test_a_step_that_a_loss_scaler_skips_still_counts():
    loop = Loop(steps=2)
    for _ in loop.scheduler.by_step():
        assert loop.scheduler.state_dict()["position"]["step"] in (1, 2)
    assert loop.scheduler.step == 2


class Augmented:
    """It draws random numbers, and tells which process read it."""

    def __init__(self, readers):
        self.samples, self.readers = token_dataset(12), readers

    def __len__(self):
        return len(self.samples)

    def __getitem__(self, index):
        (self.readers / str(os.getpid())).touch()
        return {"tokens": (self.samples[index]["tokens"] + random.randrange(23)) % 23}


def test_workers_change_nothing_and_resume_exactly(tmp_path):
    alone = plain_run(dataset=Augmented(tmp_path), steps=8)
    assert len({tuple(row) for row in alone[0]}) > 3 * 12  # each epoch draws anew
    first = Loop(Augmented(tmp_path), steps=8, num_workers=2, prefetch_factor=3)
    read = first.stop_after(4)
    assert len(list(tmp_path.iterdir())) == 3
    second = Loop(Augmented(tmp_path), steps=8, num_workers=1)
    second.take_over(first)
    np.testing.assert_equal((read + second.train(), second.weights()), alone)


class Shuffled(IterableDataset):
    """40 samples, in an order that it takes from the global generator and its epoch."""

    def __init__(self, seed=0):
        self.samples, self.epoch = token_dataset(40, seed), 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        left = self.samples[self.epoch :] + self.samples[: self.epoch]
        while left:
            yield left.pop(random.randrange(min(len(left), 3)))


@pytest.mark.parametrize("policy", ["d3", "balance"])
def test_a_stream_is_reordered_within_its_windows(tmp_path, policy):
    samples = token_dataset(40)
    loop = Loop(iter(samples), store=tmp_path, policy=policy, window=4)
    read, ids = loop.train(), [i for entry in ledger(tmp_path) for i in entry["samples"]]
    assert read == [samples[i]["tokens"].tolist() for i in ids]
    assert (sorted(ids[:24]), sorted(ids[24:])) == (list(range(24)), list(range(24, 36)))
    assert ids != sorted(ids)
    assert len(stored(tmp_path, "order")) == 2
    assert "can be read only once" in error_of(loop.train)


@pytest.mark.parametrize("stop", [2, 3, 6, 7])
def test_a_stream_resumes_exactly_in_any_window_and_pass(tmp_path, stop):
    whole = plain_run(dataset=Shuffled(), steps=11)
    first = Loop(Shuffled(), steps=11, store=tmp_path)
    read = first.stop_after(stop)
    second = Loop(Shuffled(), steps=11, store=tmp_path)
    second.take_over(first)
    np.testing.assert_equal((read + second.train(), second.weights()), whole)
    assert "gives other samples" in error_of(Loop(Shuffled(seed=1), steps=11).take_over, first)


def test_a_store_of_another_stream_is_planned_again(tmp_path):
    plain_run(dataset=Shuffled(seed=1), steps=3, store=tmp_path / "a")
    for name in "ab":
        plain_run(dataset=Shuffled(), steps=3, store=tmp_path / name)
    assert_same_measurements(tmp_path / "a", tmp_path / "b", "gradient", tolerance=0)


def stream_on_ranks(store):
    plain_run(dataset=Shuffled(), steps=8, store=store, ddp={}, dropout=False)
    return error_of(plain_run, dataset=Shuffled(seed=dist.get_rank()), ddp={})


def test_a_stream_is_the_same_on_any_ranks_and_a_sharded_one_is_refused(ranks, tmp_path):
    errors = ranks[2].run(stream_on_ranks, tmp_path / "two")
    assert all("different samples on different ranks" in error for error in errors)
    plain_run(dataset=Shuffled(), steps=8, store=tmp_path / "one", dropout=False)
    assert list(ledger(tmp_path / "one")) == list(ledger(tmp_path / "two"))


@pytest.mark.parametrize(
    ("keywords", "cause"),
    [
        ({"batch_size": 7, "micro_batch_size": 2}, "batch_size 7 does not divide by 1 x 2"),
        ({"micro_batch_size": 0}, "micro_batch_size should be a whole number above 0"),
        ({"num_workers": -1}, "num_workers should be a whole number of at least 0"),
        ({"dataset": Shuffled(), "num_workers": 2}, "batch_size=None, num_workers=2"),
        ({"dataset": DataLoader(token_dataset(), 2)}, "this DataLoader gives batches"),
        ({"dataset": Shuffled(), "policy": "self_paced"}, "'self_paced' needs steps"),
        ({"dataset": iter(token_dataset(5))}, "did not fill a batch of 6"),
    ],
)
def test_mistakes_are_named(keywords, cause):
    assert cause in error_of(plain_run, **keywords)


def test_plain_torch_imports_no_deepspeed_and_a_missing_extra_is_named():
    code = """if True:
        import sys, d3ds
        d3ds.attach, d3ds.MegatronBatchSampler
        print({"deepspeed", "transformers", "megatron"} & set(sys.modules))
        sys.modules["accelerate"] = None
        try:
            import d3ds.hf
        except ImportError as error:
            print(error)
    """
    printed = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout
    assert printed.startswith("set()\nd3ds.hf needs accelerate, from d3ds's extra 'hf'.")
