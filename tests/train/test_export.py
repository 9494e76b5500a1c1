"""What a run hands back, and how its model is built and fed, on real ranks."""

import json
import threading
from unittest import mock

import pytest
import torch
import transformers
from transformers import AutoModelForCausalLM, AutoTokenizer

from d3ds.config.loading import load_config
from d3ds.data.tokens.tokenizer import load_tokenizer
from d3ds.job.job import Job
from tests.support.runs import (
    GPT2,
    LLAMA,
    assert_identical,
    metrics_of,
    summary_of,
    train_on_rank,
    write_chats,
    write_config,
    write_records,
)

TIED = LLAMA | {"settings": LLAMA["settings"] | {"tie_word_embeddings": True}}
SHUFFLE = {"policy": "shuffle"}


def patched_training(target, value, *arguments, **keywords):
    with mock.patch(target, value):
        return train_on_rank(*arguments, **keywords)


def exported_loss(config, run):
    """The next-token loss of `model/` on the validation data, one sample at a time."""
    network, total, targets = AutoModelForCausalLM.from_pretrained(run / "model"), 0, 0
    for part in Job(load_config(config), ranks=1).valid[""]:
        for sample in part:
            logits = network(torch.from_numpy(sample.input_ids)[None]).logits[0, :-1].float()
            labels = torch.from_numpy(sample.labels[1:])
            total += torch.nn.functional.cross_entropy(logits, labels, reduction="sum").item()
            targets += int((labels != -100).sum())
    return total / targets


@pytest.mark.parametrize(
    ("model", "targets"),
    [(TIED, ["q_proj", "lm_head"]), (TIED, ["embed_tokens"]), (GPT2, ["wte", "lm_head"])],
)
def test_a_tied_model_with_adapters_on_its_ends_is_exported_whole(ranks, tmp_path, model, targets):
    model = model | {"lora": {"targets": targets}}
    config = write_config(tmp_path, model=model, train={"steps": 4, "lr": 0.05}, schedule=SHUFFLE)
    assert "finished" in ranks[1].first(train_on_rank, config)
    run = tmp_path / "run"
    assert exported_loss(config, run) == pytest.approx(summary_of(run)["valid_loss"], rel=1e-5)


def test_a_wrong_export_is_not_published_and_loses_no_training(ranks, tmp_path):
    model = TIED | {"lora": {"targets": ["lm_head"]}}
    config = write_config(tmp_path, model=model, train={"steps": 2, "lr": 0.05}, schedule=SHUFFLE)
    log = ranks[2].first(patched_training, "d3ds.model.saving._untie_if_adapted", id, config)
    run = tmp_path / "run"
    assert "is not the trained model" in log
    assert not (run / "model").exists()
    assert not (run / "summary.json").exists()
    assert "after step 2" in ranks[2].first(train_on_rank, config)
    assert exported_loss(config, run) == pytest.approx(metrics_of(run)[-1]["valid_loss"], rel=1e-5)


def test_generate_stops_at_the_token_that_ends_a_trained_answer(ranks, tmp_path):
    """The base model ends texts with one token and turns with another, as Qwen2.5's does."""
    base, tokenizer = tmp_path / "base", load_tokenizer("bytes").for_transformers()
    tokenizer.add_special_tokens({"additional_special_tokens": ["<|end|>"]})
    tokenizer.chat_template = (
        "{% for m in messages %}{{ m.role }}:{{ m.content }}<|end|>\n{% endfor %}"
        "{{ 'assistant:' if add_generation_prompt }}"
    )
    tokenizer.save_pretrained(base)
    torch.manual_seed(0)
    architecture = transformers.LlamaConfig(**LLAMA["settings"], vocab_size=258, eos_token_id=256)
    transformers.LlamaForCausalLM(architecture).save_pretrained(base)
    settings = {"eos_token_id": 256, "temperature": 0.6}  # transformers would refuse to save these
    (base / "generation_config.json").write_text(json.dumps(settings))
    chats = write_records(tmp_path / "chats.jsonl", [{"prompt": "hi", "completion": "yo"}] * 8)
    config = write_config(
        tmp_path,
        model={"name": str(base)},
        data={"train": [chats], "valid": [], "seq_len": 32},
        train={"steps": 25, "lr": 0.03, "checkpoint_every": 99},
        schedule=SHUFFLE,
        deepspeed="zero0",
    )
    assert "finished" in ranks[1].first(train_on_rank, config)
    folder = tmp_path / "run" / "model"
    network, tokenizer = (
        kind.from_pretrained(folder) for kind in (AutoModelForCausalLM, AutoTokenizer)
    )
    prompt = tokenizer.apply_chat_template(
        [{"role": "user", "content": "hi"}], add_generation_prompt=True, return_tensors="pt"
    )
    answer = network.generate(**prompt, max_new_tokens=10)[0, prompt["input_ids"].shape[1] :]
    assert tokenizer.decode(answer) == "yo<|end|>"
    assert network.generation_config.temperature == 0.6


@pytest.mark.parametrize("steps", [2, 12])
@pytest.mark.parametrize("valid", [True, False])
def test_a_run_that_diverges_keeps_finite_weights_and_never_finishes(ranks, tmp_path, steps, valid):
    train = {"steps": steps, "lr": 300, "keep_checkpoints": 1, "checkpoint_every": 1}
    data = {} if valid else {"valid": []}
    config = write_config(
        tmp_path, model=LLAMA, train=train, data=data, deepspeed="zero0", schedule=SHUFFLE
    )
    log, run = ranks[1].first(train_on_rank, config), tmp_path / "run"
    assert "DivergedError" in log
    assert not (run / "model").exists()
    assert not (run / "summary.json").exists()
    [saved] = run.glob("checkpoints/*/*model_states.pt")
    weights = torch.load(saved, weights_only=False)["module"]
    assert all(tensor.isfinite().all() for tensor in weights.values())


@pytest.mark.parametrize("more", [{}, {"lora": {"targets": ["q_proj"]}}], ids=["whole", "lora"])
def test_a_routers_loss_is_trained_but_not_reported(ranks, tmp_path, more):
    experts = {"num_local_experts": 4, "output_router_logits": True, "router_aux_loss_coef": 0.5}
    settings = LLAMA["settings"] | experts | {"num_key_value_heads": 2}
    model = {"architecture": "mixtral", "settings": settings} | more
    chats = write_chats(tmp_path / "chats.jsonl", 8)
    config = write_config(
        tmp_path,
        model=model,
        data={"train": [chats], "valid": [chats], "seq_len": 96},
        train={"steps": 3, "batch_size": 8, "micro_batch_size": 2, "eval_every": 1},
    )
    assert "finished" in ranks[2].first(train_on_rank, config)
    run = tmp_path / "run"
    assert exported_loss(config, run) == pytest.approx(summary_of(run)["valid_loss"], rel=1e-5)
    first, second, _ = metrics_of(run)  # a batch is all the data, so these two are one quantity
    assert second["loss"] == pytest.approx(first["valid_loss"], rel=1e-5)
    changes = ["model.activation_checkpointing=true", f"output={tmp_path / 'recomputed'}"]
    ranks[2].run(train_on_rank, config, *changes)
    assert_identical(run, tmp_path / "recomputed")


def train_as_if_large(*arguments, **keywords):
    return patched_training("d3ds.train.engine._PARTITIONED_FROM", 1000, *arguments, **keywords)


def test_only_a_large_new_model_is_built_partitioned_unasked(ranks, tmp_path):
    config = write_config(tmp_path, model=LLAMA, train={"steps": 1}, schedule=SHUFFLE)

    def train(name, how, *changes, **keywords):
        ranks[2].run(how, config, f"output={tmp_path / name}", *changes, **keywords)
        return tmp_path / name

    whole = train("whole", train_on_rank, "model.partitioned=false")
    partitioned = train("partitioned", train_on_rank, "model.partitioned=true")
    assert metrics_of(whole) != metrics_of(partitioned)
    assert_identical(train("small", train_on_rank), whole)
    assert_identical(train("large", train_as_if_large), partitioned)


def test_trained_weights_loaded_in_16_bits_train_as_those_cast_later(ranks, tmp_path):
    torch.manual_seed(0)
    architecture = transformers.LlamaConfig(**LLAMA["settings"], vocab_size=257)
    transformers.LlamaForCausalLM(architecture).save_pretrained(tmp_path / "base")
    config = write_config(
        tmp_path,
        model={"name": str(tmp_path / "base"), "lora": {}},
        data={"tokenizer": "bytes"},
        train={"steps": 2, "precision": "bf16"},
        schedule=SHUFFLE,
    )
    ranks[2].run(train_on_rank, config)
    cast_later = ("d3ds.train.engine.DTYPES", {"bf16": torch.float32})
    ranks[2].run(patched_training, *cast_later, config, f"output={tmp_path / 'cast'}")
    assert metrics_of(tmp_path / "run") == metrics_of(tmp_path / "cast")
    log = ranks[2].first(train_as_if_large, config, f"output={tmp_path / 'large'}")
    assert "finished" in log
    large, whole = (metrics_of(tmp_path / name)[0] for name in ("large", "run"))
    assert large.pop("grad_norm") == pytest.approx(whole.pop("grad_norm"), rel=1e-4)
    assert large == whole


def precision_on_a_gpu(has_bf16):
    from d3ds.train import engine

    gpu = mock.Mock(device_name=lambda: "cuda", is_bf16_supported=lambda: True)
    with (
        mock.patch.object(engine, "get_accelerator", lambda: gpu),
        mock.patch("torch.cuda.is_available", lambda: True),
        mock.patch("torch.cuda.current_device", lambda: 0),
        mock.patch("torch.cuda._check_bf16_tensor_supported", lambda _: True),
        mock.patch("torch.cuda.get_device_properties", lambda _: mock.Mock(major=7 + has_bf16)),
        mock.patch("torch.version.cuda", "12.8"),
    ):
        assert torch.cuda.is_bf16_supported()
        return engine.choose_precision("auto")


def test_emulated_bf16_is_not_chosen(ranks):
    assert ranks[1].first(precision_on_a_gpu, has_bf16=True) == "bf16"
    assert ranks[1].first(precision_on_a_gpu, has_bf16=False) == "fp32"


def train_and_count(config, *changes):
    """d3ds's own reads of a tensor's value, and the threads that collated its micro-batches."""
    import sys

    from d3ds.data.samples.sample import Collate

    reads, threads, collate = [], [], Collate.__call__

    def note_thread(self, samples):
        threads.append(threading.current_thread().name)
        return collate(self, samples)

    class Reads(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, arguments=(), keywords=None):
            caller = sys._getframe(1).f_globals["__name__"]
            is_read = function.__name__ in (
                "__float__",
                "__int__",
                "__bool__",
                "item",
                "cpu",
                "tolist",
            )
            # `count_targets` is given batches that are still on the host.
            if is_read and caller.startswith("d3ds.") and caller != "d3ds.data.samples.sample":
                reads.append(caller)
            return function(*arguments, **keywords or {})

    with mock.patch.object(Collate, "__call__", note_thread), Reads():
        assert "finished" in train_on_rank(config, *changes)
    return reads, threads


def without_a_thread(collator, requests, depth, device):
    return map(collator, requests)


@pytest.mark.parametrize("reweight", [None, "linupper"])
def test_batches_are_read_ahead_and_no_micro_batch_waits_for_the_host(ranks, tmp_path, reweight):
    train = {"steps": 10, "reweight": reweight, "checkpoint_every": 99, "micro_batch_size": 4}
    config = write_config(
        tmp_path, train=train, schedule=SHUFFLE | {"window": 4}, deepspeed="zero0"
    )
    few, _ = ranks[1].first(train_and_count, config, f"output={tmp_path / 'few'}")
    many, threads = ranks[1].first(train_and_count, config, "train.micro_batch_size=1")
    assert "d3ds.train.totals" in few
    assert many == few
    assert sum(name.startswith("d3ds-read-ahead") for name in threads) >= 8 * 4
    changes = ["train.micro_batch_size=1", f"output={tmp_path / 'plain'}"]
    target = "d3ds.loading.batches.read_ahead"
    ranks[1].run(patched_training, target, without_a_thread, config, *changes)
    assert_identical(tmp_path / "run", tmp_path / "plain")
