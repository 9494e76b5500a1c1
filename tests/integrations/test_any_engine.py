"""Policies that need no gradient, on engines whose gradients d3ds cannot read."""

import numpy as np
import pytest
import torch
import torch.distributed as dist

import d3ds
from tests.support.engines import Setup, error_of
from tests.support.loops import VOCABULARY, mean_loss, numbered, sample_losses
from tests.support.neighbours import isolated


def network():
    torch.manual_seed(0)
    layers = [torch.nn.Embedding(VOCABULARY, 8), torch.nn.Linear(8, 8), torch.nn.Linear(8, 12)]
    return torch.nn.Sequential(*layers)


def built(kind):
    """The model, and the keywords that `attach` needs for it."""
    from torch.distributed import fsdp, optim, tensor

    model, mesh = network(), dist.device_mesh.init_device_mesh("cpu", (dist.get_world_size(),))
    if kind == "DeepSpeed":
        engine = Setup(3, batch=4, micro=2, more={"data_efficiency": {"enabled": True}}).engine(
            model
        )
        return engine, {}
    keywords = {"batch_size": 4}
    if kind == "FSDP1":
        model = fsdp.FullyShardedDataParallel(model, device_id=torch.device("cpu"))
    elif kind.endswith("tensor parallel"):
        grid = dist.init_device_mesh("cpu", (1, mesh.size()), mesh_dim_names=("data", "tensor"))
        plan = {"1": tensor.parallel.ColwiseParallel(), "2": tensor.parallel.RowwiseParallel()}
        tensor.parallel.parallelize_module(model, grid["tensor"], plan)
        keywords["data_group"] = grid.get_group("data")
        if kind.startswith("FSDP2"):
            fsdp.fully_shard(model, mesh=grid["data"])
    else:
        model = torch.nn.parallel.DistributedDataParallel(model)
    if kind == "ZeroRedundancyOptimizer":
        optimizer = optim.ZeroRedundancyOptimizer(model.parameters(), torch.optim.SGD, lr=0.1)
    else:
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1, foreach=False)
    return model, keywords | {"optimizer": optimizer}


def attach(model, keywords, **settings):
    losses = {"loss_fn": mean_loss, "sample_loss_fn": sample_losses}
    return d3ds.attach(model, numbered(48), steps=6, window=3, **losses, **keywords, **settings)


@isolated
def train(kind, store):
    """Returns the numbers of this rank's samples, and why D3 is refused."""
    model, keywords = built(kind)
    seen = []
    for batch in attach(model, keywords, store=store, policy=["high_loss", "balance"]):
        seen.append(batch["number"].tolist())
        if keywords:
            mean_loss(model, batch).backward()
            keywords["optimizer"].step()
            keywords["optimizer"].zero_grad()
        else:
            model.backward(mean_loss(model, batch))
            model.step()
    return seen, error_of(attach, model, keywords, policy="d3")


@pytest.mark.parametrize(
    ("kind", "refusal"),
    [
        ("FSDP1", "FSDP1"),
        ("FSDP2, tensor parallel", "FSDP2 with tensor"),
        ("tensor parallel", "DTensor"),
        ("ZeroRedundancyOptimizer", "ZeroRedundancyOptimizer"),
        ("DeepSpeed", "own data scheduling"),
    ],
)
def test_selection_and_balance_work_with_a_store_and_a_ledger(ranks, tmp_path, kind, refusal):
    (first, error), (second, _) = ranks[2].run(train, kind, tmp_path / "store")
    ranks[2].run(train, "DDP", tmp_path / "reference")
    run, reference = (d3ds.open_run(tmp_path / name) for name in ("store", "reference"))
    trained = first if "tensor" in kind else np.concatenate([first, second], 1).tolist()
    assert run.ledger.tolist() == trained
    np.testing.assert_allclose(
        run.array("sample_loss", 0), reference.array("sample_loss", 0), rtol=1e-5
    )
    assert (run.ledger[:3] == reference.ledger[:3]).all()
    assert refusal in error
    assert "Policies that need no gradients do work" in error


@isolated
def without_a_data_group():
    model, keywords = built("tensor parallel")
    return error_of(attach, model, keywords | {"data_group": None}, policy="shuffle")


def test_ranks_that_share_a_model_must_be_named(ranks):
    assert "Give data_group" in ranks[2].first(without_a_data_group)
