"""A cheap copy of a model of any size, which a CPU can run.

The copy is built on the meta device, with the real widths and settings but a small vocabulary. Only
one layer of each kind computes, and all matrices are views of one random buffer. So its cost
follows the model's width, and not its depth or its number of experts.
"""

from collections import Counter
from typing import Any, NamedTuple

import torch

from d3ds.config.train import ModelConfig
from d3ds.model.build import base_model, for_cpu, make_trainable

VOCABULARY = 64
_LONG_TABLE = 10_000  # rows; position embeddings have fewer, and their rows must differ


class MetaModel(NamedTuple):
    network: Any
    size: int
    """The number of parameters in the matrices that compute."""
    layers: Counter[torch.nn.Module]
    """Each layer that computes, with the number of the model's layers that it represents."""


def build_meta_model(
    model: ModelConfig, architecture: Any, dtype: torch.dtype = torch.float32
) -> MetaModel:
    """Build the copy. Its weights are drawn from torch's global generator."""
    small = for_cpu(architecture)
    text = small.get_text_config()
    copies = [k for k, v in vars(text).items() if "vocab_size" in k and v == text.vocab_size]
    text.update(dict.fromkeys(["vocab_size", *copies], VOCABULARY))
    if (getattr(text, "pad_token_id", None) or 0) >= VOCABULARY:
        text.pad_token_id = 0
    small._experts_implementation = "eager"  # it takes one expert at a time, so copies none
    with torch.device("meta"):
        network = base_model(None, small)
    _replace(
        network, torch.nn.Module.named_buffers, lambda old: torch.zeros_like(old, device="cpu")
    )
    network.initialize_weights()  # this fills the buffers, such as rotary angles
    with torch.device("meta"):
        network = make_trainable(network, model, token_rows=())
    for module in network.modules():
        if hasattr(module, "parameter_name"):  # peft's adapter on all experts, which it would copy
            module.enable_adapters(False)
    idle, layers = _skip_repeated_layers(network, getattr(text, "layer_types", None) or [])
    tables = {m.weight for m in network.modules() if isinstance(m, torch.nn.Embedding)}

    def stored_shape(parameter: torch.Tensor) -> torch.Size:
        """Experts all share one matrix, and the rows of a long table share one row."""
        is_long_table = parameter in tables and len(parameter) > _LONG_TABLE
        return parameter.shape[-1:] if is_long_table else parameter.shape[-2:]

    sizes = [stored_shape(p).numel() for p in network.parameters() if p not in idle]
    numbers = (0.02 * torch.randn(65_537)).to(dtype).repeat(max(sizes) // 65_537 + 1)

    def random_like(old: torch.Tensor) -> torch.nn.Parameter:
        # Not the model's own first weights: a gate that starts at zero would hide a leak.
        shape = stored_shape(old)
        if old in idle:
            values = torch.zeros(())
        elif old.ndim < 2:
            values = torch.rand(shape) + 0.5
        else:
            values = numbers[: shape.numel()].view(shape)
        return torch.nn.Parameter(values.to(dtype).expand(old.shape), old.requires_grad)

    _replace(network, torch.nn.Module.named_parameters, random_like)
    return MetaModel(network, sum(sizes), layers)


def _replace(network: Any, named_tensors: Any, make: Any) -> None:
    for module in network.modules():
        for name, old in list(named_tensors(module, recurse=False, remove_duplicate=False)):
            setattr(module, name, make(old))


def _skip_repeated_layers(
    network: Any, layer_types: list[str]
) -> tuple[set[torch.Tensor], Counter[torch.nn.Module]]:
    """Make each layer that is like an earlier one return the last output, without computing.

    Returns the parameters that are now unused, and the counts for `MetaModel.layers`.
    """
    depth = getattr(network.config.get_text_config(), "num_hidden_layers", None)
    stacks = (
        m for m in network.modules() if isinstance(m, torch.nn.ModuleList) and len(m) == depth
    )
    outputs: list[Any] = []
    seen: dict[Any, torch.nn.Module] = {}
    layers: Counter[torch.nn.Module] = Counter()
    idle: set[torch.Tensor] = set()
    used: set[torch.Tensor] = set()
    for number, layer in enumerate(next(stacks, ())):
        shapes = tuple((name, p.shape) for name, p in layer.named_parameters())
        flags = tuple(v for m in layer.modules() for v in vars(m).values() if isinstance(v, bool))
        kind = (type(layer), shapes, flags, *layer_types[number : number + 1])
        if kind in seen:
            layer.forward = lambda *_, **__: outputs[-1]
            idle.update(layer.parameters())
        else:
            seen[kind] = layer
            layer.register_forward_hook(lambda _, __, output: outputs.append(output))
            used.update(layer.parameters())
        layers[seen[kind]] += 1
    return idle - used, layers
