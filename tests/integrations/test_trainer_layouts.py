"""Under Trainer, a layout keeps the gradient or is not used, and ranks train together."""

import warnings

import numpy as np
import pytest
import torch

import d3ds
from tests.integrations.test_hf import VOCABULARY, collate, model, samples
from tests.integrations.test_pairs import dpo_trainer, pairs, tokenizer, weights_of, words
from tests.support.engines import error_of
from tests.support.neighbours import isolated

ARGUMENTS = {
    **{"max_steps": 3, "optim": "sgd", "learning_rate": 0.5, "max_grad_norm": 0},
    **{"per_device_train_batch_size": 4, "gradient_accumulation_steps": 3},
    **{"save_strategy": "no", "disable_tqdm": True, "use_cpu": True, "bf16": False},
}


def trainer_of(kind, folder, schedule):
    import transformers

    class OwnMean(d3ds.hf.ScheduledTrainer):
        def compute_loss(self, model, inputs, **_):
            return model(**inputs).loss

    class OwnForward(transformers.LlamaForCausalLM):
        def forward(self, input_ids, labels, **keywords):
            return super().forward(input_ids, labels=labels)

    def row_mean(outputs, labels, num_items_in_batch):
        return outputs.logits.square().mean()

    def padding_as_targets(batch):
        return {key: collate(batch)["input_ids"] for key in ("input_ids", "labels")}

    network = model()
    if kind == "forward":
        network.__class__ = OwnForward
    if kind == "router":
        sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1}
        sizes |= {"num_attention_heads": 2, "num_key_value_heads": 2, "vocab_size": VOCABULARY}
        config = transformers.MixtralConfig(output_router_logits=True, **sizes)
        network = transformers.MixtralForCausalLM(config)
    if kind == "lora":
        import peft

        network = peft.get_peft_model(network, peft.LoraConfig(task_type="CAUSAL_LM"))
    return (OwnMean if kind == "subclass" else d3ds.hf.ScheduledTrainer)(
        network,
        transformers.TrainingArguments(folder, **ARGUMENTS),
        train_dataset=samples(),
        data_collator=padding_as_targets if kind == "collator" else collate,
        compute_loss_func=row_mean if kind == "function" else None,
        schedule=schedule,
    )


@isolated
def trained(kind, folder, layout):
    """The weights, the number of rows in each pass, and the warnings."""
    trainer, rows = trainer_of(kind, folder, {"policy": "shuffle", "layout": layout}), set()
    trainer.model.get_input_embeddings().register_forward_pre_hook(
        lambda module, given: rows.add(len(given[0])) if module.training else None
    )
    with warnings.catch_warnings(record=True, action="always") as caught:
        trainer.train()
    weights = torch.nn.utils.parameters_to_vector(trainer.model.parameters()).detach().numpy()
    return weights, rows, [str(w.message) for w in caught if w.category is d3ds.ScheduleWarning]


@pytest.mark.parametrize(
    ("kind", "reason"),
    [
        ("subclass", "OwnMean has its own compute_loss"),
        ("function", "has a compute_loss_func"),
        ("forward", "not that of a causal language model of transformers"),
        ("router", "a term for each micro-batch"),
        ("collator", "depend on a batch's padding"),
        ("stock", None),
        ("lora", None),
    ],
)
def test_a_layout_ends_at_the_weights_of_none(ranks, tmp_path, kind, reason):
    wanted, fixed_rows, _ = ranks[1].first(trained, kind, tmp_path / "none", None)
    weights, rows, said = ranks[1].first(trained, kind, tmp_path / "grouped", "grouped")
    np.testing.assert_allclose(weights, wanted, atol=1e-5)
    if reason:
        assert [reason in text for text in said] == [True]
    else:
        assert (said, rows != fixed_rows) == ([], True)


@isolated
def with_common_prefixes(kind, folder, layout):
    """Each step has four samples of each of three long prefixes, and three passes."""
    import datasets
    import transformers
    import trl

    draw = np.random.default_rng(0)
    stems = draw.integers(1, VOCABULARY, (3, 40)).tolist()
    rows = [stems[n % 3] + draw.integers(1, VOCABULARY, 1 + n % 5).tolist() for n in range(12)]
    data = datasets.Dataset.from_dict({"input_ids": rows}).shuffle(seed=0)
    given = {"schedule": {"policy": "shuffle", "layout": layout}, "train_dataset": data}
    if kind == "sft":
        given["train_dataset"] = {"a": data.select(range(5)), "b": data.select(range(5, 12))}
        scheduled = type("Scheduled", (d3ds.hf.ScheduleMixin, trl.SFTTrainer), {})
        arguments = trl.SFTConfig(folder, **ARGUMENTS)
        trainer = scheduled(model(), arguments, processing_class=tokenizer(), **given)
    elif kind == "dpo":
        data = [pair | {"prompt": words(row)} for pair, row in zip(pairs(12), rows, strict=True)]
        options = ARGUMENTS | {"precompute_ref_log_probs": True}
        trainer = dpo_trainer(folder, data, given["schedule"], **options)
    else:
        arguments = transformers.TrainingArguments(folder, **ARGUMENTS)
        trainer = d3ds.hf.ScheduledTrainer(model(), arguments, collate, **given)
    positions = []
    trainer.model.get_input_embeddings().register_forward_pre_hook(
        lambda module, given: positions.append(given[0].numel()) if module.training else None
    )
    trainer.train()
    return weights_of(trainer), positions


@pytest.mark.parametrize("kind", ["trainer", "sft", "dpo"])
def test_samples_with_a_common_prefix_go_to_one_pass(ranks, tmp_path, kind):
    wanted, _ = ranks[1].first(with_common_prefixes, kind, tmp_path / "none", None)
    weights, positions = ranks[1].first(with_common_prefixes, kind, tmp_path / "auto", "auto")
    np.testing.assert_allclose(weights, wanted, atol=1e-5)
    endings = sum(1 + n % 5 for n in range(12))
    answers = sum(len(p["chosen"].split()) + len(p["rejected"].split()) + 2 for p in pairs(12))
    assert len(positions) == 3 * 3
    assert sum(positions) <= 3 * (3 * 40 + endings + answers * (kind == "dpo"))


@isolated
def without_use_cpu(folder):
    import transformers

    arguments = transformers.TrainingArguments(folder, **ARGUMENTS | {"use_cpu": False})
    trainer = d3ds.hf.ScheduledTrainer(model(), arguments, collate, samples())
    return error_of(trainer.train)


def test_cpu_ranks_that_trainer_has_not_joined_are_refused(ranks, tmp_path):
    for error in ranks[2].run(without_use_cpu, tmp_path):
        assert "2 ranks were launched" in error
        assert "use_cpu=True" in error


def test_attach_refuses_launched_ranks_with_no_process_group(monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    network = torch.nn.Linear(2, 2)
    optimizer = torch.optim.SGD(network.parameters())
    with pytest.raises(d3ds.D3dsError, match="2 ranks were launched, but they share no process"):
        d3ds.attach(network, samples(), optimizer=optimizer, batch_size=4)
