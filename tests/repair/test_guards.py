"""Skipped steps and masked tokens, against plain PyTorch."""

import json
import random

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM

from d3ds.config.loading import load_config
from d3ds.data.samples.sample import collate
from d3ds.job.job import Job
from d3ds.model.build import build_model
from d3ds.order.shuffle import shuffled_batches
from d3ds.store.contents import ledger
from tests.support.runs import (
    LLAMA,
    assert_identical,
    cli,
    metrics_of,
    rows_of,
    train_on_rank,
    write_config,
    write_records,
)


def assert_matches_plain_training(config, labels_of=lambda batch: batch["labels"]):
    """Whole batches in the ledger's order. A skipped step is not trained at all."""
    run, job = config.parent / "run", Job(load_config(config), ranks=1)
    torch.manual_seed(0)
    model, corpus = build_model(job.config.model, job.architecture), job.listed[0].corpus
    optimizer = torch.optim.AdamW(model.parameters(), betas=(0.9, 0.95), weight_decay=0)
    for line, entry, rows in zip(metrics_of(run), ledger(run), rows_of(run), strict=True):
        samples = [part[place] for part, place in map(corpus.locate, rows)]
        batch = collate(samples, pad_id=256)
        loss = model(batch["input_ids"], labels=labels_of(batch), use_cache=False).loss
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0).item()
        assert (line["loss"], line["grad_norm"]) == pytest.approx((loss.item(), norm), rel=1e-3)
        optimizer.param_groups[0]["lr"] = line["lr"]
        if not entry.get("skipped"):
            optimizer.step()
        optimizer.zero_grad()
    ids, trained = torch.arange(90, 106)[None], AutoModelForCausalLM.from_pretrained(run / "model")
    torch.testing.assert_close(trained(ids).logits, model(ids).logits, atol=2e-3, rtol=0)


def plain_config(folder, stage=2, data=(), **train):
    train = {"micro_batch_size": 1, "weight_decay": 0, "checkpoint_every": 50} | train
    sections = {"train": train, "data": dict(data), "deepspeed": f"zero{stage}"}
    schedule = {"policy": "shuffle", "sketch_dim": 3500}
    return write_config(folder, model=LLAMA, schedule=schedule, **sections)


@pytest.mark.parametrize("stage", range(4))
def test_a_listed_step_leaves_no_trace(ranks, tmp_path, stage):
    config = plain_config(tmp_path, stage, steps=6, skip_steps=["1", "3-4"])
    assert "finished" in ranks[2].first(train_on_rank, config)
    lines = metrics_of(tmp_path / "run")
    assert [line["step"] for line in lines if "skipped" in line] == [1, 3, 4]
    assert lines[-1]["tokens"] == 3 * 4 * 15
    assert_matches_plain_training(config)
    cli("export", config, "--index", tmp_path / "planned.npy")
    cli("export", tmp_path / "run", "--index", tmp_path / "trained.npy")
    trained = [entry["samples"] for entry in ledger(tmp_path / "run") if "skipped" not in entry]
    assert np.load(tmp_path / "planned.npy").tolist() == trained
    assert np.load(tmp_path / "trained.npy").tolist() == trained


@pytest.mark.parametrize("stage", [2, 3])
def test_an_outlier_is_skipped_alike_after_a_resume(ranks, tmp_path, stage):
    generator = random.Random(0)
    lines = [{"text": "".join(generator.choices("ab", k=15))} for _ in range(160)]
    data = {"train": write_records(tmp_path / "text.jsonl", lines), "valid": []}
    settings = {"steps": 36, "lr": 0.03, "micro_batch_size": 2, "skip_outliers": 2.5}
    config = plain_config(tmp_path, stage, data, **settings)
    batches = shuffled_batches(160, 4, 36, seed=0)
    for index in batches[[30, 32]].ravel():  # a shuffle of one source goes by its size alone
        lines[index] = {"text": "".join(generator.choices("QWERTY", k=15))}
    write_records(tmp_path / "text.jsonl", lines)

    assert "step 31 is skipped" in ranks[1].first(train_on_rank, config)

    skipped = [line["step"] for line in metrics_of(tmp_path / "run") if "skipped" in line]
    assert skipped == [31, 33]
    assert_matches_plain_training(config)
    again = [f"output={tmp_path / 'again'}", "train.checkpoint_every=30"]
    assert "Interrupted" in ranks[1].first(train_on_rank, config, *again, crash_at=67)
    assert "after step 30" in ranks[1].first(train_on_rank, config, *again)
    assert_identical(tmp_path / "again", tmp_path / "run")


def test_long_repeats_are_no_targets_and_are_recorded(ranks, tmp_path):
    texts = ["xy" + "abc" * 4 + "z", "q" * 15, *(f"it is number {n:02}" for n in range(10))]
    records = write_records(tmp_path / "text.jsonl", [{"text": text} for text in texts])
    data = {"train": records, "mask_repeats": 4, "shift_cuts": False}
    config = plain_config(tmp_path, data=data, steps=6)
    assert "finished" in ranks[2].first(train_on_rank, config)

    def labels_of(batch):
        for row in batch["labels"]:
            row[{ord("x"): slice(2, 14), ord("q"): slice(0, 15)}.get(int(row[0]), slice(0))] = -100
        return batch["labels"]

    assert_matches_plain_training(config, labels_of)
    for line, entry in zip(metrics_of(tmp_path / "run"), ledger(tmp_path / "run"), strict=True):
        masked = [index for index in entry["samples"] if index < 2]
        assert line.get("masked_samples", []) == masked
        assert line.get("masked_tokens", 0) == sum([12, 14][index] for index in masked)


@pytest.mark.parametrize("method", ["schedule.policy=d3", "train.reweight=linupper"])
def test_an_excluded_document_has_no_effect_on_a_new_run(ranks, tmp_path, method):
    """Two runs differ only in its text. It fills some samples whole, and shares two."""
    losses = []
    for name, junk in [("run", "JUNK" * 19), ("other", "0123" * 19)]:
        texts = [junk if n == 3 else f"document {n}" for n in range(16)]
        records = write_records(tmp_path / "text.jsonl", [{"text": text} for text in texts])
        (tmp_path / "exclude.jsonl").write_text(json.dumps({"file": records, "line": 4}))
        data = {"train": records, "exclude": str(tmp_path / "exclude.jsonl")}
        config = plain_config(tmp_path, data=data, steps=4)
        log = ranks[1].first(train_on_rank, config, method, f"output={tmp_path / name}")
        assert "finished" in log and "shuffled order" not in log
        losses.append([line["loss"] for line in metrics_of(tmp_path / name)])
    assert losses[0] == losses[1]
