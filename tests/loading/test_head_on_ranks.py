"""The tiled head under each engine, in `d3ds train` and in Trainer."""

from unittest.mock import patch

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch.distributed import fsdp

import d3ds
from d3ds.backends.deepspeed.state import whole_state_dict
from d3ds.loading import tiles
from d3ds.loading.losses import token_losses
from d3ds.model.loss import language_loss
from tests.integrations.test_trainer_layouts import ARGUMENTS
from tests.loading.test_head import TILE, VOCABULARY, assert_close, batch_of, each_token, network
from tests.support.engines import Setup
from tests.support.neighbours import isolated
from tests.support.runs import (
    LLAMA,
    assert_equal_to_rounding,
    summary_of,
    train_on_rank,
    write_chats,
    write_config,
)

# The share of its tokens that each of two ranks trains, in each step.
SHARES = [(1, 0.2), (0, 0.7), (0.4, 0.6), (0.5, 0), (0.3, 1)]
WHOLE, WEIGHTED = 2, 4  # the steps that take whole logits, and that weight the tokens
RELEASED = {"stage3_max_reuse_distance": 0, "stage3_max_live_parameters": 0}


def counting_tiles(function, *arguments, fewest=VOCABULARY):
    """Returns the function's result, and how many tiled losses it took."""
    with (
        patch("d3ds.loading.head.FEWEST_TOKENS", fewest),
        patch.object(tiles, "tokens_in_a_tile", lambda *_, **__: TILE),
        patch.object(tiles._TiledLosses, "apply", wraps=tiles._TiledLosses.apply) as apply,
    ):
        return function(*arguments), apply.call_count


def variants(*cases):
    return [pytest.param(*case, marks=pytest.mark.variant) for case in cases]


def sgd(model):
    return torch.optim.SGD([p for p in model.parameters() if p.requires_grad], lr=0.1)


@isolated
def trained_weights(engine, name):
    """A loop with whole logits meets tiled probes, so one step is of that kind."""
    model = network(name)
    if engine.startswith("zero"):
        zero = {} if "prefetch" in engine else RELEASED
        model = Setup(int(engine[4]), batch=2, zero=zero).engine(model, sgd)
    elif engine == "ddp":
        model = torch.nn.parallel.DistributedDataParallel(model, find_unused_parameters=True)
    else:
        for module in [model.lm_head] * (engine == "fsdp, head apart") + [model]:
            fsdp.fully_shard(module, reshard_after_forward=True)
    optimizer = None if engine.startswith("zero") else sgd(model)
    for step, shares in enumerate(SHARES):
        batch = batch_of(2 * step + dist.get_rank(), shares[dist.get_rank()])
        if step == WEIGHTED:
            loss = token_losses(model, batch)[0][0].mean()
        else:
            loss = model(**batch).loss if step == WHOLE else language_loss(model, batch)
        if optimizer is None:
            model.backward(loss)
            model.step()
        else:
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
    weights = whole_state_dict(model) if optimizer is None else model.state_dict()
    return {
        key.removeprefix("module."): getattr(value, "full_tensor", value.detach)().numpy()
        for key, value in (weights or {}).items()
    }


@pytest.mark.parametrize(
    ("engine", "name"),
    [
        *[("zero3", "tied"), ("zero3", "lora"), ("zero3, prefetch", "frozen")],
        ("fsdp, head apart", "bias"),
        *variants(*(("zero3", name) for name in ("bias", "capped", "frozen", "rows"))),
        *variants(("fsdp, head apart", "frozen"), ("fsdp, head apart", "lora"), ("fsdp", "tied")),
        *variants(("zero3, prefetch", "tied"), ("zero2", "tied"), ("ddp", "lora")),
    ],
)
def test_ranks_with_uneven_targets_or_none_train_as_plain_pytorch(ranks, engine, name):
    found, tiled = ranks[2].first(counting_tiles, trained_weights, engine, name)
    model, start = network(name), network(name).state_dict()
    optimizer = sgd(model)
    for step, shares in enumerate(SHARES):
        optimizer.zero_grad()
        for rank, share in enumerate(shares):
            losses = each_token(model, batch_of(2 * step + rank, share))
            mean = losses.sum() / losses.count_nonzero().clamp(min=1)
            (losses[0].mean() if step == WEIGHTED else mean).div(2).backward()
        optimizer.step()
    assert tiled == len(SHARES) - 1
    for key, wanted in model.named_parameters():
        if wanted.requires_grad:
            assert_close(torch.from_numpy(found[key]) - start[key], wanted - start[key], 1e-3)


def tiled_and_plain_runs(launch, folder, *settings):
    """Probes, `watch`, validation and each sample's loss all go through the head."""
    chats = [write_chats(folder / f"{name}.jsonl", 12, seed=n) for n, name in enumerate("ab")]
    config = write_config(
        folder,
        model=LLAMA | {"settings": LLAMA["settings"] | {"vocab_size": VOCABULARY}},
        data={"train": chats[:1], "valid": chats[1:], "seq_len": 128},
        train={"steps": 3, "batch_size": 4, "lr": 1e-3, "precision": "fp32"},
        schedule={"window": 3, "watch": True, "shadow": True},
    )
    for name, fewest in [("tiled", VOCABULARY), ("plain", VOCABULARY + 1)]:
        arguments = train_on_rank, config, f"output={folder / name}", *settings
        log, tiled = launch.first(counting_tiles, *arguments, fewest=fewest)
        assert "finished" in log, log
        assert bool(tiled) == (name == "tiled")
    return folder / "tiled", folder / "plain"


@pytest.mark.parametrize(
    "settings", [(), pytest.param(["train.reweight=linupper"], marks=pytest.mark.variant)], ids=str
)
def test_a_run_records_and_trains_as_with_whole_logits(ranks, tmp_path, settings):
    tiled, plain = tiled_and_plain_runs(ranks[2], tmp_path, *settings)
    assert_equal_to_rounding(tiled, plain)
    assert summary_of(tiled)["valid_loss"] == pytest.approx(summary_of(plain)["valid_loss"])
    found, wanted = (d3ds.open_run(run) for run in (tiled, plain))
    assert np.isfinite(found.sample_losses).all()
    assert_close(*(torch.tensor(run.array("gradient", 0)) for run in (found, wanted)), 1e-4)


@isolated
def trainer_run(folder, kind, arguments):
    import transformers

    class OwnLoss(d3ds.hf.ScheduledTrainer):
        def compute_loss(self, model, inputs, **_):
            return model(**inputs).logits.square().mean()

    batches = [batch_of(seed) for seed in range(8)]
    samples = [{key: batch[key][row] for key in batch} for batch in batches for row in range(3)]
    trainer = (OwnLoss if kind == "own loss" else d3ds.hf.ScheduledTrainer)(
        network("capped"),
        transformers.TrainingArguments(folder, **ARGUMENTS | {"learning_rate": 0.05} | arguments),
        train_dataset=samples,
        schedule={"policy": "shuffle"},
    )
    trainer.train()
    weights = torch.cat([p.detach().ravel() for p in trainer.model.parameters()])
    return weights.numpy(), d3ds.open_run(folder).sample_losses


@pytest.mark.parametrize(
    ("kind", "arguments"),
    [
        ("stock", {}),
        ("own loss", {}),
        *variants(("stock", {"bf16": True}), ("smoothed", {"label_smoothing_factor": 0.1})),
    ],
    ids=str,
)
def test_trainer_tiles_the_head_where_it_reads_only_the_loss(ranks, tmp_path, kind, arguments):
    (found, tiled), (wanted, _) = (
        ranks[2].first(counting_tiles, trainer_run, tmp_path / str(n), kind, arguments, fewest=n)
        for n in (VOCABULARY, VOCABULARY + 1)
    )
    assert tiled == (9 if kind == "stock" else 0)
    tolerance = 2e-2 if arguments.get("bf16") else 1e-4
    start = torch.cat([p.detach().ravel() for p in network("capped").parameters()])
    assert_close(*(torch.from_numpy(run[0]) - start for run in (found, wanted)), tolerance)
    np.testing.assert_allclose(found[1], wanted[1], rtol=tolerance)
