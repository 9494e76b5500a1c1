"""`d3ds score`, `select` and `mix`."""

import json
import string
from importlib import import_module

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM

from d3ds.config.loading import load_config
from d3ds.data.samples.scores import read_per_sample
from d3ds.errors import D3dsError
from d3ds.experimental import regmix
from d3ds.experimental.doremi import DoReMi
from d3ds.experimental.proxies import proxy_config
from d3ds.job.job import Job
from d3ds.offline.model_scores import datamodel
from d3ds.offline.select import select
from d3ds.train.stopping import StopRequest
from tests.support.runs import LLAMA, cli, train_on_rank, write_config, write_records, write_text
from tests.train.test_methods import loss_of


def on_rank(job, config, *overrides, **options):
    package = "offline" if job == "model_scores" else "experimental"
    import_module(f"d3ds.{package}.{job}").run(
        load_config(config, overrides), StopRequest(), **options
    )


@pytest.fixture(scope="module")
def trained(ranks, tmp_path_factory):
    """A config whose model is trained, and whose target is digits: the ids from 17 on."""
    folder = tmp_path_factory.mktemp("trained")
    plain = {"train": {"steps": 4}, "schedule": {"policy": "shuffle", "sketch_dim": 1000}}
    ranks[1].run(train_on_rank, write_config(folder, model=LLAMA, deepspeed="zero0", **plain))
    data = {"target": str(folder / "data" / "digits.valid.jsonl")}
    config = write_config(folder, model={"name": str(folder / "run" / "model")}, data=data, **plain)
    return (
        config,
        Job(load_config(config), 1),
        AutoModelForCausalLM.from_pretrained(folder / "run" / "model"),
    )


def read(path, job, kind="scores"):
    return read_per_sample(path, kind, job.listed[0].corpus.parts)


def test_loss_under_a_reference_model_through_the_launcher(trained, tmp_path):
    config, job, model = trained
    cli("score", config, "--method", "loss", "--output", tmp_path / "s", "--limit", 20)
    scores = read(tmp_path / "s", job)
    scored = np.flatnonzero(~np.isnan(scores))
    assert len(scored) == 20
    assert scores[scored] == pytest.approx(
        [loss_of(model, job.listed[0].corpus, [i]).item() for i in scored], rel=1e-4
    )
    order = f"order={{method: sort, score: {tmp_path / 's'}}}"
    with pytest.raises(D3dsError, match="14 of the samples to train on have no score"):
        cli("check", config, "--set", order)
    with pytest.raises(D3dsError, match="nothing for the source 'letters'"):
        cli("check", config, "--set", order, "--set", "data.seq_len=8")


@pytest.mark.parametrize("method", ["influence", "datamodel"])
@pytest.mark.parametrize("batched", [False, True])
def test_scores_from_sketches(ranks, trained, tmp_path, method, batched):
    config, job, model = trained
    options = {"method": method, "output": tmp_path / "s", "limit": None, "batched": batched}
    ranks[2].run(on_rank, "model_scores", config, **options)
    named = model.named_parameters()
    weights = [weight for name, weight in named if "_proj" in name or not batched]

    def gradient(corpus, ids):
        return torch.cat(
            [g.ravel() for g in torch.autograd.grad(loss_of(model, corpus, ids), weights)]
        )

    full = torch.stack([gradient(job.listed[0].corpus, [i]) for i in range(34)]).double()
    exact = full @ gradient(job.target(""), range(5)).double()
    if method == "datamodel":  # the same ridge regression, solved among the samples
        gram = full @ full.T
        exact = torch.linalg.solve(gram + 0.1 * gram.trace() / 1000 * torch.eye(34), exact)
    assert np.corrcoef(read(tmp_path / "s", job), exact)[0, 1] > 0.9


def test_a_datamodel_recovers_the_samples_that_make_up_the_target():
    sketches = np.random.default_rng(0).normal(size=(30, 400)) + 1
    found = datamodel(iter(np.split(sketches, 3)), 2 * sketches[4] - sketches[7])
    assert found == pytest.approx(2 * np.eye(30)[4] - np.eye(30)[7], abs=0.05)


def test_length_compression_and_dsir(tmp_path):
    answers = ["a a a a a a a a a a a a", "the cat sat on a mat", "x = 7 * (y + 2)", "a cat"]
    data = {
        "train": write_records(
            tmp_path / "t.jsonl", [{"prompt": "", "completion": a} for a in answers]
        )
    }
    data |= {
        "target": write_records(
            tmp_path / "g.jsonl", [{"prompt": "", "completion": "z = 7 * (w + 2)"}] * 40
        )
    }
    config, scores = write_config(tmp_path, data=data | {"seq_len": 64}), {}
    for method in ("length", "compression", "dsir"):
        cli("score", config, "--method", method, "--output", tmp_path / method)
        scores[method] = read(tmp_path / method, Job(load_config(config), 1))
    assert np.diff(scores["length"]).tolist() == np.diff([len(a) for a in answers]).tolist()
    assert (scores["compression"].argmin(), scores["dsir"].argmax()) == (0, 2)
    cli("select", config, "--method", "dsir", "--top", 1, "--output", tmp_path / "kept")
    assert read(tmp_path / "kept", Job(load_config(config), 1), "selection").tolist() == [
        0,
        0,
        1,
        0,
    ]


def test_top_threshold_and_sampling_by_importance():
    scores = np.array([1, np.nan, 3, 2, 0])
    assert select(scores, 0.5, None, None).tolist() == [0, 0, 1, 1, 0]
    assert select(scores, None, 1, None).tolist() == [1, 0, 1, 1, 0]
    draws = [select(np.log([0.7, 0.2, 0.1]), 1, None, seed) for seed in range(1000)]
    assert np.mean(draws, axis=0) == pytest.approx([0.7, 0.2, 0.1], abs=0.04)


def test_doremis_update():
    objective = DoReMi(torch.nn.Linear(1, 1), 2)
    objective.update(np.array([np.log(3) * 10, 0]), np.array([10, 5]))
    first = np.array([0.75, 0.25]) * 0.9999 + 0.00005
    assert objective.state["weights"] == pytest.approx(first)
    objective.update(
        np.zeros(2), np.array([0, 5])
    )  # the first domain is absent, and keeps its excess
    assert objective.state["sum"] == pytest.approx(first + np.array([0.9, 0.1]), abs=2e-4)


def test_doremi_favours_what_can_be_learnt_on_any_ranks(ranks, tmp_path):
    """No reference beats the proxy by much on random text, however high the loss is there."""
    train = [
        write_text(tmp_path / f"{name}.jsonl", alphabet, 60)
        for name, alphabet in [("noise", string.printable), ("pattern", "a")]
    ]
    config = write_config(
        tmp_path,
        model=LLAMA,
        data={"train": train},
        train={"steps": 14, "checkpoint_every": 99},
        deepspeed="zero0",
    )
    ranks[1].run(on_rank, "doremi", config, output=tmp_path / "one.json")
    split = [f"output={tmp_path / 'split'}", "train.micro_batch_size=1", "deepspeed=zero2"]
    ranks[2].run(on_rank, "doremi", config, *split, output=tmp_path / "two.json")
    one, two = (
        json.loads((tmp_path / name).read_text())["weights"] for name in ("one.json", "two.json")
    )
    assert one == pytest.approx(two, abs=1e-3)
    assert sum(one.values()) == pytest.approx(1)
    assert one["pattern"] > 0.6
    stage = Job(load_config(config, [f"mix.weights={tmp_path / 'one.json'}"]), 1).listed[0]
    assert stage.draws()[1] / 56 == pytest.approx(one["pattern"], abs=0.01)


@pytest.mark.parametrize("runs", [24, regmix.RUNS_FOR_TREES])
def test_regmix_finds_a_planted_optimum(runs):
    best, prior = np.array([0.6, 0.3, 0.1]), np.ones(3)
    tried = regmix.mixtures(prior, runs, seed=0)
    losses = 3 - np.log(tried + 0.01) @ best + np.random.default_rng(0).normal(0, 0.01, runs)
    assert regmix.best_mixture(prior, tried, losses) == pytest.approx(best, abs=0.12)


def test_regmix_on_real_proxies_favours_what_is_validated(ranks, tmp_path):
    data = {"valid": str(tmp_path / "data" / "digits.valid.jsonl")}
    config = write_config(
        tmp_path,
        model=LLAMA,
        data=data,
        train={"steps": 6, "checkpoint_every": 9},
        deepspeed="zero0",
    )
    ranks[1].run(on_rank, "regmix", config, output=tmp_path / "w.json", runs=5)
    assert json.loads((tmp_path / "w.json").read_text())["weights"]["digits"] > 0.8


def test_a_proxy_is_reused_only_for_the_same_settings_and_data(tmp_path):
    path = write_config(tmp_path)

    def folder(*overrides):
        config = load_config(path, overrides)
        return proxy_config(config, Job(config, 1), "proxy", None).output

    first = folder()
    assert folder("train.log_every=7", "schedule.policy=balance") == first
    changed = [folder("train.seed=9"), folder("train.lr=0.123")]
    for name in ("digits.valid.jsonl", "digits.train.jsonl"):
        write_text(tmp_path / "data" / name, "0123", 50)
        changed.append(folder())
    assert len({first, *changed}) == 5
