"""Compiled blocks give the results of plain ones, from one graph. dynamo counts its own graphs."""

from contextlib import contextmanager
from functools import partial
from unittest import mock

import numpy as np
import pytest
import torch
import transformers
from torch._dynamo.utils import counters

from d3ds import open_run
from d3ds.loading.opaque_attention import attend_by_document
from d3ds.model.compiling import blocks_of
from tests.integrations.test_hf import make_trainer, model
from tests.support.neighbours import assert_same_measurements, isolated
from tests.support.runs import (
    GPT2,
    LLAMA,
    assert_equal_to_rounding,
    train_on_rank,
    write_chats,
    write_config,
)
from tests.watch.reference import assert_close
from tests.watch.test_models import assert_first_step_is_true, attached, collate, train

variant = partial(pytest.param, marks=pytest.mark.variant)
THREE_LAYERS = LLAMA | {"settings": LLAMA["settings"] | {"num_hidden_layers": 3}}
WATCH = {"policy": "shuffle", "watch": True, "watch_dim": 1024}


@contextmanager
def counting():
    """Yield a function that gives the graphs and the graph breaks so far."""
    torch.compiler.reset()
    counters.clear()
    yield lambda: (counters["stats"]["unique_graphs"], sum(counters["graph_break"].values()))


def train_compiled(config, backend, *overrides):
    with (
        counting() as counts,
        mock.patch("torch.compile", partial(torch.compile, backend=backend)),
    ):
        log = train_on_rank(config, "model.compile=true", *overrides)
        assert "finished" in log, log
        return counts()


def compare(launch, config, *overrides, backend="aot_eager"):
    """Return the compiled run's counts, once it has proved equal to a plain run."""
    plain, run = config.parent / "plain", config.parent / "run"
    assert "finished" in launch.first(train_on_rank, config, *overrides, f"output={plain}")
    counts = launch.first(train_compiled, config, backend, *overrides)
    assert_equal_to_rounding(run, plain)
    return counts


def assert_same_watched(folder, steps):
    found, wanted = (open_run(folder / name).watched() for name in ("run", "plain"))
    for step in range(steps):
        assert_close(found.sketches(step), wanted.sketches(step))


def chats_in(folder, model=THREE_LAYERS, **sections):
    data = {"train": write_chats(folder / "chats.jsonl", 30), "valid": [], "seq_len": 128}
    train = {"steps": 4, "batch_size": 6, "micro_batch_tokens": 150, "lr": 1e-3}
    sections = {"schedule": WATCH} | sections
    return write_config(folder, model=model, data=data, train=train, **sections)


@pytest.mark.parametrize(
    ("backend", "changes"),
    [
        ("aot_eager", ["model.activation_checkpointing=selective"]),
        variant("aot_eager", ["deepspeed=zero1", "model.settings.num_key_value_heads=1"]),
        variant("aot_eager", ["model.lora={}", "model.activation_checkpointing=true"]),
        variant("aot_eager", ["model.architecture=mistral", "model.settings.sliding_window=9",
                              "model.settings.num_key_value_heads=1"]),
        variant("inductor", []),
    ],
)  # fmt: skip
def test_one_graph_serves_rows_of_any_documents(ranks, tmp_path, backend, changes):
    assert compare(ranks[2], chats_in(tmp_path), *changes, backend=backend) == (1, 0)
    assert_same_watched(tmp_path, 4)


@pytest.mark.parametrize("checkpointing", [variant("true"), "false"])
def test_a_context_ramp_has_one_graph_and_its_probes_one(ranks, tmp_path, checkpointing):
    train = {"steps": 6, "context_ramp": {"start": 4, "steps": 4}}
    schedule = {"estimator": "fisher", "window": 2}
    config = write_config(tmp_path, model=THREE_LAYERS, train=train, schedule=schedule)
    graphs, breaks = compare(ranks[2], config, f"model.activation_checkpointing={checkpointing}")
    assert (graphs, breaks) == (2, 0)
    stores = (tmp_path / name / "sketches.zarr" for name in ("run", "plain"))
    assert_same_measurements(*stores, "gradient", "gradient_squared", tolerance=1e-4)


def gathered_after_forward(folder):
    """Count the weights that a graph keeps for its backward pass, beyond what ZeRO-3 keeps."""
    held = []

    def note(tensor):
        held.append(sorted(tensor.shape) == [16, 24] and type(tensor) is torch.Tensor)
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        train_compiled(folder / "config.yaml", "aot_eager")
    return len(held), sum(held)


@pytest.mark.variant
def test_a_graph_saves_no_view_of_a_weight_that_zero3_lets_go(ranks, tmp_path):
    write_config(tmp_path, model=LLAMA, train={"steps": 1}, schedule={"policy": "shuffle"})
    saved, views = ranks[2].first(gathered_after_forward, tmp_path)
    assert saved and not views


@pytest.mark.variant
def test_dropout_needs_no_other_graph(ranks, tmp_path):
    gpt2 = GPT2 | {"settings": GPT2["settings"] | {"n_layer": 2}}
    assert ranks[2].first(train_compiled, chats_in(tmp_path, gpt2), "aot_eager") == (1, 0)


@pytest.mark.parametrize(("window", "dropout"), [(None, 0.0), (3, 0.0), (None, 0.5)])
def test_attention_by_document(window, dropout):
    torch.manual_seed(0)
    sizes = ((1, heads, 9, 2) for heads in (4, 2, 2))
    inputs = [torch.randn(size, dtype=torch.float64, requires_grad=True) for size in sizes]

    def attend(*tensors):
        torch.manual_seed(1)
        bounds = torch.tensor(2 * [[0, 1, 6, 6, 9]])
        return attend_by_document(*tensors, bounds, 0.3, window, dropout)

    assert torch.autograd.gradcheck(attend, inputs, fast_mode=True)
    document, back = np.repeat([0, 1, 2], [1, 5, 3]), np.arange(9)[:, None] - np.arange(9)
    sees = torch.tensor((document[:, None] == document) & (back >= 0) & (back < (window or 9)))
    query, key, value = (t.repeat_interleave(4 // t.shape[1], 1) for t in inputs)
    wanted = (0.3 * query @ key.mT).masked_fill(~sees, -torch.inf).softmax(-1) @ value
    assert torch.allclose(attend(*inputs), wanted.transpose(1, 2)) == (not dropout)


def users_model():
    torch.manual_seed(0)
    sizes = {"n_embd": 16, "n_layer": 2, "n_head": 2, "vocab_size": 20, "use_cache": False}
    dropout = dict.fromkeys(["resid_pdrop", "embd_pdrop", "attn_pdrop"], 0.0)
    return transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes, **dropout))


@pytest.mark.parametrize("how", ["blocks", variant("recomputed blocks"), variant("whole")])
def test_watch_sees_into_what_a_user_has_compiled_and_run(tmp_path, how):
    def even(samples):
        ids = collate(samples)["input_ids"]
        ids = torch.nn.functional.pad(ids, (0, 12 - ids.shape[1]))
        return {"input_ids": ids, "labels": ids.masked_fill(ids == 0, -100)}

    network, keywords = users_model(), {"micro_batch_size": 3, "steps": 2, "collate_fn": even}
    if how == "recomputed blocks":
        network.activation_checkpointing_enable({"use_reentrant": False})
        keywords |= {"policy": "d3", "estimator": "fisher", "window": 2}
    with counting() as counts:
        if how == "whole":
            network = torch.compile(network, backend="aot_eager")
        for block in blocks_of(network) if how != "whole" else ():
            block.compile(backend="aot_eager", fullgraph=True)
        network(**even([{"input_ids": [1, 2]}] * 3))
        train(network, attached(network, tmp_path, **keywords))
        assert how == "whole" or counts() == (2, 0)
    assert_first_step_is_true(tmp_path, users_model())


@isolated
def compiled_trainer(folder):
    trainer = make_trainer(folder, WATCH | {"layout": "auto", "seed": 0}, args={"max_steps": 2})
    with counting() as counts:
        for block in blocks_of(trainer.model):
            block.compile(backend="aot_eager", dynamic=True)
        trainer.train()
        return counts()


@pytest.mark.variant
def test_watch_sees_into_the_compiled_blocks_of_a_trainer(ranks, tmp_path):
    graphs, breaks = ranks[2].first(compiled_trainer, tmp_path)
    assert graphs and not breaks
    assert_first_step_is_true(tmp_path, model())
