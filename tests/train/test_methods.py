"""Static orders, mixtures, selection and weighting in the trainer."""

import json

import numpy as np
import pytest
import torch
import zarr

from d3ds.config.loading import load_config
from d3ds.data.samples.sample import collate
from d3ds.errors import D3dsError
from d3ds.experimental.dynamic_loss import dynamic_weights
from d3ds.job.job import Job
from d3ds.model.build import build_model
from d3ds.store.contents import ledger
from tests.support.orders import batches
from tests.support.runs import (
    LLAMA,
    assert_equal_to_rounding,
    cli,
    metrics_of,
    samples_of,
    train_on_rank,
    write_chats,
    write_config,
    write_records,
)


def fresh(config):
    job = Job(load_config(config), ranks=1)
    torch.manual_seed(0)
    return job, build_model(job.config.model, job.architecture)


def loss_of(model, corpus, ids):
    return model(**collate([corpus[i] for i in ids], pad_id=256), use_cache=False).loss


@pytest.mark.parametrize(
    "sections",
    [
        {
            "order": {"method": "saw2_jit", "score": "compression"},
            "schedule": {"policy": "balance"},
        },
        {
            "order": {"method": "easy_to_hard", "score": "compression"},
            "schedule": {"estimator": "fisher"},
        },
        {
            "mix": {"temperature": 2, "at": {4: {"letters": 1, "digits": 0}}},
            "schedule": {"policy": ["self_paced", "balance"]},
        },
        {
            "train": {"reweight": "linupper"},
            "schedule": {"policy": "greats", "group_size": 2, "window": 2},
        },
    ],
    ids=["static", "curriculum", "mixture and self-paced", "greats and dynamic loss"],
)
def test_each_family_resumes_on_other_ranks(ranks, tmp_path, sections):
    sections = sections | {
        "train": {"steps": 6, "checkpoint_every": 9, **sections.get("train", {})}
    }
    data = {"target": str(tmp_path / "data" / "digits.valid.jsonl")}
    config = write_config(tmp_path, model=LLAMA, data=data, deepspeed="zero0", **sections)
    assert "finished" in ranks[1].first(train_on_rank, config, f"output={tmp_path / 'whole'}")
    stop_at = 10 if "reweight" in sections["train"] else 4
    assert "stopped after" in ranks[2].first(train_on_rank, config, stop_at=stop_at)
    assert "resuming" in ranks[1].first(train_on_rank, config, "train.micro_batch_size=1")
    assert_equal_to_rounding(tmp_path / "run", tmp_path / "whole")
    assert list(ledger(tmp_path / "run")) == list(ledger(tmp_path / "whole"))


def test_the_ledger_has_what_selection_kept_and_left_out(ranks, tmp_path):
    schedule = {"policy": ["high_loss", "d3"], "window": 2, "estimator": "fisher"}
    config = write_config(tmp_path, model=LLAMA, train={"steps": 4}, schedule=schedule)
    ranks[2].run(train_on_rank, config)
    entries, (job, model) = list(ledger(tmp_path / "run")), fresh(config)
    drawn = batches(job.listed[0].order, 4)
    assert sorted(i for e in entries for i in e["samples"] + e["left_out"]) == sorted(drawn.ravel())
    for candidates, entry in zip(drawn[:2], entries, strict=False):
        by_loss = sorted(candidates, key=lambda i: loss_of(model, job.listed[0].corpus, [i]).item())
        assert set(entry["left_out"]) == set(by_loss[:4])


def test_greats_keeps_what_resembles_the_target(ranks, tmp_path):
    data = {"target": str(tmp_path / "data" / "digits.valid.jsonl")}
    schedule = {"policy": "greats", "window": 1, "sketch_dim": 3500}
    config = write_config(tmp_path, model=LLAMA, data=data, train={"steps": 2}, schedule=schedule)
    ranks[2].run(train_on_rank, config)
    entry, (job, model) = next(ledger(tmp_path / "run")), fresh(config)
    digits = sum(i >= 17 for i in entry["samples"] + entry["left_out"])
    assert sum(i >= 17 for i in entry["samples"]) == min(digits, 4) > 0
    gradient = torch.autograd.grad(
        loss_of(model, job.listed[0].corpus, entry["samples"][:1]), model.parameters()
    )
    store = zarr.open_group(tmp_path / "run" / "sketches.zarr")
    sketch = store["candidate_gradient"][0, 0, int(store["selection"][0, 0, 0])]
    assert np.linalg.norm(sketch) == pytest.approx(
        torch.cat([g.ravel() for g in gradient]).norm().item(), rel=0.1
    )


def test_dynamic_loss_weights_the_global_batch_however_it_is_split(ranks, tmp_path):
    data = {"train": [write_chats(tmp_path / "chats.jsonl", 40)], "seq_len": 80}
    train = {
        "steps": 3,
        "reweight": "linupper",
        "warmup_steps": 1,
        "micro_batch_size": 1,
        "weight_decay": 0,
        "clip": 0,
    }
    config = write_config(
        tmp_path, model=LLAMA, data=data, train=train, schedule={"policy": "shuffle"}
    )
    ranks[2].run(train_on_rank, config)
    (job, model), run = fresh(config), tmp_path / "run"
    corpus = job.listed[0].corpus
    adam = torch.optim.Adam(model.parameters(), betas=(0.9, 0.95))
    for line, ids in zip(metrics_of(run), samples_of(run), strict=True):
        losses = torch.stack([loss_of(model, corpus, [i]) for i in ids]).double()
        counts = torch.tensor([(corpus[i].labels != -100).sum() for i in ids]).double()
        assert line["loss"] == pytest.approx((losses @ counts / counts.sum()).item(), rel=2e-5)
        if line["step"] > 1:
            counts *= torch.from_numpy(dynamic_weights(losses.detach().numpy(), job.config.train))
        (losses @ counts / counts.sum()).backward()
        adam.param_groups[0]["lr"] = line["lr"]
        adam.step()
        adam.zero_grad()


def scores_of(config, *overrides):
    return Job(load_config(config, overrides), ranks=1).listed[0].order.scores().tolist()


def test_scores_that_the_records_have(tmp_path):
    """With its EOS, each text is 24 or 8 tokens, and a sample is 16."""
    texts = [{"text": "a" * n, "q": q} for n, q in [(23, 1), (0, 9), (7, "3"), (23, 0.1), (7, 0.1)]]
    order = {"method": "sort", "score_field": "q"}
    config = write_config(
        tmp_path, data={"train": write_records(tmp_path / "t.jsonl", texts)}, order=order
    )
    assert scores_of(config) == pytest.approx([1, 2, 0.1, 0.1])
    chats = [{"prompt": "p" * n, "completion": "c", "q": n} for n in (3, 99, 1, 2, 4)]
    path = write_records(tmp_path / "c.jsonl", chats)
    assert scores_of(config, f"data.train={path}", "data.seq_len=40") == [
        3,
        1,
        2,
        4,
    ]  # one is dropped
    write_records(tmp_path / "t.jsonl", [*texts, {"text": "x"}])
    with pytest.raises(D3dsError, match=r"t.jsonl, line 6: .* no score"):
        scores_of(config)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["order.method=fold"], "needs either score or score_field"),
        (["order={method: fold, score: nowhere.npz}"], "cannot read the scores in nowhere.npz"),
        (["mix.weights={letters: 1, digit: 1}"], "no source 'digit'; did you mean 'digits'"),
        (["mix.weights={letters: 1}"], "'digits' has no weight"),
        (["mix.weights={letters: -1}"], "mix.weights.letters: should be greater"),
        (["schedule.policy=greats"], "needs a target set: data.target"),
        (["schedule.policy=[d3, greats]"], "list policies as"),
    ],
)
def test_mistakes(tmp_path, overrides, message):
    with pytest.raises(D3dsError, match=message):
        cli("check", write_config(tmp_path), *(f"--set={override}" for override in overrides))


def test_a_warning_where_a_source_repeats_many_times(tmp_path):
    config = write_config(tmp_path, train={"steps": 30})
    assert "times over" not in cli("check", config)
    shown = cli("check", config, "--set", "mix.weights={letters: 3, digits: 1}")
    assert "warning: the source 'letters' will be drawn 5.3 times over\n" in shown


def test_changed_scores_or_length_are_refused_and_a_subset_is_recorded(ranks, tmp_path):
    np.save(scores := tmp_path / "s.npy", np.arange(34))
    order = {"method": "sort", "score": str(scores), "subset": str(tmp_path / "kept.npz")}
    config = write_config(tmp_path, order=order, train={"steps": 4}, schedule={"policy": "shuffle"})
    counts = cli("select", config, "--scores", scores, "--top", 8, "--output", order["subset"])
    assert json.loads(counts) == {"letters": {"kept": 0, "of": 17}, "digits": {"kept": 8, "of": 17}}
    ranks[1].run(train_on_rank, config)
    assert np.ravel(samples_of(tmp_path / "run")).tolist() == [*range(26, 34)] * 2
    assert json.loads(cli("ledger", tmp_path / "run", "--subset")) == {"left_out": list(range(26))}
    with pytest.raises(D3dsError, match="the length, which that order depends on, has changed"):
        cli("check", config, "--set", "train.steps=5")
    np.save(scores, -np.arange(34))
    with pytest.raises(D3dsError, match="order or its scores has changed"):
        cli("check", config)
