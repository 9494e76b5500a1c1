"""Building the transformers model: its config, its initial weights and its collator."""

import copy
from collections.abc import Sequence
from contextlib import nullcontext
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

import torch
import transformers

from d3ds.config.section import unknown_key_hint
from d3ds.config.train import ModelConfig
from d3ds.data.digest import digest_of, sampled_hash
from d3ds.data.remote.answers import ask_once
from d3ds.data.samples.sample import Collate
from d3ds.data.tokens.tokenizer import Tokenizer
from d3ds.errors import D3dsError
from d3ds.loading.positions import rotate_by_own_length
from d3ds.loading.unpadded import has_router_loss
from d3ds.model.errors import reraising
from d3ds.model.lora import with_adapters
from d3ds.model.settings import keywords_for
from d3ds.model.weights import load_trained

_POSITION_LIMITS = ("max_position_embeddings", "max_seq_len", "max_target_positions")
DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
_WEIGHT_FILES = ("*.safetensors", "pytorch_model*.bin")
# Reentrant checkpointing loses the gradient of a layer's side outputs, such as shared keys and
# values or a router's logits. The determinism check would trip on weights that ZeRO-3 has freed.
_CHECKPOINTING = {"use_reentrant": False, "determinism_check": "none"}
RECOMPUTES_EVERY: dict[bool | str, int] = {True: 1, "selective": 2}
"""One block in this many is recomputed, by the value of `model.activation_checkpointing`."""


def load_architecture(model: ModelConfig, tokenizer: Tokenizer, seq_len: int) -> Any:
    """Load the transformers config, and check that it takes samples of `seq_len` tokens."""
    if model.name is not None:
        with reraising(f"model.name: cannot load {model.name}"):
            architecture = ask_once(transformers.AutoConfig.from_pretrained, model.name)
    elif model.architecture in transformers.CONFIG_MAPPING:
        with reraising(f"model.architecture: a {model.architecture} model has no defaults"):
            architecture = transformers.AutoConfig.for_model(model.architecture)
    else:
        hint = unknown_key_hint(str(model.architecture), list(transformers.CONFIG_MAPPING))
        raise D3dsError(f"model.architecture: transformers has no '{model.architecture}'; {hint}")
    with reraising(f"model: a {architecture.model_type} model is no language model"):
        architecture.get_text_config()
    with reraising("model.settings"):
        settings = keywords_for(architecture, model.settings, is_trained=model.name is not None)
        if model.name is None:
            settings = _fresh_settings(architecture, tokenizer, seq_len, settings)
            architecture = transformers.AutoConfig.for_model(model.architecture, **settings)
        elif settings:
            architecture = ask_once(transformers.AutoConfig.from_pretrained, model.name, **settings)
    if seq_len > (positions := position_limit(architecture) or seq_len):
        advice = "Lower it"
        if model.name and getattr(architecture.get_text_config(), "rope_parameters", None):
            advice += (
                f", or extend them with model.settings: {{max_position_embeddings: {seq_len}, "
                f"rope_parameters: {{rope_type: yarn, factor: {-(-seq_len // positions)}.0}}}}"
            )
        raise D3dsError(
            f"data.seq_len: {seq_len} is more than the model's {positions} positions. {advice}"
        )
    return architecture


def position_limit(architecture: Any) -> int | None:
    """The longest sequence that the model takes, or None if its config names no limit."""
    limits = (getattr(architecture.get_text_config(), key, None) for key in _POSITION_LIMITS)
    return next((limit for limit in limits if limit is not None and limit > 0), None)


def _fresh_settings(
    default: Any, tokenizer: Tokenizer, seq_len: int, given: dict[str, Any]
) -> dict[str, Any]:
    """Return the settings of a fresh model: the tokenizer's, overridden by `given`."""
    # No pad id: it is often the EOS, whose embedding would then never be trained.
    settings = {"vocab_size": tokenizer.vocab_size, "pad_token_id": None}
    bos = tokenizer.for_transformers().bos_token_id  # without one, a document follows an EOS
    settings["bos_token_id"] = tokenizer.eos_id if bos is None else bos
    settings["eos_token_id"] = tokenizer.eos_id
    if seq_len > (getattr(default, "max_position_embeddings", None) or seq_len):
        settings["max_position_embeddings"] = seq_len
    aliases = default.attribute_map
    return {aliases.get(key, key): value for key, value in (settings | given).items()}


def uses_flash_attention(architecture: Any) -> bool:
    return "flash" in (architecture._attn_implementation or "")


def for_cpu(architecture: Any) -> Any:
    """Copy the config with the default attention, as others may need a GPU or a package."""
    architecture = copy.deepcopy(architecture)
    if architecture._attn_implementation not in ("eager", "sdpa"):
        architecture._attn_implementation = None
    return architecture


def collate_for(architecture: Any, tokenizer: Tokenizer) -> Collate:
    # Padding is never trained on, so any token will do where the model lacks the tokenizer's.
    is_known = tokenizer.pad_id < architecture.get_text_config().vocab_size
    return Collate(
        pad_id=tokenizer.pad_id if is_known else 0,
        flash_attention=uses_flash_attention(architecture),
        router_loss=has_router_loss(architecture),
    )


def build_model(
    model: ModelConfig, architecture: Any, *, weights: bool = True, token_rows: Sequence[int] = ()
) -> Any:
    """Build the model to train, in fp32. Without `weights` it lives on the meta device."""
    with nullcontext() if weights else torch.device("meta"):
        origin = (model.name, architecture) if weights else (None, for_cpu(architecture))
        return make_trainable(base_model(*origin), model, token_rows)


def base_model(
    name: str | None, architecture: Any, dtype: torch.dtype = torch.float32, strict: bool = True
) -> Any:
    """Load the pretrained model `name` as `dtype`, or initialise a new one if `name` is None.

    New weights are drawn in fp32, so that a seed gives the same model at any precision.
    """
    architecture = copy.deepcopy(architecture)
    if name is not None:
        return load_trained(name, strict=strict, config=architecture, dtype=dtype)
    with reraising(f"model: cannot build this {architecture.model_type} model"):
        return transformers.AutoModelForCausalLM.from_config(architecture, dtype=torch.float32)


def make_trainable(network: Any, model: ModelConfig, token_rows: Sequence[int]) -> Any:
    """Apply the config's activation checkpointing, LoRA and frozen parameters."""
    rotate_by_own_length(network)
    if every := RECOMPUTES_EVERY.get(model.activation_checkpointing):
        with reraising("model.activation_checkpointing"):
            network.activation_checkpointing_enable(_CHECKPOINTING, every_n_layers=every)
    if model.lora is not None:
        network = with_adapters(network, model.lora, token_rows)
    freeze(network, model.freeze)
    return network.train()


def freeze(network: Any, patterns: list[str]) -> None:
    named = list(network.named_parameters(remove_duplicate=False))
    for pattern in patterns:
        matches = [parameter for name, parameter in named if fnmatchcase(name, pattern)]
        if not matches:
            raise D3dsError(
                f"model.freeze: '{pattern}' matches no parameter; one is named {named[0][0]}"
            )
        for parameter in matches:
            parameter.requires_grad_(False)
    if not any(parameter.requires_grad for _, parameter in named):
        raise D3dsError("model.freeze: no parameter is left to train")


def model_fingerprint(model: ModelConfig) -> str:
    """Hash the model's settings and initial weights. Moving its folder keeps the hash."""
    origin: Any = model.name or model.architecture
    if model.name is not None and Path(model.name).is_dir():
        files = sorted(path for name in _WEIGHT_FILES for path in Path(model.name).glob(name))
        if not files:
            raise D3dsError(f"model.name: {model.name} holds no weights")
        origin = [sampled_hash(path) for path in files]
    chosen = model.model_dump(include={"settings", "freeze", "lora"}, exclude_defaults=True)
    chosen.get("settings", {}).pop("attn_implementation", None)
    return digest_of(origin, chosen)
