"""FSDP2, beyond what every engine is checked for: its example, Trainer, layouts and precision."""

import shutil
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch.distributed import fsdp

from d3ds.store.contents import ledger, summary
from tests.backends.fsdp_engine import Fsdp
from tests.backends.loops import plan
from tests.backends.torch_engines import OneProcess
from tests.integrations.test_hf import DIM, collate, model, samples
from tests.loading.test_layout import alone, attach, network, uneven
from tests.support.engines import error_of
from tests.support.neighbours import isolated, relative_error, run_example, stored, true_sketch


def test_the_example_trains_and_resumes_exactly_and_on_other_ranks(ranks, tmp_path):
    whole = ranks[2].first(run_example, "fsdp2", tmp_path / "whole").splitlines()
    assert float(whole[-1].split()[-1]) < 3.7  # guessing gives 3.9
    assert summary(tmp_path / "whole")["fallback_windows"] == 0
    ranks[2].run(run_example, "fsdp2", tmp_path / "stopped", 6)
    moved = shutil.copytree(tmp_path / "stopped", tmp_path / "moved")
    assert ranks[2].first(run_example, "fsdp2", tmp_path / "stopped").splitlines() == whole[4:]
    assert list(ledger(tmp_path / "stopped")) == list(ledger(tmp_path / "whole"))

    begun = list(ledger(moved))
    assert ranks[1].first(run_example, "fsdp2", moved).startswith("step 5:")
    assert list(ledger(moved))[:6] == begun
    assert summary(moved)["trained_steps"] == 16


def fsdp_on_cpu_ranks():
    """Accelerate turns its FSDP plugin on for accelerators only. All that follows is its own."""
    from accelerate.state import AcceleratorState, DistributedType, PartialState

    begin = AcceleratorState.__init__

    def begin_with_fsdp(state, *arguments, fsdp_plugin=None, **keywords):
        begin(state, *arguments, fsdp_plugin=fsdp_plugin, **keywords)
        if fsdp_plugin is not None:
            state.fsdp_plugin = fsdp_plugin
            state.distributed_type = PartialState().distributed_type = DistributedType.FSDP

    return mock.patch.object(AcceleratorState, "__init__", begin_with_fsdp)


@isolated
def run_trainer(sharder, folder, schedule, resume=None):
    import transformers
    from transformers.distributed import DistributedConfig

    import d3ds

    given = {"max_steps": 5, "gradient_accumulation_steps": 2}
    given["per_device_train_batch_size"] = 4 // dist.get_world_size()
    if sharder == "accelerate":
        trained = model(dropout=0.2)
        config = {"version": 2, "state_dict_type": "SHARDED_STATE_DICT"}
        given |= {"fsdp": True, "fsdp_config": config, "save_steps": 2}
    else:
        mesh = DistributedConfig(fsdp_size=2, dp_replicate_size=dist.get_world_size() // 2)
        trained = transformers.AutoModelForCausalLM.from_pretrained(
            folder.parent / "model", distributed_config=mesh
        )
        given |= {"save_strategy": "no"}  # transformers cannot resume such a model
    arguments = transformers.TrainingArguments(
        folder, learning_rate=0.01, use_cpu=True, disable_tqdm=True, **given
    )
    parts = {"train_dataset": samples(), "data_collator": collate}
    schedule = {"window": 3, "sketch_dim": DIM} | schedule
    with fsdp_on_cpu_ranks():
        d3ds.hf.ScheduledTrainer(trained, arguments, schedule=schedule, **parts).train(resume)
    return [p.detach().to_local().numpy() for p in trained.parameters()]


@pytest.mark.parametrize(
    ("sharder", "size"),
    [
        ("accelerate", 2),
        ("transformers", 2),
        pytest.param("transformers", 4, marks=pytest.mark.variant),
    ],
)
def test_in_trainer_sketches_are_true_and_leave_no_trace(ranks, tmp_path, sharder, size):
    """On 4 ranks the mesh is hybrid."""
    model(dropout=0.2).save_pretrained(tmp_path / "model")
    shuffled = ranks[size].run(run_trainer, sharder, tmp_path / "shuffled", {"policy": "shuffle"})
    shadow = (sharder, tmp_path / "shadow", {"policy": "d3", "shadow": True})
    np.testing.assert_equal(ranks[size].run(run_trainer, *shadow), shuffled)
    if sharder == "accelerate":
        resumed = ranks[2].run(run_trainer, *shadow, f"{tmp_path}/shadow/checkpoint-2")
        np.testing.assert_equal(resumed, shuffled)

    whole, store = model(), tmp_path / "shadow" / "sketches.zarr"
    ids = stored(store, "samples")[0, 0]
    batch = collate([{"input_ids": samples()[i]["input_ids"]} for i in ids])
    wanted = true_sketch(whole, whole(**batch).loss, DIM, seed=42)
    assert relative_error(stored(store, "gradient")[0, 0], wanted) < 1e-4


def bends(engine, store):
    with engine.start(dropout=0.0) as loop:
        plan(loop.attach(store=store, estimator="secant"))


def test_a_finite_difference_allows_for_weights_that_are_cast_to_bf16(ranks, tmp_path):
    ranks[2].run(bends, Fsdp(precision="bf16"), tmp_path / "cast")
    bends(OneProcess(), tmp_path / "whole")
    found, wanted = (stored(tmp_path / name, "bend")[0] for name in ("cast", "whole"))
    assert relative_error(found, wanted) < 0.2


def probe_while_accumulating():
    with Fsdp().start(dropout=0.0) as loop:
        loop.model.set_requires_gradient_sync(False)
        loop.loss(loop.task.batch([0])).backward()
        return error_of(plan, loop.attach())


def test_a_window_cannot_begin_while_fsdp_holds_unreduced_gradients(ranks):
    assert "middle of a gradient accumulation" in ranks[2].first(probe_while_accumulating)


def probe_with_an_error_in_the_backward_pass():
    def fail(_):
        raise TimeoutError

    def loss_fn(module, batch):
        with module.frozen.register_forward_hook(lambda _, x, y: y.register_hook(fail) and None):
            return module(**batch)

    with Fsdp().start(dropout=0.0) as loop:
        loop.train(loop.attach(policy="shuffle", steps=2))
        wanted = loop.weights()
    with Fsdp().start(dropout=0.0) as loop:
        try:
            plan(loop.attach(loss_fn=loss_fn, estimator="hutchinson"))
        except TimeoutError:
            loop.train(loop.attach(policy="shuffle", steps=2))
        return loop.weights(), wanted


def test_an_error_in_a_probes_backward_pass_leaves_no_trace(ranks):
    for found, wanted in ranks[2].run(probe_with_an_error_in_the_backward_pass):
        np.testing.assert_equal(found, wanted)


@isolated
def laid_out_step(store, dtype, **keywords):
    """Returns the step's whole gradient, and the token positions that this rank computed."""
    sharded = network("llama")
    for module in [*sharded.model.layers, sharded]:
        fsdp.fully_shard(module, mp_policy=fsdp.MixedPrecisionPolicy(dtype, torch.float32))
    keywords |= {"policy": "d3", "estimator": "fisher", "shadow": True, "sketch_dim": DIM}
    scheduler = attach(sharded, uneven(24), store=store, micro_batch_size=3, steps=2, **keywords)
    batches = next(scheduler.by_step())
    for batch, weight in zip(batches, scheduler.loss_weights, strict=True):
        (sharded(**batch).loss * weight / len(batches)).backward()
    gradient = torch.cat([p.grad.full_tensor().ravel() for p in sharded.parameters()])
    return gradient.numpy(), sum(batch["input_ids"].numel() for batch in batches)


@pytest.mark.parametrize(
    ("layout", "bound", "dtype"),
    [("auto", None, None), ("auto", 30, torch.bfloat16), ("grouped", 30, None)],
    ids=str,
)
def test_a_layout_gives_the_gradient_of_each_sample_by_itself(
    ranks, tmp_path, layout, bound, dtype
):
    results = ranks[2].run(laid_out_step, tmp_path, dtype, layout=layout, micro_batch_tokens=bound)
    whole, step = network("llama"), [uneven(24)[n] for n in stored(tmp_path, "samples")[0, 0]]
    targets = [len(sample["labels"]) - 1 for sample in step]

    def loss():
        return sum(alone(whole, s) * n for s, n in zip(step, targets, strict=True)) / sum(targets)

    wanted = torch.cat([g.ravel() for g in torch.autograd.grad(loss(), [*whole.parameters()])])
    tolerance = 4e-2 if dtype else 1e-5
    assert relative_error(results[0][0], wanted.numpy()) < tolerance
    probed = stored(tmp_path, "gradient")[0, 0]
    assert relative_error(probed, true_sketch(whole, loss(), DIM)) < tolerance
    is_unpadded = sum(positions for _, positions in results) == sum(targets) + len(step)
    assert is_unpadded == (layout == "auto")
