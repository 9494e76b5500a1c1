"""What a schedule says it costs, against what it does."""

import tracemalloc

import pytest
import torch
import zarr

import d3ds
from d3ds.config.schedule import ScheduleConfig
from d3ds.plan.schedule import Schedule
from d3ds.store.contents import damage
from d3ds.store.reader import Store
from tests.support.loops import Loop, mean_loss, numbered, sample_losses

ESTIMATORS = ["hutchinson", "secant", "adam", "fisher", "first_order", "lookahead", "commutator"]
SCHEDULES = [
    *({"policy": name} for name in ("shuffle", "balance", "gradient_norm", "high_loss", "greats")),
    *({"policy": "d3", "estimator": name} for name in ESTIMATORS),
    {"policy": "d3", "probes": 2, "probed_batches": 3, "probe_share": 0.4},
    {"policy": "d3", "shrinkage": 0.5},
    {"policy": "balance", "features": "gradients", "group_size": 2},
    {"policy": ["greats", "balance", "d3"], "oversample": 3, "features": "gradients"},
]


@pytest.mark.parametrize("settings", SCHEDULES, ids=str)
def test_predicted_passes_and_bytes_are_the_counted_ones(tmp_path, settings):
    """A forward pass counts as a third of a forward and backward pass."""
    settings, passes = settings | {"window": 5, "sketch_dim": 300}, []

    def counting(loss_fn):
        def counted(model, batch):
            passes.append(len(batch["number"]) / 8 * (1 if torch.is_grad_enabled() else 1 / 3))
            return loss_fn(model, batch)

        return counted

    losses = {"loss_fn": counting(mean_loss), "sample_loss_fn": counting(sample_losses)}
    sizes = {"steps": 5, "batch_size": 8, "micro_batch_size": 4}
    Loop(numbered(120), store=tmp_path, target=numbered(9), **sizes, **losses, **settings).train()
    schedule, store = Schedule(ScheduleConfig.parse(settings)), Store(tmp_path)
    assert schedule.passes(batch_size=8) == pytest.approx(sum(passes) / 5)
    stored = sum(store.read(store.commit(0), name).nbytes for name in store.commit(0).chunks)
    assert stored <= schedule.store_bytes(8, windows=1, steps=5) <= 1.5 * stored + 2000


def test_memory_follows_the_steps_that_exist(tmp_path):
    settings = {"policy": "d3", "estimator": "fisher", "window": 100_000, "store": tmp_path}
    Loop(numbered(80), steps=2, policy="d3", estimator="fisher").train()  # compiles
    tracemalloc.start()
    Loop(numbered(80), steps=12, **settings).train()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 100e6
    advantage = d3ds.open_run(tmp_path).array("advantage", 0)
    assert advantage.shape == (12, 12)
    assert (zarr.open_group(tmp_path, mode="r")["advantage"][0, :12, :12] == advantage).all()
    assert not list(damage(Store(tmp_path)))


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"window": 10**7}, "window: should be less than or equal to 1000000"),
        ({"sketch_dim": 10**9}, "sketch_dim: should be less than or equal to 4194304"),
        ({"window": 20_000, "steps": 20_000}, "orders at most 16,384 at once"),
    ],
)
def test_sizes_beyond_the_limits_are_refused(settings, words):
    with pytest.raises(d3ds.D3dsError, match=words):
        Loop(numbered(8), policy="d3", **settings)
