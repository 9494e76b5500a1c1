"""Watching real architectures, in a plain loop and in Trainer, against plain autograd."""

import copy

import numpy as np
import pytest
import torch
import transformers
from torch import nn

import d3ds
from d3ds.watch.projection import Fold, Projection
from tests.integrations.test_hf import VOCABULARY, collate, make_trainer, model, samples
from tests.support.engines import logged_messages
from tests.support.neighbours import isolated
from tests.watch.reference import assert_close, projected, sketch_of, token_mean_sketches

WATCH = {"policy": "shuffle", "watch": True, "watch_dim": 1024}
DATA = [{"input_ids": row["input_ids"], "labels": row["input_ids"]} for row in samples()]


def gpt2():
    torch.manual_seed(0)
    dropout = dict.fromkeys(["resid_pdrop", "embd_pdrop", "attn_pdrop"], 0.0)
    sizes = {"n_embd": 40, "n_layer": 2, "n_head": 2, "vocab_size": VOCABULARY}
    return transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes, **dropout))


def lora():
    import peft

    config = peft.LoraConfig(r=2, target_modules="all-linear", init_lora_weights=False)
    return peft.get_peft_model(model(), config)


def recomputing(reentrant):
    network = model()
    network.activation_checkpointing_enable({"use_reentrant": reentrant})
    return network


def joining_collate(batch):
    return transformers.DataCollatorWithFlattening()(batch) | {"use_cache": False}


def count(batch):
    return int((batch["labels"][:, 1:] != -100).sum())


def attached(network, store, **keywords):
    optimizer = torch.optim.SGD(network.parameters(), lr=0.1)
    defaults = {"batch_size": 6, "steps": 1, "collate_fn": collate, "count_fn": count} | WATCH
    return d3ds.attach(network, DATA, optimizer=optimizer, store=store, **defaults | keywords)


def train(network, scheduler, backward=torch.Tensor.backward):
    for batches in scheduler.by_step():
        for batch, weight in zip(batches, scheduler.loss_weights, strict=True):
            backward(network(**batch).loss * weight / len(batches))


def assert_first_step_is_true(store, network, tolerance=1e-3):
    run = d3ds.open_run(store)
    wanted = token_mean_sketches(network, [DATA[n] for n in run.ledger[0]])
    assert_close(run.watched().sketches(0), wanted, tolerance)


@pytest.mark.parametrize(
    "build",
    [model, gpt2, lora, lambda: recomputing(True), lambda: recomputing(False)],
    ids=["llama", "gpt2", "lora", "reentrant", "not reentrant"],
)
@pytest.mark.parametrize(
    "keywords",
    [
        {"micro_batch_size": 3},
        {"micro_batch_size": 3, "collate_fn": joining_collate},
        {"layout": "auto", "collate_fn": None, "count_fn": None},
        {"layout": "auto", "collate_fn": None, "count_fn": None, "micro_batch_tokens": 20},
    ],
    ids=["padded", "joined by the collator", "one row", "uneven rows"],
)
def test_each_sample_has_its_own_gradient(tmp_path, build, keywords):
    network = build()
    train(network, attached(network, tmp_path, **keywords))
    hooks = [hook for module in network.modules() for hook in module._forward_pre_hooks.values()]
    assert {hook.__module__ for hook in hooks} <= {"d3ds.loading.sharing"}  # none of watch is left
    assert_first_step_is_true(tmp_path, build().eval())


def test_a_loop_may_take_a_steps_micro_batches_in_any_order(tmp_path):
    network = model()
    scheduler = attached(network, tmp_path, micro_batch_size=2)
    for batches in scheduler.by_step():
        weighted = reversed(list(zip(batches, scheduler.loss_weights, strict=True)))
        sum(network(**batch).loss * weight / 3 for batch, weight in weighted).backward()
    assert_first_step_is_true(tmp_path, model())


def test_a_grad_scaler_is_divided_out_and_must_be_known(tmp_path):
    network, scaler = model(), torch.amp.GradScaler("cpu", init_scale=64.0)
    with torch.autocast("cpu", torch.float16):
        scheduler = attached(network, tmp_path / "a", grad_scaler=scaler)
        train(network, scheduler, lambda loss: scaler.scale(loss).backward())
        with pytest.raises(d3ds.D3dsError, match="Give attach grad_scaler"):
            train(network, attached(network, tmp_path / "b"))
    assert_first_step_is_true(tmp_path / "a", model(), 0.02)


@isolated
def trainer_run(folder, schedule, **keywords):
    trainer = make_trainer(folder, schedule, args={"max_steps": 2}, **keywords)
    trainer.train()
    return [line.get("loss") for line in trainer.state.log_history]


@pytest.mark.parametrize(("stage", "layout"), [(None, None), (3, "auto")])
def test_trainer(ranks, tmp_path, stage, layout):
    schedule = WATCH | {"layout": layout, "seed": 0}
    watched = ranks[2].run(trainer_run, tmp_path, schedule, stage=stage)
    plain = ranks[2].run(trainer_run, tmp_path / "plain", schedule | {"watch": False}, stage=stage)
    assert watched == plain
    assert_first_step_is_true(tmp_path, model())


def test_an_operation_in_place_after_a_layer(tmp_path):
    torch.manual_seed(0)
    network = nn.Sequential(nn.Linear(5, 70), nn.ReLU(inplace=True), nn.Linear(70, 3))
    data, first = list(torch.randn(4, 2, 5)), copy.deepcopy(network)
    optimizer = torch.optim.SGD(network.parameters(), lr=0.1)
    for batch in d3ds.attach(
        network, data, optimizer=optimizer, batch_size=4, store=tmp_path, **WATCH
    ):
        network(batch).square().mean().backward()
    run = d3ds.open_run(tmp_path)
    wanted = [sketch_of(first, first(data[n]).square().mean()) for n in run.ledger[0]]
    assert_close(run.watched().sketches(0), np.array(wanted))


@pytest.mark.parametrize("width", [3, 32, 77])
def test_a_fold_is_a_count_sketch(width):
    matrix = Fold("key", width, 32)(torch.eye(width))
    assert (matrix.abs().sum(1) == 1).all() and (matrix.abs().amax(1) == 1).all()
    assert matrix.abs().sum(0).max() == -(-width // 32)


def test_inner_products_are_unbiased():
    torch.manual_seed(0)
    network = nn.Sequential(nn.Linear(70, 50), nn.Linear(50, 90))
    one = {name: torch.rand_like(p) for name, p in network.named_parameters() if p.ndim == 2}
    other = {name: torch.rand_like(value) for name, value in one.items()}
    found = [projected(network, one, seed=n) @ projected(network, other, seed=n) for n in range(99)]
    exact = sum(float((one[name] * other[name]).sum()) for name in one)
    assert abs(np.mean(found) - exact) < 3 * np.std(found) / 99**0.5 < 0.1 * exact


def test_the_head_and_frozen_layers_are_left_out():
    assert all("lora_" in layer.name for layer in Projection(lora(), None, 0).layers)
    assert len(Projection(model(), None, 0).layers) == 7


def test_what_cannot_work_is_refused_by_attach(tmp_path):
    with pytest.raises(d3ds.D3dsError, match=r"trains no torch\.nn\.Linear"):
        attached(nn.Embedding(3, 3), tmp_path)


def test_what_shows_only_in_a_pass_is_refused_in_the_first_step(tmp_path):
    def joined_blindly(batch):
        return {key: joining_collate(batch)[key] for key in ("input_ids", "labels")}

    network = model()
    with pytest.raises(d3ds.D3dsError, match="position_ids do not tell"):
        train(network, attached(network, tmp_path, collate_fn=joined_blindly))
    with pytest.raises(d3ds.D3dsError, match="no backward pass"):
        train(model(), attached(network, tmp_path))
    assert not list(tmp_path.rglob("*.bin"))


def test_a_later_step_with_no_gradient_or_an_overflow_has_no_sketches(tmp_path):
    network, factors = model(), iter([1, None, torch.inf, 1])

    def backward(loss):
        if factor := next(factors):
            (factor * loss).backward()

    with logged_messages() as messages:
        train(network, attached(network, tmp_path, steps=4), backward)
    watched = d3ds.open_run(tmp_path).watched()
    assert [np.isnan(watched.sketches(n)).mean() for n in range(4)] == [0, 1, 1, 0]
    assert watched.source_samples.tolist() == [[12]]
    assert sum("step 2 has no sketches" in message for message in messages) == 1
