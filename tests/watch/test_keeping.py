"""What the store keeps of a watched run, and what a policy gets to read."""

import copy
import json
import re
import shutil
from collections import Counter

import numpy as np
import pytest
import torch
import torch.distributed as dist
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.testing._internal.distributed.fake_pg import FakeStore

import d3ds
from d3ds.store.contents import damage
from d3ds.store.reader import Store
from d3ds.store.sample_sketches import SampleWriter, read_samples, sample_dtype
from d3ds.store.watched import period_of
from tests.support.runs import LLAMA, assert_identical, cli, train_on_rank, write_config
from tests.support.simulated_gpu import SimulatedGpu, is_in_d3ds
from tests.watch.reference import assert_close

RECORD = sample_dtype(1024).itemsize


def regression(count, slope, seed):
    """Rows of 8 inputs, and then what the model should give for them."""
    draws = torch.randn(count, 9, generator=torch.Generator().manual_seed(seed))
    draws[:, -1] += slope * draws[:, :-1].sum(1)
    return list(draws)


def squared_error(model, batch):
    return (model(batch[:, :-1])[:, 0] - batch[:, -1]).square().mean()


class Loop:
    """Two sources that agree, and one that wants the opposite. The target is like the first."""

    def __init__(self, store, layers=1, device="cpu", lr=0.002, **keywords):
        torch.manual_seed(0)
        hidden = [nn.Linear(8, 8) for _ in range(layers - 1)]
        self.model = nn.Sequential(*hidden, nn.Linear(8, 1)).to(device)
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=lr)
        slopes = {"up": 1, "also up": 1, "down": -1}
        self.data = {name: regression(600, slopes[name], n) for n, name in enumerate(slopes)}
        defaults = {"policy": "shuffle", "watch": True, "watch_dim": 1024, "batch_size": 8}
        defaults |= {"steps": 40, "target": regression(20, 1, 9), "loss_fn": squared_error}
        self.scheduler = d3ds.attach(
            self.model, self.data, optimizer=self.optimizer, store=store, **defaults | keywords
        )

    def train(self, until=None):
        for batch in self.scheduler:
            self.optimizer.zero_grad()
            squared_error(self.model, batch).backward()
            self.optimizer.step()
            if self.scheduler.step == until:
                break
        return self

    def save(self):
        states = copy.deepcopy((self.model.state_dict(), self.optimizer.state_dict()))
        return *states, json.dumps(self.scheduler.state_dict())

    def load(self, saved):
        self.model.load_state_dict(saved[0])
        self.optimizer.load_state_dict(saved[1])
        self.scheduler.load_state_dict(json.loads(saved[2]))
        return self


def everything(store):
    run = d3ds.open_run(store)
    watched = run.watched()
    figures = [watched.source_sums, watched.help, watched.agreement, watched.noise_scale]
    return run.ledger, [watched.sketches(step) for step in range(run.steps)], *figures


def test_a_policy_reads_the_window_that_was_trained_last(tmp_path):
    seen = []

    class Keeps(d3ds.Policy):
        needs = ("source_gradient", "trained_gradient")

        def plan(self, window):
            seen.append(window.measured)
            return d3ds.Plan()

    Loop(tmp_path, policy=Keeps(), watch=False, window=3, steps=9).train()
    run = d3ds.open_run(tmp_path)
    assert not seen[0]["source_samples"].any() and not len(seen[0]["trained_samples"])
    for first, measured in zip((0, 3), seen[1:], strict=True):
        sketches = np.concatenate([run.watched().sketches(first + n) for n in range(3)])
        sources = run.ledger_sources[first : first + 3].ravel()
        np.testing.assert_equal(measured["trained_samples"], run.ledger[first : first + 3].ravel())
        np.testing.assert_equal(measured["trained_gradient"], sketches)
        np.testing.assert_equal(measured["source_samples"], np.bincount(sources))
        means = [sketches[sources == source].mean(0) for source in range(3)]
        assert_close(measured["source_gradient"], np.array(means))


class Turns(d3ds.Policy):
    """Any change in what it reads changes its order."""

    needs = ("source_gradient", "trained_gradient")

    def plan(self, window):
        turns = np.abs(window["source_gradient"]).sum() + np.abs(window["trained_gradient"]).sum()
        return d3ds.Plan(order=np.roll(np.arange(len(window)), int(1e4 * turns)))


@pytest.mark.parametrize("checkpoint", [7, 16, 17])
def test_a_resume_keeps_what_an_unbroken_run_keeps(tmp_path, checkpoint):
    keys = {"policy": Turns(), "window": 5, "steps": 24}
    Loop(tmp_path / "whole", **keys).train()
    crashed = Loop(tmp_path / "resumed", **keys).train(checkpoint)
    saved = crashed.save()
    crashed.train(checkpoint + 2)
    for path in (tmp_path / "resumed").rglob("*.bin"):
        with path.open("ab") as file:
            file.write(b"torn")
    Loop(tmp_path / "resumed", **keys).load(saved).train()
    np.testing.assert_equal(everything(tmp_path / "resumed"), everything(tmp_path / "whole"))


def test_the_sums_outlast_the_budget_of_the_samples(tmp_path):
    Loop(tmp_path / "all").train()
    Loop(tmp_path / "few", watch_gb=5.5 * 8 * RECORD / 1e9).train()
    assert sum(p.stat().st_size for p in (tmp_path / "few").rglob("samples/0/*")) == 5 * 8 * RECORD
    (_, every, *sums), (_, few, *same_sums) = (everything(tmp_path / n) for n in ("all", "few"))
    assert np.isnan(few[:-5]).all()
    np.testing.assert_equal([few[-5:], same_sums], [every[-5:], sums])
    sources = d3ds.open_run(tmp_path / "all").ledger_sources[:16]
    wanted = [np.array(every[:16])[sources == source].sum(0) for source in range(3)]
    assert_close(sums[0][0], np.array(wanted))


@settings(max_examples=15)
@given(st.integers(1, 40), st.lists(st.tuples(st.integers(1, 3), st.integers(1, 25)), max_size=3))
def test_any_world_sizes_in_turn_stay_within_the_budget(tmp_path_factory, kept, attempts):
    root, step = tmp_path_factory.mktemp("store"), 0
    for ranks, steps in attempts:
        writers = [SampleWriter(root, 2, kept, rank, ranks) for rank in range(ranks)]
        first = max(step - 2, 0)
        for writer in writers:
            writer.open(first)
        for step in range(first, first + steps):
            for rank, writer in enumerate(writers):
                places = np.arange(rank, 3, ranks)
                writer.write(step, places, np.full((len(places), 2), step, np.float32))
        pairs = zip(
            *map(np.concatenate, zip(*read_samples(root, 2, range(99)), strict=True)), strict=True
        )
        found = Counter((at, place) for at, place, sketch in pairs if sketch[0] == at)
        assert set(found.values()) == {1} and max(found) == (step, 2) and len(found) <= 3 * kept
        assert len(found) >= 3 * min(steps, kept - kept // 16)


@given(st.integers(0, 10**8))
def test_periods_do_not_overlap(step):
    period = period_of(step)
    assert step in period and period_of(period[0]) == period_of(period[-1]) == period


def test_damage_is_found_and_named(tmp_path):
    Loop(tmp_path, steps=2).train()
    for path in tmp_path.rglob("*.bin"):
        path.write_bytes(b"\xff" * 3 + path.read_bytes()[3:])
    assert len(list(damage(Store(tmp_path)))) == 3
    with pytest.raises(d3ds.D3dsError, match=r"0\.bin is damaged"):
        d3ds.open_run(tmp_path).watched().sketches(1)


def test_sketches_of_another_size_are_never_mixed_in(tmp_path):
    saved = Loop(tmp_path, steps=4).train(2).save()
    with pytest.raises(d3ds.D3dsError, match="another watch_dim"):
        Loop(tmp_path, steps=4, watch_dim=4096).load(saved).train()
    shutil.rmtree(tmp_path / "log" / "watch")
    Loop(tmp_path, steps=4, watch_dim=4096).load(saved).train()
    assert d3ds.open_run(tmp_path).watched().source_samples.sum() == 16


def test_rank_zero_sends_and_writes_as_much_among_512_ranks_as_among_8(tmp_path, monkeypatch):
    sent, costs, all_reduce = [], [], dist.all_reduce
    monkeypatch.setattr(
        dist, "all_reduce", lambda t, *a: sent.append(t.nbytes) or all_reduce(t, *a)
    )
    for ranks in (8, 512):
        dist.init_process_group("fake", rank=0, world_size=ranks, store=FakeStore())
        try:
            loop = Loop(tmp_path / str(ranks), batch_size=ranks, steps=3, target=None)
            sent.clear()
            loop.train()
        finally:
            dist.destroy_process_group()
        written = [path.stat().st_size for path in (tmp_path / str(ranks)).rglob("*.bin")]
        costs.append((sum(sent), sum(written)))
    assert costs[0] == costs[1] and costs[0][0] > 3 * 3 * 4096 and costs[0][1] > 3 * RECORD


def test_a_simulated_gpu_keeps_the_same_with_reads_that_do_not_grow_with_the_model(tmp_path):
    Loop(tmp_path / "cpu", layers=4, steps=3).train()
    reads = []
    for layers in (1, 4):
        with SimulatedGpu().installed() as gpu:
            target = [row.numpy() for row in regression(20, 1, 9)]
            Loop(tmp_path / str(layers), layers, "cuda", steps=3, target=target).train()
        reads.append(Counter(filter(is_in_d3ds, gpu.reads)))
    assert reads[0] == reads[1] and not any("hooks" in place for place in reads[0])
    for found, wanted in zip(*(everything(tmp_path / n) for n in ("4", "cpu")), strict=True):
        np.testing.assert_allclose(found, wanted, rtol=1e-3, atol=1e-5)


def test_the_trainer_keeps_what_check_says_and_resumes_on_other_ranks(ranks, tmp_path):
    schedule = {"policy": "shuffle", "watch": True, "watch_gb": 0.00005}
    data = {"target": [str(tmp_path / "data" / "digits.valid.jsonl")]}
    config = write_config(tmp_path, model=LLAMA, schedule=schedule, data=data, train={"steps": 8})
    [said] = re.findall(
        r"watch: 7 layers.* of 1,024 numbers.*last (\d+) steps", cli("check", config)
    )
    ranks[2].run(train_on_rank, config, f"output={tmp_path / 'whole'}")
    ranks[2].run(train_on_rank, config, f"output={tmp_path / 'plain'}", "schedule.watch=false")
    assert_identical(tmp_path / "whole", tmp_path / "plain")
    assert "Interrupted" in ranks[2].first(train_on_rank, config, crash_at=12)
    assert "finished" in ranks[1].first(train_on_rank, config)
    found, wanted = everything(tmp_path / "run"), everything(tmp_path / "whole")
    assert np.isfinite(found[1]).all(axis=(1, 2)).sum() == int(said) == 6
    assert np.isfinite(found[3]).all()
    for each, other in zip(found, wanted, strict=True):
        np.testing.assert_allclose(each, other, rtol=0.01, atol=1e-4)
