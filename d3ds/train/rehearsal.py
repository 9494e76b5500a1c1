"""Finding out on a CPU, before any rank starts, whether the model can take a training step.

A forward and a backward pass run through a stand-in for the model.
"""

from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from safetensors import safe_open

from d3ds.config.run import RunConfig, StageConfig
from d3ds.config.train import ModelConfig
from d3ds.data.samples import Collate, Sample
from d3ds.errors import D3dsError
from d3ds.files import read_users_json
from d3ds.loading.unpadded import language_model_in, why_padding_is_needed
from d3ds.train.loss import language_loss, run_model
from d3ds.train.model import blaming, build_model, uses_flash_attention
from d3ds.train.stand_in import VOCABULARY, stand_in

_FEWEST_TOKENS, _FEWEST_PACKED_TOKENS = 16, 192  # some models mix tokens in blocks of 128
_MOST_TOKENS = 1024
_MULTIPLICATIONS = 10**9  # a narrow model is given as many tokens as fit in these
_FLASH_STAND_IN = "d3ds_varlen"


def check_model(config: RunConfig, architecture: Any, skeleton: Any, collate: Collate) -> None:
    """Raise a D3dsError for a model that would fail to load or to train as configured."""
    attention = architecture._attn_implementation
    if uses_flash_attention(architecture):
        _check_flash_attention(attention, config, skeleton)
    elif attention is not None and "/" not in attention:  # else it is a kernel on the hub
        with blaming("model.settings.attn_implementation"):
            skeleton.get_correct_attn_implementation(attention)
    if config.model.name is not None:
        _check_saved_shapes(config.model, architecture)
    seq_len = max(phase.data.seq_len for phase in config.phases)
    packing = any(phase.data.packing for phase in config.phases)
    separate = any(phase.data.separate_documents for phase in config.phases)
    key = "packing" if packing else "separate_documents"
    rehearse(config.model, architecture, collate, seq_len, packing=packing or separate, key=key)


def check_layout(stage: StageConfig, skeleton: Any, architecture: Any) -> None:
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


def _check_saved_shapes(model: ModelConfig, architecture: Any) -> None:
    """Against the saved config, and the headers of any local weight files. No weight is read."""
    plain, saved = ModelConfig(name=model.name), {}
    with blaming(f"model.name: cannot load {model.name}"):
        if model.settings:
            original = transformers.AutoConfig.from_pretrained(model.name)
            saved = _shapes(build_model(plain, original, weights=False))
        folder = Path(str(model.name))
        files = set(folder.glob("model.safetensors"))
        if not files and (index := folder / "model.safetensors.index.json").is_file():
            files = {folder / name for name in read_users_json(index)["weight_map"].values()}
        for path in sorted(files):
            with blaming(f"model.name: cannot read {path}"), safe_open(path, "pt") as file:
                saved |= {name: tuple(file.get_slice(name).get_shape()) for name in file.keys()}  # noqa: SIM118
    for name, shape in _shapes(build_model(plain, architecture, weights=False)).items():
        if saved.get(name, shape) != shape:
            raise D3dsError(
                f"model.name: {model.name} holds {name} in the shape {saved[name]}, and the model "
                f"needs {shape}. Check model.settings and the model's config.json."
            )


def _shapes(network: Any) -> dict[str, tuple[int, ...]]:
    return {name: tuple(parameter.shape) for name, parameter in network.named_parameters()}


def rehearse(
    model: ModelConfig,
    architecture: Any,
    collate: Collate,
    seq_len: int,
    *,
    packing: bool,
    key: str = "packing",
) -> None:
    """One training pass. With `packing`, asked for by `key`, it tests that texts stay apart."""
    kind = architecture.model_type
    with torch.random.fork_rng(devices=[]), torch.enable_grad():
        torch.default_generator.manual_seed(0)
        with blaming(f"model: this {kind} model fails in a training step; check model.settings"):
            network, size, _ = stand_in(model, architecture)
            network.requires_grad_(False)
            fewest = _FEWEST_PACKED_TOKENS if packing else _FEWEST_TOKENS
            length = min(seq_len, max(fewest, min(_MULTIPLICATIONS // size, _MOST_TOKENS)))
            ids = torch.randint(VOCABULARY // 2, VOCABULARY, [length]).numpy()
            with _EmbeddingGradients(network):
                language_loss(network, collate([Sample(ids, ids)])).backward()
        if packing and not _keeps_conversations_apart(network, collate, ids):
            raise D3dsError(
                f"data.{key}: a {kind} model would attend from one text of a sample to the "
                f"next, or carry its state over; turn {key} off"
            )


def _keeps_conversations_apart(network: Any, collate: Collate, ids: np.ndarray) -> bool:
    """Pack three conversations, and differentiate the middle one's logits.

    The gradient on the embeddings of the other two is exactly zero if they are masked out, and not
    zero if attention, a convolution or a recurrent state reaches them, however weakly.
    """
    start, end = len(ids) // 3, len(ids) - 1
    positions = np.concatenate([np.arange(start), np.arange(end - start), [0]])
    if collate.flash_attention:
        transformers.AttentionInterface.register(_FLASH_STAND_IN, _varlen_attention)
        network.config._attn_implementation = _FLASH_STAND_IN
    with _EmbeddingGradients(network) as embedded:
        try:
            logits = run_model(network, collate([Sample(ids, ids, positions)])).logits[:, start:end]
        except Exception:  # it ran without packing, so it does not take these arguments
            return False
        (logits * torch.randn_like(logits)).sum().backward()
    reached = embedded.reached(len(ids))
    return bool(reached[start:end].any()) and not (reached[:start].any() or reached[end:].any())


def _varlen_attention(
    module: Any, query: Any, key: Any, value: Any, mask: None, **keywords: Any
) -> Any:
    """In FlashAttention's place: it gets no mask, and knows of packing by `cu_seq_lens_q` alone."""
    length = query.shape[2]
    bounds = keywords.get("cu_seq_lens_q", torch.tensor([0, length]))
    owner = torch.bucketize(torch.arange(length), bounds, right=True)
    allowed = (owner[:, None] == owner).tril()[None, None]
    return transformers.AttentionInterface()["sdpa"](module, query, key, value, allowed, **keywords)


class _EmbeddingGradients:
    """Inside, the outputs of a model's embeddings collect gradients, in place of its weights."""

    def __init__(self, network: Any) -> None:
        self._embeddings = [m for m in network.modules() if isinstance(m, torch.nn.Embedding)]
        self._outputs: list[torch.Tensor] = []

    def __enter__(self) -> "_EmbeddingGradients":
        self._hooks = [module.register_forward_hook(self._watch) for module in self._embeddings]
        return self

    def __exit__(self, *error: Any) -> None:
        for hook in self._hooks:
            hook.remove()

    def _watch(self, module: Any, inputs: Any, output: Any) -> Any:
        if not isinstance(output, torch.Tensor):
            return output
        self._outputs.append(output.detach().requires_grad_())
        return self._outputs[-1].clone()  # a model may change it in place

    def reached(self, length: int) -> torch.Tensor:
        """For each token of a batch of one row: whether any gradient came to it."""
        reached = torch.zeros(length, dtype=torch.bool)
        for output in self._outputs:
            if output.grad is not None and output.shape[:2] == (1, length):
                reached |= output.grad[0].flatten(1).ne(0).any(dim=1)
        return reached
