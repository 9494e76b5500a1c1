"""Sample losses, `show` and `spikes` on the store of Trainer, TRL and a plain loop."""

import json

import numpy as np
import pytest
import torch

import d3ds
from tests.integrations.test_hf import collate, make_trainer, model, samples
from tests.support.neighbours import isolated
from tests.support.runs import cli


@isolated
def train(folder, **keywords):
    trainer = make_trainer(folder, {"policy": "shuffle"}, **keywords)
    trainer.train()
    return [line for line in trainer.state.log_history if "loss" in line]


@pytest.mark.parametrize("options", [{}, {"stage": 2}, {"kind": "trl"}], ids=str)
def test_trainer_records_by_itself(ranks, tmp_path, options):
    logged = ranks[2].first(train, tmp_path, args={"max_steps": 3, "logging_steps": 1}, **options)
    metrics = d3ds.open_run(tmp_path).metrics
    for name in ("loss", "grad_norm"):
        np.testing.assert_allclose(metrics[name], [line[name] for line in logged], rtol=1e-3)
    shown = [json.loads(line) for line in cli("show", tmp_path, "--step", 1).splitlines()]
    rows = [{"input_ids": samples()[entry["index"]]["input_ids"]} for entry in shown]
    alone = [model()(**collate([row])).loss.item() for row in rows]
    assert len(shown) == 8
    np.testing.assert_allclose([entry["loss"] for entry in shown], alone, rtol=1e-5)


def test_spikes_name_the_index_in_the_dataset_of_trainer(ranks, tmp_path):
    """All rows but one count upward. In the second epoch, the model expects that."""
    rows = [{"input_ids": [1 + (start + n) % 10 for n in range(12)]} for start in range(100)]
    rows[37] = {"input_ids": [19, 3, 15, 1, 12, 7, 7, 18, 2, 11, 16, 5]}
    args = {"max_steps": 50, "learning_rate": 0.03, "gradient_accumulation_steps": 1}
    args["per_device_train_batch_size"] = 4
    ranks[1].run(train, tmp_path, args=args, train_dataset=rows)
    [found] = map(json.loads, cli("spikes", tmp_path).splitlines())
    assert found["index"] == 37
    assert 37 in d3ds.open_run(tmp_path).ledger[found["step"] - 1]


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_a_plain_loop_finds_its_mislabelled_sample(tmp_path, reduction):
    torch.manual_seed(0)
    inputs = torch.randn(800, 2) / 10 + torch.tensor([[1.0, 0], [0, 1]]).repeat(400, 1)
    pairs = list(zip(inputs, torch.arange(800) % 2, strict=True))
    datasets = {"a": pairs[:300], "b": pairs[300:]}
    network = torch.nn.Linear(2, 2)
    network.weight.data = torch.eye(2)
    optimizer, store = torch.optim.SGD(network.parameters(), 0.05), tmp_path / "own.zarr"
    keywords = {"batch_size": 8, "micro_batch_size": 4, "policy": "shuffle", "store": store}
    scheduler = d3ds.attach(network, datasets, optimizer=optimizer, **keywords)
    with pytest.raises(d3ds.D3dsError, match="once for each micro-batch"):
        scheduler.record_loss(torch.zeros(()))
    for batches in scheduler.by_step():
        optimizer.zero_grad()
        if scheduler.step == 69:
            planted = int(scheduler.micro_batches[1].ids[2])
            batches[1][0][2] = 5 - 5 * batches[1][0][2]
        for x, labels in batches:
            loss = torch.nn.functional.cross_entropy(network(x), labels, reduction=reduction)
            scheduler.record_loss(loss)
            (loss.mean() / 2).backward()
        norm = torch.nn.utils.clip_grad_norm_(network.parameters(), 1.0)
        optimizer.step()
        scheduler.record_step(norm)
    [found] = map(json.loads, cli("spikes", store).splitlines())
    source, index = ("a", planted) if planted < 300 else ("b", planted - 300)
    assert (found["step"], found["source"], found["index"]) == (70, source, index)
    run = d3ds.open_run(store)
    np.testing.assert_allclose(run.sample_losses.mean(axis=1), run.metrics["loss"], rtol=1e-5)
    assert run.ledger.ravel()[run.sample_losses.argmax()] == planted
