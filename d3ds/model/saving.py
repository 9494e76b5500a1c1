"""Saving trained weights as a transformers folder, and verifying that it gives the trained loss."""

import copy
import shutil
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from transformers.utils import cached_file

from d3ds.config.train import ModelConfig
from d3ds.data.tokens.tokenizer import Tokenizer
from d3ds.errors import D3dsError, DivergedError
from d3ds.loading.losses import token_losses
from d3ds.model.build import build_model, for_cpu
from d3ds.model.errors import reraising
from d3ds.model.weights import load_trained

# The tokens' losses may differ by this times (1 + loss) on average. In 16 bits, other kernels and
# merged adapters round differently, and may send a token to another expert.
_TOLERANCE, _TOLERANCE_IN_16_BITS = 1e-3, 1e-1
_PROCESSOR_FILES = (
    "processor_config.json",
    "preprocessor_config.json",
    "video_preprocessor_config.json",
)


def losses_of(model: Any, ids: torch.Tensor) -> torch.Tensor:
    """Return the next-token loss at each position of `ids`, on the CPU."""
    return token_losses(model, {"input_ids": ids, "labels": ids})[0].cpu()


def require_finite(tensors: Iterable[torch.Tensor], what: str) -> None:
    if not all(tensor.isfinite().all() for tensor in tensors):
        raise DivergedError(
            f"{what} not finite, so no model was exported. Lower train.lr, and remove the "
            "last checkpoint; the same command then trains from the one before."
        )


def save_model(
    folder: Path,
    model: ModelConfig,
    architecture: Any,
    tokenizer: Tokenizer,
    weights: dict[str, torch.Tensor],
    token_rows: Sequence[int] = (),
    has_chats: bool = False,
) -> None:
    """Write a folder that `from_pretrained` loads. LoRA's adapters are merged, and also kept."""
    network = build_model(model, architecture, weights=False, token_rows=token_rows)
    network.load_state_dict(weights, assign=True)
    if model.lora is not None:
        network.save_pretrained(folder / "adapter", save_embedding_layers=False)
        _untie_if_adapted(network.get_base_model())
        # Merging token rows makes two equal copies of a tied embedding, and peft would untie them.
        if ties_again := token_rows and getattr(network.config, "tie_word_embeddings", False):
            network.config.tie_word_embeddings = False
        network = network.merge_and_unload()
        if ties_again:
            network.config.tie_word_embeddings = True
            network.tie_weights(missing_keys=set())
    require_finite(network.parameters(), "the model's weights are")
    generation = _generation_config(network, model.name, tokenizer, has_chats)
    if (base := model.name) is not None:
        network = _with_towers(network, base, architecture)
    # transformers loads some generation settings that it refuses to save, such as a temperature
    # without sampling. So they are written apart.
    network.generation_config = transformers.GenerationConfig()
    network.save_pretrained(folder)
    generation.to_json_file(folder / "generation_config.json")
    tokenizer.save(folder)
    for name in _PROCESSOR_FILES if base and network.config.sub_configs else ():
        with suppress(OSError):  # the base has no such file
            shutil.copyfile(cached_file(base, name) or "", folder / name)
    for path in folder.rglob("*.safetensors"):  # safetensors ignores the umask
        shutil.copymode(folder / "config.json", path)


def _with_towers(network: Any, base: str, architecture: Any) -> Any:
    """Put the trained language model back into `base`, if that has vision or audio towers."""
    is_multimodal = type(architecture) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    if not is_multimodal or isinstance(network.config, type(architecture)):
        return network
    whole, report = transformers.AutoModelForImageTextToText.from_pretrained(
        base, config=for_cpu(architecture), dtype=network.dtype, output_loading_info=True
    )
    if report["missing_keys"]:  # the base has no towers either
        return network
    decoder = next(module for module in whole.modules() if type(module) is type(network.model))
    decoder.load_state_dict(network.model.state_dict(), assign=True)
    whole.get_input_embeddings().weight = network.get_input_embeddings().weight
    whole.get_output_embeddings().weight = network.get_output_embeddings().weight
    for config in (whole.config, whole.config.get_text_config()):
        config.tie_word_embeddings = network.config.tie_word_embeddings
    return whole


def _untie_if_adapted(network: Any) -> None:
    """Untie the head from the embedding if either has an adapter, which changes it alone."""
    embedding, head = network.get_input_embeddings(), network.get_output_embeddings()
    is_adapted = any(hasattr(module, "base_layer") for module in (embedding, head))
    if is_adapted and head.weight.data_ptr() == embedding.weight.data_ptr():
        getattr(head, "base_layer", head).weight = torch.nn.Parameter(head.weight.detach().clone())
        for config in (network.config, network.config.get_text_config()):
            config.tie_word_embeddings = False


def _generation_config(
    network: Any, base: str | None, tokenizer: Tokenizer, has_chats: bool
) -> Any:
    """Return the base model's generation config, which also stops at the trained end tokens."""
    generation = copy.deepcopy(network.generation_config)
    if base is not None:
        with suppress(OSError):  # not every model has one
            generation = transformers.GenerationConfig.from_pretrained(base)
    eos = generation.eos_token_id
    stops = [*([] if eos is None else np.ravel(eos).tolist()), tokenizer.eos_id]
    if has_chats:
        stops += tokenizer.stop_ids()
    stops = list(dict.fromkeys(stops))
    generation.eos_token_id = stops if len(stops) > 1 else stops[0]
    generation._from_model_config = False  # else config.json could override it
    return generation


def verify_saved(folder: Path, attention: str, ids: torch.Tensor, trained: torch.Tensor) -> None:
    """Load `folder` back, and compare its losses on `ids` with the `trained` ones."""
    kept = "The trained weights are safe in the run's last checkpoint"
    with reraising(f"{folder} cannot be loaded back. {kept}"), torch.no_grad():
        network = load_trained(str(folder), dtype="auto", attn_implementation=attention)
        exported = losses_of(network, ids)
    tolerance = _TOLERANCE if network.dtype == torch.float32 else _TOLERANCE_IN_16_BITS
    difference = (exported - trained).abs().mean()
    if not difference <= tolerance * (1 + trained.mean()):
        raise D3dsError(
            f"the export in {folder} is not the trained model: on a training sample its loss is "
            f"{exported.mean():.4f} in place of {trained.mean():.4f}, and a token's differs by "
            f"{difference:.4f} on average. {kept}, which `d3ds eval` and model.checkpoint can read."
        )
