"""The layout in `d3ds train`, on real ranks."""

import re

import numpy as np
import pytest
import torch
import transformers

from d3ds import D3dsError
from d3ds.config.loading import load_config
from d3ds.job.job import Job
from d3ds.order.mixture import Mixture
from tests.support.runs import (
    LLAMA,
    assert_equal_to_rounding,
    assert_identical,
    cli,
    metrics_of,
    samples_of,
    summary_of,
    train_on_rank,
    write_chats,
    write_config,
    write_records,
)


@pytest.fixture
def config(tmp_path):
    chats = [write_chats(tmp_path / f"{name}.jsonl", 24, seed=n) for n, name in enumerate("abc")]
    data = {"train": chats[:2], "valid": chats[2:], "seq_len": 128}
    train = {"steps": 4, "batch_size": 8, "micro_batch_size": 2, "lr": 1e-3}
    return write_config(tmp_path, model=LLAMA, data=data, train=train, schedule={"window": 2})


def test_every_layout_trains_alike_on_any_ranks(ranks, config, tmp_path, monkeypatch):
    def run(name, size, *overrides):
        log = ranks[size].first(train_on_rank, config, f"output={tmp_path / name}", *overrides)
        assert "finished" in log, log
        return tmp_path / name

    fixed, auto = run("fixed", 2, "train.layout=fixed"), run("auto", 2)
    bounded = run("bounded", 2, "train.micro_batch_tokens=128", "deepspeed=zero2")
    grouped = run("grouped", 1, "train.layout=grouped", "train.micro_batch_tokens=200")
    for other in (auto, bounded, grouped):
        assert_equal_to_rounding(other, fixed)
        assert summary_of(other)["valid_loss"] == pytest.approx(summary_of(fixed)["valid_loss"])
    assert summary_of(auto)["padding"] == 1 < summary_of(fixed)["padding"]
    # `check` predicts from random samples. Given the trained ones, it must be exact.
    monkeypatch.setattr(Mixture, "typical_ids", lambda *_: np.ravel(samples_of(fixed)))
    predicted = re.findall(r"padding (\S+), waiting ([\d.]+)", cli("check", config, "--ranks", 2))
    measured = [[summary_of(each)[key] for key in ("padding", "waiting")] for each in (auto, fixed)]
    np.testing.assert_allclose(np.array(predicted, float), measured, atol=0.006)


def test_steps_with_varying_passes_resume_exactly_with_weighted_samples(ranks, config, tmp_path):
    settings = (
        "train.micro_batch_tokens=150",
        "train.reweight=linupper",
        "schedule.policy=shuffle",
    )
    ranks[2].run(train_on_rank, config, f"output={tmp_path / 'whole'}", *settings)
    assert "Stopped" in ranks[2].first(train_on_rank, config, *settings, stop_at=12)
    ranks[2].run(train_on_rank, config, *settings)
    assert_identical(tmp_path / "run", tmp_path / "whole")
    ranks[1].run(
        train_on_rank, config, f"output={tmp_path / 'a'}", "train.layout=fixed", *settings[1:]
    )
    assert_equal_to_rounding(tmp_path / "run", tmp_path / "a")


def test_separate_documents_gives_the_loss_of_each_piece_by_itself(ranks, tmp_path):
    generator = np.random.default_rng(0)
    texts = ["".join(generator.choice(list("abc"), generator.integers(1, 40))) for _ in range(30)]
    files = [
        write_records(tmp_path / f"t.{n}.jsonl", [{"text": t} for t in texts[n::2]]) for n in (0, 1)
    ]
    data = {"train": files, "valid": files, "seq_len": 24, "separate_documents": True}
    config = write_config(tmp_path, model=LLAMA, data=data, train={"steps": 3})
    ranks[2].run(train_on_rank, config)
    corpus = Job(load_config(config), 1).listed[0].corpus
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "run" / "model")
    sums, squares = np.zeros(2), []
    for index in range(len(corpus)):
        ids = corpus[index].input_ids
        pieces = np.split(ids, np.flatnonzero(ids[:-1] == model.config.eos_token_id) + 1)
        squares.append([24, sum(len(piece) ** 2 for piece in pieces)])
        for piece in (torch.from_numpy(piece)[None] for piece in pieces if len(piece) > 1):
            sums += np.multiply([model(piece, labels=piece).loss.item(), 1], piece.numel() - 1)
    assert corpus.lengths(np.arange(len(corpus))).tolist() == squares
    assert metrics_of(tmp_path / "run")[-1]["valid_loss"] == pytest.approx(sums[0] / sums[1])


@pytest.mark.parametrize("packing", [False, True])
def test_the_index_gives_the_lengths_of_the_samples(config, packing):
    corpus = (
        Job(load_config(config, [f"data.packing={packing}", "data.seq_len=100"]), 1)
        .listed[0]
        .corpus
    )
    ids = np.random.default_rng(0).permutation(len(corpus))
    assert corpus.lengths(ids)[:, 0].tolist() == [len(corpus[n].input_ids) for n in ids]


@pytest.mark.parametrize(
    ("overrides", "words"),
    [
        (["train.micro_batch_tokens=100"], "cannot hold one sample"),
        (["train.micro_batch_tokens=200", "train.layout=fixed"], "other than 'fixed'"),
        (["train.layout=unpadded", "model.settings.attn_implementation=eager"], "not SDPA"),
    ],
)
def test_check_refuses_what_would_fail(config, overrides, words):
    with pytest.raises(D3dsError, match=words):
        cli("check", config, *(f"--set={each}" for each in overrides))
