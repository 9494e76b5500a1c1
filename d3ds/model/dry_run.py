"""Checking on a CPU, before any rank starts, that the model can take a training step.

The dry run takes a forward and a backward pass through the cheap copy that `meta_model` builds.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers

from d3ds.config.run import RunConfig, StageConfig
from d3ds.config.train import ModelConfig
from d3ds.data.samples.sample import Collate, Sample
from d3ds.errors import D3dsError
from d3ds.loading.losses import losses_from_logits
from d3ds.loading.positions import row_limit
from d3ds.loading.unpadded import language_model_in, why_padding_is_needed
from d3ds.model.build import build_model, uses_flash_attention
from d3ds.model.errors import reraising
from d3ds.model.lora import check_targets
from d3ds.model.loss import forward, router_loss
from d3ds.model.meta_model import VOCABULARY, build_meta_model
from d3ds.model.settings import check_settings
from d3ds.model.weights import check_weights, read_headers
from d3ds.run.manifest import checkpoints_in

_FEWEST_TOKENS, _FEWEST_PACKED_TOKENS = 16, 192  # some models mix tokens in blocks of 128
_MOST_TOKENS = 1024
_MULTIPLICATIONS = 10**9  # a narrow model is given as many tokens as fit in these
_FAKE_FLASH = "d3ds_varlen"


def check_model(config: RunConfig, architecture: Any, skeleton: Any, collate: Collate) -> None:
    """Raise a D3dsError for a model that would fail to load or to train as configured."""
    attention = architecture._attn_implementation
    if uses_flash_attention(architecture):
        _check_flash_attention(attention, config, skeleton)
    elif attention is not None and "/" not in attention:  # else it is a kernel on the hub
        with reraising("model.settings.attn_implementation"):
            skeleton.get_correct_attn_implementation(attention)
    model, seq_len = config.model, max(phase.data.seq_len for phase in config.phases)
    # A run that has begun cannot change its model, and takes its weights from its checkpoint.
    if is_new := not checkpoints_in(config.output / "checkpoints"):
        check_settings(architecture, model.settings)
        if model.lora is not None:
            check_targets(skeleton, model.lora.targets or [])
        if model.name is not None and model.checkpoint is None:
            _check_saved_weights(model.name, architecture)
    joins = ("packing", "separate_documents")
    key = next((key for key in joins for phase in config.phases if getattr(phase.data, key)), None)
    if is_new or key:
        dry_run(model, architecture, collate, seq_len, packing=bool(key), key=key or "packing")
    if is_new and key and seq_len >= (limit := row_limit(architecture) or seq_len + 1):
        raise D3dsError(
            f"data.{key}: a {architecture.model_type} model would attend by a text's place in the "
            f"sample; turn {key} off, or keep data.seq_len under {limit}"
        )


def check_layout(stage: StageConfig, skeleton: Any, architecture: Any) -> None:
    """Refuse a `train.layout` or `train.micro_batch_tokens` that this model or data cannot take."""
    layout, bound = stage.train.layout, stage.train.micro_batch_tokens
    if bound is not None and layout == "fixed":
        raise D3dsError("train.micro_batch_tokens needs a train.layout other than 'fixed'")
    if bound is not None and bound < stage.data.seq_len:
        raise D3dsError(
            f"train.micro_batch_tokens: {bound} cannot hold one sample of data.seq_len = "
            f"{stage.data.seq_len}; raise it"
        )
    network, attention = language_model_in(skeleton), architecture._attn_implementation
    if layout == "unpadded" and (reason := why_padding_is_needed(network, attention)):
        raise D3dsError(f"train.layout: 'unpadded' cannot work, since {reason}. Choose 'auto'.")


def _check_flash_attention(name: str, config: RunConfig, skeleton: Any) -> None:
    key = "model.settings.attn_implementation"
    if "/" not in name and name not in transformers.AttentionInterface():
        raise D3dsError(f"{key}: transformers has no '{name}'; did you mean 'flash_attention_2'?")
    if not skeleton._supports_flash_attn:
        raise D3dsError(f"{key}: a {skeleton.config.model_type} model has no FlashAttention")
    if config.train.precision == "fp32":
        raise D3dsError(f"{key}: FlashAttention needs train.precision to be bf16 or fp16")


def _check_saved_weights(name: str, architecture: Any) -> None:
    """Check names and shapes from the files' headers, or from a hub model's saved config."""
    plain = ModelConfig(name=name)
    with reraising(f"model.name: cannot load {name}"):
        if not (saved := read_headers(Path(name))):
            original = transformers.AutoConfig.from_pretrained(name)
            saved = build_model(plain, original, weights=False).state_dict()
        check_weights(name, saved, build_model(plain, architecture, weights=False))


def dry_run(
    model: ModelConfig,
    architecture: Any,
    collate: Collate,
    seq_len: int,
    *,
    packing: bool,
    key: str = "packing",
) -> None:
    """Take one training pass. With `packing`, also check that packed texts stay apart.

    `key` is the setting in `data` that asked for packing, and is named in the error.
    """
    kind = architecture.model_type
    with torch.random.fork_rng(devices=[]), torch.enable_grad():
        torch.default_generator.manual_seed(0)
        with reraising(f"model: this {kind} model fails in a training step; check model.settings"):
            network, size, _ = build_meta_model(model, architecture)
            network.requires_grad_(False)
            fewest = _FEWEST_PACKED_TOKENS if packing else _FEWEST_TOKENS
            length = min(seq_len, max(fewest, min(_MULTIPLICATIONS // size, _MOST_TOKENS)))
            ids = torch.randint(VOCABULARY // 2, VOCABULARY, [length]).numpy()
            flaw = _why_not_causal(network, collate, ids)
        if flaw:
            raise D3dsError(f"model: d3ds cannot train this {kind} model, since {flaw}")
        if packing and not _keeps_conversations_apart(network, collate, ids):
            raise D3dsError(
                f"data.{key}: a {kind} model would attend from one text of a sample to the "
                f"next, or carry its state or its positions over; turn {key} off"
            )


def _why_not_causal(network: Any, collate: Collate, ids: np.ndarray) -> str | None:
    """Say why the model is no causal language model, or return None if it is one."""
    batch, half = collate([Sample(ids, ids)]), len(ids) // 2
    with _embedding_outputs(network) as embedded:
        output = forward(network, batch)
        early = output.logits[:, :half]
        (early * torch.randn_like(early)).sum().backward()
    if _reached(embedded, len(ids))[half:].any():
        advice = "; set model.settings.is_decoder" if hasattr(network.config, "is_decoder") else ""
        return f"a token's prediction depends on later tokens{advice}"
    wanted = losses_from_logits(output.logits, batch["labels"]).mean()
    if not torch.isclose(output.loss - router_loss(network, output), wanted, rtol=1e-5):
        return "its loss is not the cross-entropy of the next token"
    return None


def _keeps_conversations_apart(network: Any, collate: Collate, ids: np.ndarray) -> bool:
    """Pack three conversations, and differentiate the middle one's logits.

    The gradient on the embeddings of the other two is exactly zero if they are masked out, and not
    zero if attention, a convolution or a recurrent state reaches them, however weakly. Its logits
    must also be those that it has alone, which they are not where positions count from elsewhere.
    """
    start, end = len(ids) // 3, len(ids) - 1
    positions = np.concatenate([np.arange(start), np.arange(end - start), [0]])
    if collate.flash_attention:
        transformers.AttentionInterface.register(_FAKE_FLASH, _varlen_attention)
        network.config._attn_implementation = _FAKE_FLASH
    network.eval()  # no dropout
    with _embedding_outputs(network) as embedded:
        try:
            logits = forward(network, collate([Sample(ids, ids, positions)])).logits[:, start:end]
        except Exception:  # it ran without packing, so it does not take these arguments
            return False
        (logits * torch.randn_like(logits)).sum().backward()
    reached = _reached(embedded, len(ids))
    if reached[:start].any() or reached[end:].any() or not reached[start:end].any():
        return False
    alone = forward(network, collate([Sample(ids[start:end], ids[start:end])])).logits
    return bool((logits - alone).norm(dim=2).median() <= 1e-3 * alone.norm(dim=2).median())


def _varlen_attention(
    module: Any, query: Any, key: Any, value: Any, mask: None, **keywords: Any
) -> Any:
    """Imitate FlashAttention, which takes no mask and sees packing only in `cu_seq_lens_q`."""
    length = query.shape[2]
    bounds = keywords.get("cu_seq_lens_q", torch.tensor([0, length]))
    text_of = torch.bucketize(torch.arange(length), bounds, right=True)
    allowed = (text_of[:, None] == text_of).tril()[None, None]
    return transformers.AttentionInterface()["sdpa"](module, query, key, value, allowed, **keywords)


@contextmanager
def _embedding_outputs(network: Any) -> Iterator[list[torch.Tensor]]:
    """Collect the outputs of the model's embeddings, as leaves that take gradients."""
    outputs: list[torch.Tensor] = []

    def collect(module: Any, inputs: Any, output: Any) -> Any:
        if not isinstance(output, torch.Tensor):
            return output
        outputs.append(output.detach().requires_grad_())
        return outputs[-1].clone()  # a model may change it in place

    with ExitStack() as hooks:
        for module in network.modules():
            if isinstance(module, torch.nn.Embedding):
                hooks.enter_context(module.register_forward_hook(collect))
        yield outputs


def _reached(outputs: list[torch.Tensor], length: int) -> torch.Tensor:
    """Return, for each token of a one-row batch, whether any gradient reached it."""
    reached = torch.zeros(length, dtype=torch.bool)
    for output in outputs:
        if output.grad is not None and output.shape[:2] == (1, length):
            reached |= output.grad[0].flatten(1).ne(0).any(dim=1)
    return reached
