"""A run from `model.name` trains the saved weights under the given settings, or is refused."""

import json
import os
from unittest import mock

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from d3ds.config.loading import load_config
from d3ds.config.train import ModelConfig
from d3ds.data.tokens.tokenizer import load_tokenizer
from d3ds.errors import D3dsError
from d3ds.evaluation.scored_model import ScoredModel
from d3ds.job.job import Job
from d3ds.model.build import build_model, load_architecture
from d3ds.model.lora import untrained_rows
from d3ds.model.parameters import Choices
from d3ds.model.saving import save_model
from d3ds.run import manifest
from tests.support.runs import LLAMA, metrics_of, train_on_rank, write_config, write_records
from tests.support.tiny_models import save_tiny_model

BYTES = load_tokenizer("bytes")
YARN = {"rope_type": "yarn", "factor": 4.0}
load = transformers.AutoModelForCausalLM.from_pretrained


def config_for(folder, kind, data=(), train=(), deepspeed="zero3", **model):
    if not (folder / "base").exists():
        save_tiny_model(kind, folder / "base")
    return write_config(
        folder,
        model={"name": str(folder / "base")} | model,
        data={"tokenizer": "bytes"} | dict(data),
        train=dict(train),
        schedule={"policy": "shuffle"},
        deepspeed=deepspeed,
    )


def checked(config):
    job = Job(load_config(config), ranks=1)
    job.check()
    return job


def resave(folder, change):
    weights = load_file(folder / "base" / "model.safetensors")
    save_file(change(weights), folder / "base" / "model.safetensors", {"format": "pt"})
    return weights


@pytest.mark.parametrize("kind", ["llama", "mixtral"])
@pytest.mark.parametrize(
    "rename",
    [
        "_orig_mod.{}".format,
        "module._orig_mod.{}".format,
        lambda n: n.replace(".0.", ".0._orig_mod.", 1),
    ],
)
def test_weights_saved_from_inside_a_wrapper_are_loaded(tmp_path, kind, rename):
    config = config_for(tmp_path, kind)
    wanted = load(tmp_path / "base").state_dict()
    resave(tmp_path, lambda weights: {rename(name): value for name, value in weights.items()})
    job = checked(config)
    found = build_model(job.config.model, job.architecture).state_dict()
    torch.testing.assert_close(found, wanted, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("kind", "change", "words"),
    [
        ("llama", lambda w: {n: w[n] for n in w if "lm_head" not in n}, "lacks 1 of .* lm_head"),
        ("llama", lambda w: {f"net.{n}": w[n] for n in w}, "holds others, such as net.lm_head"),
        ("llama", lambda w: w | {"lm_head.bias": torch.ones(264)}, "lm_head.bias, which the model"),
        ("mixtral", lambda w: {n: w[n] for n in w if "experts.3.w2" not in n}, "experts.down_proj"),
    ],
)
def test_weights_that_do_not_load_are_refused_everywhere(tmp_path, kind, change, words):
    job = Job(load_config(config_for(tmp_path, kind)), ranks=1)
    resave(tmp_path, change)
    words += "|ignore_mismatched_sizes" * (kind == "mixtral")
    for use in (
        job.check,
        lambda: build_model(job.config.model, job.architecture),
        lambda: ScoredModel.find(str(tmp_path / "base")).network,
    ):
        with pytest.raises(D3dsError, match=words):
            use()


@pytest.mark.parametrize(
    ("kind", "settings", "wanted"),
    [
        ("llama", {"rope_theta": 2e6}, {"rope_type": "default", "rope_theta": 2e6}),
        ("qwen3_5", {"rope_theta": 2e6}, {"rope_theta": 2e6, "partial_rotary_factor": 0.25}),
        (
            "mixtral",
            {"rope_scaling": {"type": "yarn", "factor": 4.0}, "max_position_embeddings": 512},
            YARN | {"rope_theta": 1e6, "original_max_position_embeddings": 128},
        ),
        ("gpt_neox", {"rope_parameters": YARN}, YARN | {"partial_rotary_factor": 0.25}),
    ],
)
def test_a_rope_setting_changes_what_it_names_and_keeps_the_rest(tmp_path, kind, settings, wanted):
    job = checked(config_for(tmp_path, kind, settings=settings))
    network, ids = build_model(job.config.model, job.architecture), torch.arange(40)[None]
    assert network.config.rope_parameters.items() >= wanted.items()
    assert not torch.allclose(network(ids).logits, load(tmp_path / "base")(ids).logits)


@pytest.mark.parametrize(
    ("kind", "model", "words"),
    [
        ("gpt2", {"settings": {"rope_theta": 2e6}}, "rope_theta would do nothing"),
        ("qwen2", {"settings": {"sliding_window": 4}}, "sliding_window would do nothing"),
        ("gemma3", {"settings": {"rope_theta": 2e6}}, "a RoPE for each of"),
        ("phi3", {"lora": {"targets": ["q_proj", "o_proj"]}}, "is named q_proj\\."),
        ("mixtral", {"lora": {"targets": ["w1", "w3", "wq"]}}, "is named wq\\."),
        ("zamba", {"lora": {}}, "shares its weight with another layer"),
        ("bert", {"settings": {"is_decoder": False}}, "depends on later tokens"),
    ],
)
def test_what_would_train_another_model_is_refused(tmp_path, kind, model, words):
    with pytest.raises(D3dsError, match=words):
        checked(config_for(tmp_path, kind, **model))


def test_the_advice_on_extending_the_positions_works(tmp_path):
    import yaml

    save_tiny_model("llama", tmp_path)
    with pytest.raises(D3dsError, match="more than the model's 128 positions") as refusal:
        load_architecture(ModelConfig(name=str(tmp_path)), BYTES, 500)
    settings = yaml.safe_load(str(refusal.value).partition("model.settings: ")[2])
    extended = load_architecture(ModelConfig(name=str(tmp_path), settings=settings), BYTES, 500)
    assert extended.rope_parameters.items() >= YARN.items()
    assert extended.rope_parameters["original_max_position_embeddings"] == 128


def test_a_fresh_model_has_the_tokenizers_bos(tmp_path):
    tokenizer = BYTES.for_transformers()
    tokenizer.add_special_tokens({"bos_token": "<s>"})
    tokenizer.save_pretrained(tmp_path)
    architecture = load_architecture(ModelConfig(**LLAMA), load_tokenizer(str(tmp_path)), 16)
    assert (architecture.bos_token_id, architecture.eos_token_id) == (257, 256)


@pytest.mark.parametrize("kind", ["gemma3", "qwen3_5"])
def test_a_multimodal_export_keeps_its_towers_and_processor_and_follows_the_umask(tmp_path, kind):
    job, folder = checked(config_for(tmp_path, kind, lora={})), tmp_path / "model"
    (tmp_path / "base" / "preprocessor_config.json").write_text('{"size": 28}')
    weights = build_model(job.config.model, job.architecture).state_dict()
    before = os.umask(0o027)
    try:
        save_model(folder, job.config.model, job.architecture, job.tokenizer, weights)
    finally:
        os.umask(before)
    whole = transformers.AutoModelForImageTextToText.from_pretrained
    torch.testing.assert_close(whole(folder).state_dict(), whole(tmp_path / "base").state_dict())
    assert (folder / "preprocessor_config.json").read_text() == '{"size": 28}'
    assert {p.stat().st_mode & 0o777 for p in folder.rglob("*") if p.is_file()} == {0o640}


def test_only_rows_that_are_zero_or_like_another_count_as_untrained():
    head = torch.randn(10_000, 64, generator=torch.Generator().manual_seed(0))
    head[3], head[5] = head[9_999] + 0.01 * head[3], 0
    assert untrained_rows(head, [2, 3, 5, 9_000]) == [3, 5]
    assert untrained_rows(head, []) == []


@pytest.mark.parametrize(
    ("kind", "model"),
    [("gemma", {"partitioned": True}), ("qwen3_moe", {"activation_checkpointing": True})],
    ids=["tied", "experts"],
)
def test_lora_teaches_a_base_model_to_stop(ranks, tmp_path, kind, model):
    """Twenty rows of the head are those of the EOS, so adapters alone give it at most 1/21."""
    chats = write_records(tmp_path / "chats.jsonl", [{"prompt": "hi", "completion": "y"}] * 4)
    data, train = (
        {"train": [chats], "valid": [], "seq_len": 48},
        {"lr": 0.1, "steps": 12, "lr_schedule": "constant", "checkpoint_every": 99},
    )
    config = config_for(tmp_path, kind, data, train, lora={}, **model)
    base = load(tmp_path / "base")
    base.lm_head.weight.data[200:220] = base.lm_head.weight.data[256]
    base.save_pretrained(tmp_path / "base")
    assert "LoRA trains them too" in ranks[2].first(train_on_rank, config, "train.steps=4")
    log = ranks[2].first(train_on_rank, config)
    assert "after step 4" in log
    assert "finished 12 steps" in log
    ids, run = (
        torch.from_numpy(checked(config).listed[0].corpus[0].input_ids)[None],
        tmp_path / "run",
    )
    exported = load(run / "model")
    assert exported(ids).logits[0, -2].softmax(0)[256] > 0.5
    assert exported.config.tie_word_embeddings == base.config.tie_word_embeddings
    peft = pytest.importorskip("peft")
    adapted = peft.PeftModel.from_pretrained(base, run / "model" / "adapter")
    for other in (adapted, ScoredModel.find(str(run / "checkpoints")).network):
        torch.testing.assert_close(other(ids).logits, exported(ids).logits, atol=1e-4, rtol=1e-4)


def train_as_the_releases_did(config, *changes):
    """They grouped by the number of axes alone, and did not use `rope_theta`."""
    with (
        mock.patch.object(Choices, "of", lambda *_: Choices()),
        mock.patch("d3ds.model.build.keywords_for", lambda *_, **__: {}),
    ):
        return train_on_rank(config, *changes)


def test_a_checkpoint_that_records_no_choices_resumes_as_it_began(ranks, tmp_path):
    train = {"steps": 4, "lr_schedule": "constant", "optimizer": "muon", "weight_decay": 5}
    config = config_for(tmp_path, "lfm2", (), train, "zero1", settings={"rope_theta": 5.0})
    ranks[1].run(train_as_the_releases_did, config, f"output={tmp_path / 'whole'}")
    ranks[1].run(train_as_the_releases_did, config, "train.steps=2")
    [checkpoint] = manifest.checkpoints_in(tmp_path / "run" / "checkpoints")
    content = manifest.read_manifest(checkpoint)
    del content["layout"]["choices"]
    manifest.write_manifest(checkpoint, content | {"format_version": 2})
    for steps in (3, 4):
        assert f"after step {steps - 1}" in ranks[1].first(
            train_on_rank, config, f"train.steps={steps}"
        )
    losses = [[line["loss"] for line in metrics_of(tmp_path / name)] for name in ("run", "whole")]
    np.testing.assert_array_equal(*losses)
    exported = json.loads((tmp_path / "run" / "model" / "config.json").read_text())
    assert exported["rope_parameters"]["rope_theta"] == 1e6
    branch = [f"model.checkpoint={checkpoint.parent}", f"output={tmp_path / 'branch'}"]
    assert "the optimizer starts afresh" in ranks[1].first(train_on_rank, config, *branch)


def test_decay_and_muon_leave_alone_what_is_no_matrix(ranks, tmp_path):
    """AdamW moves a weight by at most its rate in the first step. Decay would take a tenth off."""
    train = {"steps": 1, "lr": 1e-5, "lr_schedule": "constant", "warmup_steps": 0}
    train |= {"optimizer": "muon", "weight_decay": 1e4, "muon_lr": 2e-5}
    config = config_for(tmp_path, "jamba", (), train, "zero0")
    assert "finished" in ranks[1].first(train_on_rank, config)
    before, after = (load(tmp_path / name).model.layers[0].mamba for name in ("base", "run/model"))
    torch.testing.assert_close(after.A_log, before.A_log, rtol=0, atol=1.1e-5)
    torch.testing.assert_close(after.conv1d.weight, 0.9 * before.conv1d.weight, rtol=0, atol=1.1e-5)
    torch.testing.assert_close(after.in_proj.weight, 0.8 * before.in_proj.weight, rtol=0, atol=1e-4)
