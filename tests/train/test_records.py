"""What the trainer records of each step, against plain PyTorch in one process."""

import numpy as np
import pytest
import torch

import d3ds
from d3ds.config.loading import load_config
from d3ds.data.samples.sample import collate
from d3ds.job.job import Job
from d3ds.model.build import build_model
from d3ds.store.losses import LossLog, unpack_slices
from tests.support.runs import LLAMA, metrics_of, train_on_rank, write_chats, write_config


def token_losses(model, sample):
    """Of tokens 1 onward; NaN where one is no target."""
    batch = collate([sample], pad_id=256)
    logits, labels = model(**batch, use_cache=False).logits[0, :-1], batch["labels"][0, 1:]
    losses = torch.nn.functional.cross_entropy(logits, labels, reduction="none")
    return losses.masked_fill(labels < 0, torch.nan)


@pytest.mark.parametrize(
    ("size", "overrides"),
    [
        (1, ["deepspeed=zero0", "train.layout=fixed"]),
        (2, ["deepspeed=zero0", "data.packing=true"]),
        (2, ["deepspeed=zero2", "train.layout=grouped", "train.micro_batch_tokens=100"]),
        (2, ["data.packing=true", "train.micro_batch_tokens=200"]),
    ],
    ids=str,
)
def test_losses_and_norms_are_those_of_plain_training(ranks, tmp_path, size, overrides):
    """The run dies after a step that no checkpoint holds, and goes on with other ranks."""
    chats = [write_chats(tmp_path / f"{name}.jsonl", 30, seed=n) for n, name in enumerate("ab")]
    data = {"train": chats, "valid": chats[:1], "seq_len": 96}
    train = {"steps": 4, "batch_size": 6, "micro_batch_size": 3}
    schedule = {"policy": "shuffle"}
    config = write_config(tmp_path, model=LLAMA, data=data, train=train, schedule=schedule)
    assert "InterruptedError" in ranks[size].first(die_in_step, 4, config, *overrides)
    assert "after step 2" in ranks[3 - size].first(train_on_rank, config, *overrides)

    job, run = Job(load_config(config, overrides), ranks=1), d3ds.open_run(tmp_path / "run")
    corpus, lines = job.listed[0].corpus, metrics_of(run.path)
    torch.manual_seed(0)
    model = build_model(job.config.model, job.architecture)
    valid = torch.cat([token_losses(model, sample) for sample in job.valid[""][0]])
    assert lines[0]["initial"]["valid_loss"] == pytest.approx(valid.nanmean().item(), rel=1e-5)
    groups = [
        {"params": [p for p in model.parameters() if (p.ndim > 1) == decays], "weight_decay": rate}
        for decays, rate in [(True, 0.1), (False, 0)]
    ]
    optimizer, log = (
        torch.optim.AdamW(groups, betas=(0.9, 0.95)),
        LossLog(run.path / "sketches.zarr"),
    )
    for step, (line, ids) in enumerate(zip(lines, run.ledger, strict=True)):
        losses = [token_losses(model, corpus[sample]) for sample in ids]
        means = [own.nanmean().item() for own in losses]
        np.testing.assert_allclose(run.sample_losses[step], means, rtol=1e-4)
        for own, slices in zip(losses, unpack_slices(log.samples(step)["slices"]), strict=True):
            by_token = torch.nn.functional.pad(own, (1, 95 - len(own)), value=torch.nan).detach()
            np.testing.assert_allclose(slices, by_token.view(16, 6).nanmean(1), atol=0.07)
        by_source = {}
        for sample, own in zip(ids, losses, strict=True):
            by_source.setdefault(corpus.locate(sample)[0].name, []).append(own)
        wanted = {name: torch.cat(own).nanmean().item() for name, own in by_source.items()}
        assert line["train"] == pytest.approx(wanted, rel=1e-4)
        torch.cat(losses).nanmean().backward()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0).item()
        assert line["grad_norm"] == pytest.approx(norm, rel=1e-3)
        assert np.array(log.series(4))[:, step].tolist() == pytest.approx(
            [line["loss"], norm], rel=1e-3
        )
        for group in optimizer.param_groups:
            group["lr"] = line["lr"]
        optimizer.step()
        optimizer.zero_grad()


def die_in_step(step, config, *overrides):
    def die(module, inputs):
        if getattr(module, "global_steps", None) == step - 1:
            raise InterruptedError

    with torch.nn.modules.module.register_module_forward_pre_hook(die):
        return train_on_rank(config, *overrides)
