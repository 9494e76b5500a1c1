"""Hugging Face's Trainer and TRL's SFTTrainer, against plain Trainer and plain autograd."""

import random

import numpy as np
import pytest
import torch

from d3ds.store.contents import ledger
from tests.support.engines import error_of
from tests.support.neighbours import (
    assert_same_measurements,
    isolated,
    relative_error,
    stored,
    true_sketch,
)

VOCABULARY, DIM = 20, 200


def model(dropout=0.0):
    from transformers import LlamaConfig, LlamaForCausalLM

    torch.manual_seed(0)
    sizes = {"hidden_size": 8, "intermediate_size": 12, "num_attention_heads": 2}
    config = LlamaConfig(
        vocab_size=VOCABULARY, num_hidden_layers=1, attention_dropout=dropout, **sizes
    )
    return LlamaForCausalLM(config)


def samples():
    """Of uneven lengths, and with a column that the model does not take."""
    draw = random.Random(0)
    rows = [draw.choices(range(1, VOCABULARY), k=draw.randint(3, 12)) for _ in range(28)]
    return [{"input_ids": row, "topic": "unused"} for row in rows]


def collate(batch):
    assert all("topic" not in sample for sample in batch)
    rows = [torch.tensor(sample["input_ids"]) for sample in batch]
    ids = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True)
    return {"input_ids": ids, "labels": ids.masked_fill(ids == 0, -100)}


def masking_collate(batch):
    inputs = collate(batch)
    inputs["input_ids"] *= torch.rand(inputs["input_ids"].shape) > 0.2
    return inputs


def smoothed(outputs, labels, num_items_in_batch):
    logits, targets = outputs.logits[:, :-1].transpose(1, 2), labels[:, 1:]
    total = torch.nn.functional.cross_entropy(logits, targets, reduction="sum", label_smoothing=0.5)
    return total / num_items_in_batch


class Streamed(torch.utils.data.IterableDataset):
    def __iter__(self):
        return iter(samples())


def make_trainer(folder, schedule, kind="scheduled", stage=None, dropout=0.0, args=None, **more):
    import transformers

    import d3ds

    zero = dict.fromkeys(["train_micro_batch_size_per_gpu", "gradient_accumulation_steps"], "auto")
    zero |= {"gradient_clipping": "auto"}
    zero["zero_optimization"] = {"stage": stage, "reduce_bucket_size": 400}
    zero |= more.pop("zero", {})
    args = {
        "max_steps": 6,
        "learning_rate": 0.01,
        "per_device_train_batch_size": 2,
        "gradient_accumulation_steps": 2,
        "logging_steps": 2,
        "save_strategy": "no",
        "disable_tqdm": True,
        "use_cpu": True,
        "deepspeed": None if stage is None else zero,
    } | (args or {})
    parts = {"train_dataset": samples(), "data_collator": collate} | more
    if kind == "plain":
        arguments = transformers.TrainingArguments(folder, **args)
        return transformers.Trainer(model(dropout), arguments, **parts)
    schedule = {"window": 3, "sketch_dim": DIM} | schedule
    if kind == "scheduled":
        network, arguments = model(dropout), transformers.TrainingArguments(folder, **args)
        return d3ds.hf.ScheduledTrainer(network, arguments, schedule=schedule, **parts)

    import datasets
    import tokenizers
    import trl

    words = tokenizers.models.WordLevel({str(n): n for n in range(VOCABULARY)}, unk_token="0")
    return type("Scheduled", (d3ds.hf.ScheduleMixin, trl.SFTTrainer), {})(
        model(dropout),
        trl.SFTConfig(folder, bf16=False, **args),
        train_dataset=more.get("train_dataset") or datasets.Dataset.from_list(samples()),
        processing_class=transformers.PreTrainedTokenizerFast(
            tokenizer_object=tokenizers.Tokenizer(words), eos_token="0"
        ),
        schedule=schedule,
    )


@isolated
def run(folder, schedule, resume=None, **keywords):
    """Returns this rank's weights, and what was logged."""
    trainer = make_trainer(folder, schedule, **keywords)
    trainer.train(resume)
    weights = [getattr(p, "ds_tensor", p).detach().numpy() for p in trainer.model.parameters()]
    lines = [line for line in trainer.state.log_history if "loss" in line]
    own = [{key: line[key] for key in line if "schedule/" not in key} for line in lines]
    return weights, own, [lines[-1], dict(getattr(trainer, "_metrics", {}).get("eval", {}))]


@pytest.mark.parametrize(
    ("stage", "loss"), [(None, None), (None, smoothed), (2, None)], ids=["ddp", "own loss", "zero2"]
)
def test_it_probes_and_trains_as_trainer_would_in_the_ledgers_order(ranks, tmp_path, stage, loss):
    options = {"stage": stage, "compute_loss_func": loss}
    weights, _, (logged, _) = ranks[2].first(run, tmp_path, {}, **options)
    order = [entry["samples"] for entry in ledger(tmp_path)]
    assert sorted(sum(order, [])[:28]) == list(range(28))  # noqa: RUF017
    assert logged["schedule/seconds"] > 0

    in_order = {"train_dataset": [samples()[i] for step in order for i in step]}
    in_order["args"] = {"train_sampling_strategy": "sequential"}
    wanted = ranks[2].first(run, tmp_path / "plain", {}, kind="plain", **options, **in_order)[0]
    for found, same in zip(weights, wanted, strict=True):
        np.testing.assert_array_equal(found, same)

    network, row = model(), stored(tmp_path / "sketches.zarr", "order")[0, 0]
    batch = collate([{"input_ids": samples()[i]["input_ids"]} for i in order[0]])
    targets = (batch["labels"][:, 1:] != -100).sum()
    mean = loss(network(**batch), batch["labels"], targets) if loss else network(**batch).loss
    sketch = stored(tmp_path / "sketches.zarr", "gradient")[0, row]
    assert relative_error(sketch, true_sketch(network, mean, DIM, seed=42)) < 1e-4


def test_under_autotp_it_measures_what_one_rank_does(ranks, tmp_path):
    split = {"stage": 1, "zero": {"tensor_parallel": {"autotp_size": 2}}}
    ranks[2].run(run, tmp_path / "split", {"shadow": True}, **split)
    ranks[1].run(run, tmp_path / "whole", {"shadow": True})
    stores = (tmp_path / name / "sketches.zarr" for name in ("split", "whole"))
    assert_same_measurements(*stores, "gradient", "bend")


EVALUATING = {"eval_strategy": "steps", "eval_steps": 2, "bf16": True}


@pytest.mark.parametrize(
    "options",
    [
        {"eval_dataset": samples()[:4], "args": EVALUATING | {"activation_checkpointing": True}},
        {"stage": 1},
        {"kind": "trl"},
        {"kind": "trl", "stage": 2},
    ],
    ids=["bf16 with evaluations", "zero1", "trl", "trl on zero2"],
)
def test_a_shadow_run_leaves_no_trace_in_weights_or_logs(ranks, tmp_path, options):
    shuffled = ranks[2].first(run, tmp_path / "a", {"policy": "shuffle"}, dropout=0.2, **options)
    shadow = ranks[2].first(run, tmp_path / "b", {"shadow": True}, dropout=0.2, **options)
    np.testing.assert_equal(shadow[:2], shuffled[:2])
    assert not shadow[2][1]  # TRL takes a pass in evaluation mode for an evaluation's


@pytest.mark.parametrize(
    ("size", "options"),
    [
        (2, {}),
        (2, {"stage": 3}),
        (1, {"train_dataset": Streamed()}),
        (1, {"args": {"dataloader_num_workers": 1, "max_steps": -1, "num_train_epochs": 1.5}}),
    ],
    ids=["ddp", "zero3", "stream", "workers"],
)
def test_resume_from_checkpoint_is_exact(ranks, tmp_path, size, options):
    """With dropout and a collator that draws random numbers; within an epoch and at its end."""
    options = options | {"dropout": 0.2, "data_collator": masking_collate}
    options["args"] = options.get("args", {}) | {"save_strategy": "steps", "save_steps": 2}
    whole, entries = ranks[size].run(run, tmp_path, {}, **options), list(ledger(tmp_path))
    for step in (4, 2):
        resumed = ranks[size].run(run, tmp_path, {}, f"{tmp_path}/checkpoint-{step}", **options)
        np.testing.assert_equal([each[:2] for each in resumed], [each[:2] for each in whole])
        assert list(ledger(tmp_path)) == entries


def test_mistakes_are_named(ranks, tmp_path):
    def error(*arguments, **keywords):
        return ranks[1].first(error_of, run, tmp_path, *arguments, **keywords)

    assert "schedule: windw: unknown key" in error({"windw": 3})
    assert "has no d3ds_scheduler.json" in error({}, str(tmp_path))
    assert "decides the order" in error({}, args={"train_sampling_strategy": "sequential"})
