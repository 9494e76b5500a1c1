"""`share_prefixes` in TRL's own trainers, against the same trainers without it.

They keep TRL's defaults, among them its fused head and activation checkpointing, but for bf16.
"""

import numpy as np
import pytest
import torch

import d3ds
from tests.integrations.test_hf import model
from tests.integrations.test_pairs import pairs, positions_of, tokenizer, weights_of
from tests.support.engines import logged_messages
from tests.support.neighbours import isolated

ARGUMENTS = {
    **{"max_steps": 3, "optim": "sgd", "learning_rate": 0.3, "per_device_train_batch_size": 8},
    **{"logging_steps": 1, "save_strategy": "no", "disable_tqdm": True},
    **{"use_cpu": True, "bf16": False},
}
variant = pytest.mark.variant


def data_for(kind):
    """Three prompts of unlike lengths, so that GRPO pads them on the left."""
    import datasets

    prompts = [" ".join(str(1 + (n * k) % 19) for n in range(20 + k)) + " " for k in (3, 5, 11)]
    rows = [pair | {"prompt": prompts[n % 3]} for n, pair in enumerate(pairs(48))]
    if kind != "DPO":
        rows = [{"prompt": row["prompt"], "completion": row["chosen"]} for row in rows]
    if kind == "KTO":
        rows = [row | {"label": n % 2 == 0} for n, row in enumerate(rows)]
    return datasets.Dataset.from_list(rows)


def low_numbers(completion_ids, **_):
    return [-float(np.mean(ids)) for ids in completion_ids]


@isolated
def trained(folder, kind, shares, lora=False, stage=None, **options):
    """The weights, the logs, each pass's positions, and d3ds's messages."""
    import peft
    import trl

    network, given = model(), {"train_dataset": data_for(kind), "processing_class": tokenizer()}
    if kind != "SFT" and not lora:  # TRL loads the reference by the model's name
        network.save_pretrained(folder / "model")  # on rank 0 alone
        torch.distributed.barrier()
        network = str(folder / "model")
    if lora:
        given["peft_config"] = peft.LoraConfig(init_lora_weights=False, task_type="CAUSAL_LM")
    if kind == "GRPO":
        given["reward_funcs"] = low_numbers
        options = {"num_generations": 4, "max_completion_length": 6, "beta": 0.1} | options
    if stage is not None:
        options["deepspeed"] = {
            **dict.fromkeys(["train_micro_batch_size_per_gpu", "gradient_clipping"], "auto"),
            **{"gradient_accumulation_steps": "auto", "zero_allow_untested_optimizer": True},
            "zero_optimization": {"stage": stage, "reduce_bucket_size": 400},
        }
    arguments = getattr(trl, f"{kind}Config")(folder, **ARGUMENTS | options)
    trainer = getattr(trl, f"{kind}Trainer")(network, args=arguments, **given)
    with logged_messages() as said:
        if shares:
            d3ds.share_prefixes(trainer)
        positions = positions_of(trainer)
        trainer.train()
    logs = [line for line in trainer.state.log_history if "loss" in line]
    # Smaller passes are the trial, and the steps of generation.
    return weights_of(trainer), logs, [count for count in positions if count > 24], said


def assert_all_passes_share(kind, positions, plain, steps):
    """Among them are the reference's. Only GRPO's generation reads its prompts as before."""
    shares = np.divide(positions, plain) < 0.75
    assert shares.sum() >= steps and (~shares).sum() <= steps * (kind == "GRPO"), (positions, plain)


CASES = [
    *(pytest.param(kind, {}, id=kind) for kind in ("SFT", "DPO", "KTO", "GRPO")),
    pytest.param("SFT", {"padding_free": True, "max_length": None}, id="joined", marks=variant),
    pytest.param("DPO", {"lora": True}, id="DPO, lora", marks=variant),
    pytest.param("KTO", {"lora": True}, id="KTO, lora", marks=variant),
    pytest.param("GRPO", {"lora": True, "num_iterations": 2}, id="GRPO, lora", marks=variant),
    pytest.param("DPO", {"stage": 3}, id="DPO, zero3", marks=variant),
    pytest.param("GRPO", {"stage": 2}, id="GRPO, zero2", marks=variant),
]


@pytest.mark.parametrize(("kind", "case"), CASES)
def test_a_trainer_ends_with_the_same_weights_and_logs(ranks, tmp_path, kind, case):
    launch = ranks[2 if "stage" in case else 1]
    weights, logs, positions, said = launch.first(trained, tmp_path, kind, True, **case)
    wanted, wanted_logs, plain, _ = launch.first(trained, tmp_path, kind, False, **case)
    assert said == []
    np.testing.assert_allclose(weights, wanted, atol=1e-5)
    assert len(logs) == 3 and logs[-1]["grad_norm"] > 1e-3
    for found, line in zip(logs, wanted_logs, strict=True):
        kept = {key: value for key, value in line.items() if "time" not in key}
        assert {key: found[key] for key in kept} == pytest.approx(kept, rel=1e-4, abs=1e-5)
    assert_all_passes_share(kind, positions, plain, steps=3)


@variant
@pytest.mark.parametrize("kind", ["SFT", "DPO", "KTO", "GRPO"])
def test_it_shares_in_bf16_which_is_trls_default(ranks, tmp_path, kind):
    options = {"bf16": None, "max_steps": 1}
    _, [found], positions, said = ranks[1].first(trained, tmp_path, kind, True, **options)
    _, [wanted], plain, _ = ranks[1].first(trained, tmp_path, kind, False, **options)
    assert said == []
    assert found["grad_norm"] == pytest.approx(wanted["grad_norm"], rel=0.02)
    assert_all_passes_share(kind, positions, plain, steps=1)
