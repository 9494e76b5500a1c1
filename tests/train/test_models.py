"""What `d3ds check` finds out about a model, FlashAttention, and the loss of a router."""

from itertools import pairwise
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from transformers import modeling_flash_attention_utils as flash

from d3ds.config.loading import load_config
from d3ds.config.train import ModelConfig, TrainConfig
from d3ds.data.samples.sample import Collate, Sample
from d3ds.data.tokens.tokenizer import load_tokenizer
from d3ds.errors import D3dsError
from d3ds.experimental.dynamic_loss import DynamicLoss, dynamic_weights
from d3ds.job.job import Job
from d3ds.loading.batches import MicroBatch
from d3ds.model.build import build_model, collate_for, load_architecture
from d3ds.model.dry_run import dry_run
from d3ds.model.loss import language_loss
from d3ds.train.objectives import Objective
from tests.support.runs import LLAMA, cli, write_chats, write_config
from tests.support.sweep import pack

BYTES = load_tokenizer("bytes")
SMALL = LLAMA["settings"] | {"num_key_value_heads": 2}
EXPERTS = {"num_local_experts": 4, "output_router_logits": True, "router_aux_loss_coef": 0.5}
SHARED_KEYS = {"num_hidden_layers": 15, "num_kv_shared_layers": 5, "head_dim": 8}
FLASH = {"attn_implementation": "flash_attention_2"}


def small(architecture, **settings):
    return {"architecture": architecture, "settings": SMALL | settings}


def chat_config(folder, model, packing=False, **sections):
    chats = write_chats(folder / "chats.jsonl", 40)
    data = {"train": [chats], "valid": [chats], "seq_len": 160, "packing": packing}
    return write_config(folder, model=model, data=data, **sections)


def built(model):
    config = ModelConfig(**model)
    architecture = load_architecture(config, BYTES, 64)
    torch.manual_seed(0)
    return build_model(config, architecture), collate_for(architecture, BYTES)


def conversations(*lengths):
    generator = np.random.default_rng(sum(lengths))
    rows = [generator.integers(0, 256, length) for length in lengths]
    return [Sample(ids, np.where(np.arange(len(ids)) < 2, -100, ids)) for ids in rows]


def one_by_one(network, samples):
    """Each conversation's summed loss and its targets, and the routers' logits over all of them."""
    outputs = [network(torch.from_numpy(sample.input_ids)[None]) for sample in samples]
    sums = [
        torch.nn.functional.cross_entropy(
            output.logits[0, :-1], torch.from_numpy(sample.labels[1:]), reduction="sum"
        )
        for output, sample in zip(outputs, samples, strict=True)
    ]
    routers = [logits for output in outputs for logits in output.get("router_logits", ())]
    targets = torch.tensor([len(sample.labels) - 2.0 for sample in samples])
    return torch.stack(sums), targets, routers


def balancing_loss(routers):
    """Switch Transformer's, for 2 of 4 experts."""
    chances = torch.cat(routers).softmax(dim=1)
    chosen = torch.bincount(chances.topk(2).indices.ravel(), minlength=4) / len(chances)
    return 4 * chosen @ chances.mean(dim=0)


def assert_same_loss_and_gradient(network, found, expected):
    torch.testing.assert_close(found, expected)
    gradients = []
    for loss in (found, expected):
        network.zero_grad()
        loss.backward()
        gradients.append({name: p.grad for name, p in network.named_parameters()})
    torch.testing.assert_close(*gradients)


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (small("llama", num_key_value_heads=3), "fails in a training step"),
        (small("llama", head_dim=7), "head_dim|training step"),
        (small("llama", attention_dropout=1.5), "dropout"),
        (small("llama", attn_implementation="spda"), "attn_implementation"),
        (small("llama", attn_implementation="flash_attention"), "did you mean"),
        (small("mixtral", num_local_experts=2, num_experts_per_tok=3), "fails in a training step"),
        (small("jamba", num_hidden_layers=6, num_key_value_heads=3), "fails in a training step"),
        ({"architecture": "mpt", "settings": {"max_seq_len": 8}}, "the model's 8 positions"),
        ({"architecture": "bloom", "settings": FLASH}, "a bloom model has no FlashAttention"),
    ],
)
def test_check_refuses_a_model_that_cannot_take_a_step(tmp_path, model, message):
    with pytest.raises(D3dsError, match=message):
        cli("check", write_config(tmp_path, model=model))


def test_check_refuses_weights_that_would_not_load(tmp_path):
    folder = tmp_path / "base"
    built(LLAMA)[0].save_pretrained(folder)
    config = write_config(tmp_path, model={"name": str(folder)}, data={"tokenizer": "bytes"})
    assert "No problems" in cli("check", config)
    with pytest.raises(D3dsError, match=r"down_proj.weight in the shape \(16, 24\)"):
        cli("check", config, "--set", "model.settings.intermediate_size=32")
    weights = folder / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-100])
    with pytest.raises(D3dsError, match=r"cannot read .*model\.safetensors"):
        cli("check", config)


def test_a_pad_token_beyond_the_embedding_is_not_fed_to_the_model():
    network, _ = built(LLAMA)
    collate = collate_for(network.config, SimpleNamespace(pad_id=257))
    samples = conversations(9, 5)
    sums, targets, _ = one_by_one(network, samples)
    torch.testing.assert_close(language_loss(network, collate(samples)), sums.sum() / targets.sum())


def test_the_rehearsal_of_a_deep_model_runs_one_layer_of_each_kind_and_draws_nothing():
    config = ModelConfig(**small("gemma3_text", num_hidden_layers=60, head_dim=8))
    architecture, ran, before = load_architecture(config, BYTES, 16), [], torch.get_rng_state()

    def note(module, inputs):
        if type(module).__name__ == "Gemma3Attention":
            ran.append(module.layer_idx)

    with torch.nn.modules.module.register_module_forward_pre_hook(note):
        dry_run(config, architecture, Collate(0), 16, packing=False)
    assert ran == [0, 5]  # a sliding window, and full attention
    assert torch.equal(torch.get_rng_state(), before)


@pytest.mark.parametrize(
    ("model", "leaks"),
    [
        (LLAMA, False),
        (LLAMA | {"lora": {}, "activation_checkpointing": True}, False),
        (small("mixtral", **EXPERTS), False),
        (small("llama", **FLASH), False),
        (small("gemma3n_text", **SHARED_KEYS), False),
        (small("jamba", num_hidden_layers=6), True),
        # Only its last layer is a convolution, and at these weights it leaks very little.
        (small("lfm2", num_hidden_layers=3, layer_types=[*["full_attention"] * 2, "conv"]), True),
        (small("lfm2", num_hidden_layers=2, layer_types=["full_attention"] * 2), False),
        ({"architecture": "mamba", "settings": {"hidden_size": 16, "num_hidden_layers": 1}}, True),
    ],
)
def test_the_packing_guard(tmp_path, model, leaks):
    config = chat_config(tmp_path, model, packing=True)
    if not leaks:
        assert "No problems" in cli("check", config)
        return
    with pytest.raises(D3dsError, match=r"data\.packing: .*turn packing off"):
        cli("check", config)


def test_the_packing_guard_finds_a_flash_attention_that_gets_no_bounds():
    class WithoutBounds(Collate):
        def __call__(self, samples):
            return Collate(self.pad_id)(samples)

    config = ModelConfig(**small("llama", **FLASH))
    architecture = load_architecture(config, BYTES, 16)
    with pytest.raises(D3dsError, match="turn packing off"):
        dry_run(config, architecture, WithoutBounds(0, flash_attention=True), 16, packing=True)


def test_check_needs_no_flash_attention_but_says_what_training_needs(tmp_path):
    config = write_config(tmp_path, model=small("llama", **FLASH))
    assert ("needs a GPU" in cli("check", config)) != torch.accelerator.is_available()
    with pytest.raises(D3dsError, match="bf16 or fp16"):
        cli("check", config, "--set", "train.precision=fp32")


def plain_flash(query, key, value, softmax_scale=None, causal=False):
    heads_first = (tensor.transpose(-3, -2) for tensor in (query, key, value))
    return torch.nn.functional.scaled_dot_product_attention(
        *heads_first, is_causal=causal, scale=softmax_scale, enable_gqa=True
    ).transpose(-3, -2)


def plain_flash_varlen(
    query, key, value, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, **options
):
    assert cu_seqlens_q.dtype == torch.int32
    assert torch.equal(cu_seqlens_q, cu_seqlens_k)
    assert max_seqlen_q == max_seqlen_k == cu_seqlens_q.diff().max()
    pieces = pairwise(cu_seqlens_q.tolist())
    return torch.cat([plain_flash(query[a:b], key[a:b], value[a:b], **options) for a, b in pieces])


@pytest.fixture
def flash_kernels(monkeypatch):
    """transformers' own FlashAttention code, down to the two functions of the package."""
    monkeypatch.setattr(flash, "_loaded_implementation", None)
    kernels = (plain_flash, plain_flash_varlen, None, flash._pad_input, flash._unpad_input)
    monkeypatch.setattr(flash, "_lazy_imports", lambda *_, **__: kernels)
    requirements = flash.FLASH_ATTENTION_COMPATIBILITY_MATRIX[2]
    monkeypatch.setitem(requirements, "general_availability_check", lambda: True)


@pytest.mark.parametrize("architecture", ["llama", "mixtral"])
def test_flash_attention_keeps_packed_conversations_apart_in_several_rows(
    flash_kernels, tmp_path, architecture
):
    more = EXPERTS if architecture == "mixtral" else {}
    reference, _ = built(small(architecture, num_key_value_heads=1, initializer_range=0.2, **more))
    reference.save_pretrained(tmp_path)
    network, collate = built({"name": str(tmp_path), "settings": FLASH})
    assert network.config._attn_implementation == "flash_attention_2"
    samples = conversations(5, 9, 3, 4, 6, 12)
    batch = collate([pack(samples[:3]), pack(samples[3:5]), samples[5]])
    sums, targets, routers = one_by_one(reference, samples)
    expected = sums.sum() / targets.sum() + (0.5 * balancing_loss(routers) if more else 0)
    torch.testing.assert_close(language_loss(network, batch), expected)
    del batch["cu_seq_lens_q"]
    assert not torch.isclose(language_loss(network, batch), expected, rtol=1e-3)


@pytest.mark.parametrize("more", [{}, {"activation_checkpointing": True}])
@pytest.mark.parametrize("packed", [False, True])
def test_a_routers_loss_counts_no_padding(packed, more):
    reference, collate = built(small("mixtral", initializer_range=0.2, **EXPERTS))
    network, _ = built(small("mixtral", initializer_range=0.2, **EXPERTS) | more)
    samples = conversations(4, 20, 7)
    batch = collate([samples[0], pack(samples[1:])] if packed else samples)
    sums, targets, routers = one_by_one(reference, samples)
    expected = sums.sum() / targets.sum() + 0.5 * balancing_loss(routers)
    found = language_loss(network, batch)
    torch.testing.assert_close(found, expected)
    (found + expected).backward()
    for parameter, twin in zip(network.parameters(), reference.parameters(), strict=True):
        torch.testing.assert_close(parameter.grad, twin.grad)


@pytest.mark.parametrize("reweight", [None, "linupper"])
def test_each_objective_trains_the_router_and_reports_the_loss_without_it(reweight):
    network, collate = built(small("mixtral", initializer_range=0.2, **EXPERTS))
    samples, places = conversations(4, 20, 7), np.arange(3)
    settings = TrainConfig(steps=2, batch_size=3, warmup_steps=0, reweight=reweight)
    stage = SimpleNamespace(config=SimpleNamespace(train=settings), steps=2)
    parts = [MicroBatch(collate(samples), 1.0, places, places, 25)]
    minimised, reported = (DynamicLoss if reweight else Objective)().loss(
        network, stage, 1, parts, 0
    )
    sums, targets, routers = one_by_one(network, samples)
    weights = torch.ones(3)
    if reweight:
        weights = torch.tensor(dynamic_weights((sums / targets).detach().numpy(), settings))
    torch.testing.assert_close(reported, sums.sum() / targets.sum())
    expected = sums @ weights / (targets @ weights) + 0.5 * balancing_loss(routers)
    assert_same_loss_and_gradient(network, minimised, expected)


@pytest.mark.parametrize("lora", [None, {}])
def test_activation_checkpointing_keeps_less_and_changes_no_gradient(lora):
    model, kept, gradients = small("llama", num_hidden_layers=4) | {"lora": lora}, [], []
    for recomputes in (False, True):
        network, collate = built(model | {"activation_checkpointing": recomputes})
        saved = []
        with torch.autograd.graph.saved_tensors_hooks(
            lambda t, s=saved: s.append(t) or t, lambda t: t
        ):
            loss = language_loss(network, collate(conversations(30, 20)))
        kept.append(sum(tensor.numel() for tensor in saved))
        loss.backward()
        gradients.append([p.grad for p in network.parameters() if p.requires_grad])
    assert kept[1] < kept[0] / 2
    torch.testing.assert_close(*gradients, rtol=0, atol=0)


@pytest.mark.parametrize("kind", ["text", "chats"])
def test_check_counts_what_a_subset_and_eval_samples_leave(tmp_path, kind):
    config = write_config(tmp_path) if kind == "text" else chat_config(tmp_path, LLAMA)
    corpus = Job(load_config(config), 1).listed[0].corpus
    kept = [3, 4, 8, 11, 12]
    np.save(selection := tmp_path / "kept.npy", np.isin(np.arange(len(corpus)), kept))
    shown = cli(
        "check", config, "--set", f"order.subset={selection}", "--set", "train.eval_samples=2"
    )
    name = corpus.parts[0].name
    row = next(line.split() for line in shown.splitlines() if line.split()[:1] == [name])
    assert row[1:4] == ["5", str(sum(len(corpus[index].input_ids) for index in kept)), "5"]
    assert f"validation samples: {name} (2)" in shown
    assert BYTES.decode(corpus[3].input_ids) in shown.replace("[[", "").replace("]]", "")
