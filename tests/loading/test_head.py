"""The tiled head gives the losses and gradients of plain PyTorch, and builds no whole logits."""

import copy
import platform
import weakref
from contextlib import contextmanager
from unittest.mock import patch

import peft
import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st
from torch.nn.functional import cross_entropy, linear
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from d3ds.bench.figures import peak_bytes
from d3ds.loading import tiles
from d3ds.loading.head import FEWEST_TOKENS as VOCABULARY
from d3ds.loading.logits import LazyLogits
from d3ds.loading.losses import default_loss, token_losses
from d3ds.loading.sample_losses import token_losses_behind
from d3ds.model.loss import language_loss

TILE = 5
SIZES = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
SIZES |= {"num_attention_heads": 2, "num_key_value_heads": 2, "vocab_size": VOCABULARY}
SIZES |= {"pad_token_id": None, "bos_token_id": 1, "eos_token_id": 1, "initializer_range": 0.3}
ON_HEAD = {"target_modules": ["lm_head", "q_proj"], "init_lora_weights": False}
ROWS = {"target_modules": ["q_proj"], "trainable_token_indices": {"embed_tokens": [3, 4]}}
# Each has an architecture, its settings, and those of LoRA.
TILED = {
    "plain": ("llama", {}, None),
    "tied": ("llama", {"tie_word_embeddings": True}, None),
    "bias": ("phi", {}, None),
    "capped": ("gemma2", {"final_logit_softcapping": 1.5, "head_dim": 8}, None),
    "scaled": ("granite", {"logits_scaling": 3.0}, None),
    "router": ("mixtral", {"output_router_logits": True, "router_aux_loss_coef": 0.5}, None),
    "frozen": ("llama", {}, {"target_modules": ["q_proj"], "init_lora_weights": False}),
    "lora": ("llama", {}, ON_HEAD | {"lora_alpha": 20}),
    "rows": ("llama", {"tie_word_embeddings": True}, ROWS),
    "copied": ("llama", {}, {"target_modules": ["q_proj"], "modules_to_save": ["lm_head"]}),
}
PLAIN = {
    "dora": ("llama", {}, ON_HEAD | {"use_dora": True}),
    "z-loss": (
        "bamba",
        {"z_loss_coefficient": 0.1, "attn_layer_indices": [0], "mamba_n_heads": 2},
        None,
    ),
}
pytestmark = pytest.mark.filterwarnings("ignore")


def network(name):
    kind, settings, lora = (TILED | PLAIN)[name]
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **SIZES | settings)
    model = transformers.AutoModelForCausalLM.from_config(config)
    if model.lm_head.bias is not None:
        model.lm_head.bias.data.normal_()
    return peft.get_peft_model(model, peft.LoraConfig(r=2, **lora)) if lora else model


def batch_of(seed=0, trained=0.6):
    generator = torch.Generator().manual_seed(seed)
    ids = torch.randint(2, 9, (3, 11), generator=generator)
    is_trained = torch.rand(ids.shape, generator=generator) < trained
    return {"input_ids": ids, "labels": ids.where(is_trained, -100)}


class Logits(TorchDispatchMode):
    """Counts the tokens of each matrix product that gives logits."""

    def __init__(self):
        super().__init__()
        self.tokens = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        if "mm" in func.__name__ and result.shape[-1] == VOCABULARY:
            self.tokens.append(result.numel() // VOCABULARY)
        return result


@contextmanager
def small_tiles():
    with patch("d3ds.loading.tiles.tokens_in_a_tile", lambda *_, **__: TILE), Logits() as logits:
        yield logits


def gradients(loss, model, **keywords):
    trained = [p for p in model.parameters() if p.requires_grad]
    found = torch.autograd.grad(loss, trained, materialize_grads=True, **keywords)
    return torch.cat([gradient.ravel() for gradient in found])


def each_token(model, batch):
    logits = model(input_ids=batch["input_ids"]).logits[:, :-1].float()
    return cross_entropy(logits.transpose(1, 2), batch["labels"][:, 1:], reduction="none")


def assert_close(found, wanted, tolerance=1e-5):
    assert (found - wanted).float().norm() <= tolerance * wanted.float().norm()


@pytest.mark.parametrize("name", TILED | PLAIN)
def test_the_loss_its_terms_and_its_gradient_are_those_of_whole_logits(name):
    model, batch = network(name), batch_of()
    is_target, wanted = batch["labels"][:, 1:] != -100, model(**batch, use_cache=False).loss
    with small_tiles() as logits:
        loss = language_loss(model, batch)
    terms = token_losses_behind(loss).view(3, -1)[:, :-1]
    assert_close(loss, wanted)
    assert torch.equal(~terms.isnan(), is_target)
    assert_close(terms.nan_to_num(), each_token(model, batch))
    assert_close(gradients(3 * loss, model), gradients(3 * wanted, model))
    assert (max(logits.tokens) <= TILE) == (name in TILED)
    if name in TILED:
        assert sum(logits.tokens) == is_target.sum() * (2 if name == "lora" else 1)


@pytest.mark.parametrize("name", ["plain", "capped", "lora", "rows", "dora"])
def test_tokens_may_have_weights_of_their_own(name):
    model, batch, weights = network(name), batch_of(), torch.randn(3, 10)
    with small_tiles() as logits:
        losses, _ = token_losses(model, batch)
    wanted = each_token(model, batch)
    assert_close(losses, wanted)
    with small_tiles():
        found = gradients((losses * weights).sum(), model)
    assert_close(found, gradients((wanted * weights).sum(), model))
    assert (max(logits.tokens) <= TILE) == (name in TILED)


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_16_bits_round_no_worse_than_whole_logits(dtype, autocast):
    exact, batch = network("capped"), batch_of()
    model = exact if autocast else copy.deepcopy(exact).to(dtype)
    with torch.autocast("cpu", dtype, enabled=autocast), small_tiles() as logits:
        tiled = language_loss(model, batch)
    with torch.autocast("cpu", dtype, enabled=autocast):
        plain = model(**batch).loss
    assert max(logits.tokens) <= TILE and tiled.dtype == torch.float32
    assert_close(tiled, plain, 1e-4)
    wanted = gradients(256 * exact(**batch).loss, exact)
    errors = [(gradients(256 * loss, model) - wanted).norm() for loss in (tiled, plain)]
    assert errors[0] < 1.5 * errors[1]


def test_a_pass_without_targets_gives_every_weight_a_zero_gradient():
    model = network("plain")
    loss = language_loss(model, batch_of(trained=0))
    loss.backward()
    assert loss == 0 and not any(p.grad.any() for p in model.parameters())


def test_a_loss_that_is_kept_holds_nothing_of_the_head():
    model, inputs = network("capped"), []
    note = lambda _, given: inputs.append(weakref.ref(given[0].untyped_storage()))  # noqa: E731
    with model.lm_head.register_forward_pre_hook(note):
        loss = language_loss(model, batch_of())
    assert inputs[0]() is not None
    loss.backward()
    assert inputs[0]() is None


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="it reads the peak from /proc")
def test_a_step_takes_less_memory_than_half_a_copy_of_its_logits():
    """Whole logits are held three times over."""
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**SIZES | {"vocab_size": 10**5}))
    ids = torch.randint(10**5, (16, 256))
    with peak_bytes() as peak:
        language_loss(model, {"input_ids": ids, "labels": ids}).backward()
        assert peak() < 4096 * 10**5 * 4 / 2


def test_a_pass_in_inference_mode_is_tiled():
    model, batch = network("capped"), batch_of()
    with torch.inference_mode(), patch.object(tiles, "_sweep", wraps=tiles._sweep) as sweep:
        assert_close(token_losses(model, batch)[0], each_token(model, batch))
    assert sweep.call_count == 1


def test_a_gradient_can_be_taken_twice_and_differentiated():
    model, batch = network("capped"), batch_of()
    model.set_attn_implementation("eager")
    results = []
    for loss in (language_loss(model, batch), model(**batch).loss):
        twice = [gradients(scale * loss, model, retain_graph=True) for scale in (2, 3)]
        second = gradients(gradients(loss, model, create_graph=True).square().sum(), model)
        results.append([*twice, second])
    for found, wanted in zip(*results, strict=True):
        assert_close(found, wanted, 1e-4)


def test_whatever_reads_the_logits_gets_them():
    class Distilled(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.module = network("plain")

        def forward(self, **batch):
            return self.module(**batch).logits.square().mean()

    model, batch, seen = Distilled(), batch_of(), []
    assert default_loss(model, batch) == model(**batch)
    wanted = model.module(**batch).logits
    for module in (model.module, model.module.lm_head):
        with module.register_forward_hook(lambda _, inputs, output: seen.append(output)):
            default_loss(model.module, batch)
    assert torch.equal(seen[0].logits, wanted) and torch.equal(seen[1], wanted)


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, values):
        return 2 * values

    @staticmethod
    def backward(ctx, gradient):
        return 2 * gradient


def aside(logits):
    with torch.no_grad():
        constant = logits * 0.5
    return logits + constant


def changed_later(logits):
    earlier, alias = logits * 0.5, logits.view(-1, 7)
    logits[..., 0] = 1
    return earlier + alias.view(logits.shape)


STEPS = [
    *(lambda x: x * 1.5, lambda x: 0.5 * x, lambda x: x / 3, torch.tanh, lambda x: x + x.tanh()),
    *(lambda x: x.float(), lambda x: x.contiguous(), lambda x: x.reshape(3, 2, 7)),
    *(lambda x: x.flip(-1), lambda x: x.reshape(7, 6).reshape(2, 3, 7), lambda x: 2 / (x * x + 1)),
    *(lambda x: x + x.detach(), lambda x: x * torch.arange(7), Doubled.apply, aside),
    lambda x: changed_later(x * 1),
]


@given(
    st.lists(st.sampled_from(STEPS), max_size=4),
    st.sampled_from(["mean", "sum", "none"]),
    st.sampled_from(
        [{}, {}, {"ignore_index": 2}, {"label_smoothing": 0.1}, {"weight": torch.arange(7.0)}]
    ),
)
def test_lazy_logits_act_as_real_ones(steps, reduction, options):
    torch.manual_seed(0)
    factors = [torch.randn(shape, requires_grad=True) for shape in [(2, 3, 4), (7, 4), (7,)]]
    targets, results = torch.tensor([1, 2, 6, options.get("ignore_index", -100), 0, 3]), []
    for layer in (LazyLogits.of_layer, linear):
        logits = layer(*(factor.view_as(factor) for factor in factors))
        for step in steps:
            logits = step(logits)
        loss = cross_entropy(logits.reshape(-1, 7), targets, reduction=reduction, **options)
        results.append([loss, torch.autograd.grad(loss.square().sum(), factors)])
    for found, wanted in zip(*map(tree_leaves, results), strict=True):
        assert_close(found, wanted, 1e-4)
