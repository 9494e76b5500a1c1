"""LoRA through peft. It also trains the embeddings of chat tokens that the base never learnt."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch

from d3ds.config.train import LoraConfig
from d3ds.data.tokens.tokenizer import Tokenizer
from d3ds.errors import D3dsError
from d3ds.extras import require
from d3ds.model.errors import reraising

_ALIKE = 0.995  # two rows of the head with a higher cosine were never trained as targets
_ROWS_AT_ONCE = 8192
_MAMBAS = ("mamba", "mamba2", "falcon_mamba", "falcon_h1", "nemotron_h")  # as peft lists them


def with_adapters(network: Any, lora: LoraConfig, token_rows: Sequence[int]) -> Any:
    """Add adapters. Also train `token_rows` of the embedding and the head, if they have none."""
    require("peft", "model.lora")
    import peft

    embedding, head = network.get_input_embeddings(), network.get_output_embeddings()
    tables = {n: m for n, m in network.named_modules() if token_rows and m in (embedding, head)}
    taken = {m.weight for n, m in tables.items() for t in lora.targets or () if _matches(t, [n])}
    tables = {name: module for name, module in tables.items() if module.weight not in taken}
    if not all(map(_is_plain, tables.values())):
        raise D3dsError(
            "model.lora: this base model never learnt its chat tokens, and peft cannot train "
            "their rows in its kind of embedding or head. Train it without lora."
        )
    settings = peft.LoraConfig(
        r=lora.rank,
        lora_alpha=lora.alpha,
        lora_dropout=lora.dropout,
        target_modules=lora.targets or "all-linear",
        exclude_modules=None if lora.targets else _not_adaptable(network) or None,
        trainable_token_indices={name: list(token_rows) for name in tables} or None,
        fan_in_fan_out=any(type(module).__name__ == "Conv1D" for module in network.modules()),
        task_type="CAUSAL_LM",
    )
    with reraising("model.lora"):
        # peft would make them fp32, which DeepSpeed undoes only if it partitions the model itself.
        adapted = peft.get_peft_model(network, settings, autocast_adapter_dtype=False)
    if head in tables.values():  # some models read it, and peft's wrapper lacks it
        network.get_output_embeddings().out_features = head.out_features
    return adapted


def _is_plain(layer: Any) -> bool:
    """Whether peft can train rows of this layer. It replaces `forward`, and keeps only a scale."""
    plain = (torch.nn.Linear.forward, torch.nn.Embedding.forward)
    return type(layer).forward in plain or hasattr(layer, "embed_scale")


def _not_adaptable(network: Any) -> list[str]:
    """Name the layers that adapters would break: routers, and Mamba's fused `out_proj`."""
    linear = ((n, m) for n, m in network.named_modules() if isinstance(m, torch.nn.Linear))
    routers = [name for name, module in linear if "Router" in type(module).__name__]
    return [*routers, "out_proj"] if network.config.model_type in _MAMBAS else routers


def check_targets(network: Any, targets: list[str]) -> None:
    """Refuse a target that matches nothing, which peft allows, and adapters that cannot merge."""
    adapted, modules = network.targeted_module_names, network.active_peft_config.target_modules
    if network.targeted_parameter_names:  # peft has turned some targets into those of experts
        targets = [target for target in targets if target in modules]
    if unmatched := [target for target in targets if not _matches(target, adapted)]:
        raise D3dsError(
            f"model.lora.targets: no module of this model is named {', '.join(unmatched)}. "
            "Correct them, or leave out targets to adapt every linear layer."
        )
    tables = (network.get_input_embeddings(), network.get_output_embeddings())
    owners: dict[torch.Tensor, str] = {}
    for name in adapted:
        layer = network.get_base_model().get_submodule(name)
        if layer not in tables and owners.setdefault(layer.weight, name) != name:
            raise D3dsError(
                f"model.lora: {name} shares its weight with another layer, so their adapters "
                "could not be merged. Name other layers in model.lora.targets."
            )


def _matches(target: str, names: Iterable[str]) -> bool:
    return any(f".{name}".endswith(f".{target}") for name in names)


def chat_tokens(tokenizer: Tokenizer, conversation: Sequence[int]) -> list[int]:
    """The added tokens that the chat template spells out, or that `conversation` holds."""
    added, template = tokenizer.for_transformers().get_added_vocab(), str(tokenizer.chat_template)
    return sorted(n for token, n in added.items() if token in template or n in conversation)


@torch.no_grad()
def untrained_rows(head: torch.Tensor, tokens: list[int]) -> list[int]:
    """Return the `tokens` whose row in `head` is zero or nearly parallel to another row.

    Tokens that were never a target all got the same gradient, so their rows end up alike. No
    adapter below the head can then make one of them likelier than the others.
    """
    normalize = torch.nn.functional.normalize
    candidates = normalize(head[tokens].float())
    alike = torch.zeros(len(tokens), device=head.device)
    for rows in head.split(_ROWS_AT_ONCE):
        alike += (candidates @ normalize(rows.float()).T > _ALIKE).sum(dim=1)
    return [token for token, count in zip(tokens, alike.tolist(), strict=True) if count != 1]
