"""The activations that a forward pass saves for backward, counted on a cheap copy of the model."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from d3ds.config.train import Checkpointing, ModelConfig
from d3ds.data.samples.sample import Collate, Sample
from d3ds.integrations.laying_out import width_of
from d3ds.model.build import RECOMPUTES_EVERY
from d3ds.model.loss import language_loss
from d3ds.model.meta_model import VOCABULARY, build_meta_model

_MOST_TOKENS = 256
_PRODUCTS = (torch.ops.aten.mm, torch.ops.aten.addmm, torch.ops.aten.bmm)


class Activations:
    """Counts a short sample's saved tensors once, and scales them to a pass of any shape.

    Attention scores grow with the square of the length, and fused attention keeps none.
    """

    def __init__(
        self,
        model: ModelConfig,
        architecture: Any,
        dtype: torch.dtype,
        seq_len: int,
        has_fused_attention: bool,
    ) -> None:
        counted = (min(seq_len, _MOST_TOKENS) - 1) | 1  # odd, so that it is unlike any width
        ids = np.arange(counted) % VOCABULARY
        with torch.random.fork_rng(devices=[]), torch.enable_grad(), _WithoutProducts():
            plain = model.model_copy(update={"activation_checkpointing": False})
            network, _, layers = build_meta_model(plain, architecture, dtype)
            with _saved_by_layer(network, list(layers)) as saved:
                language_loss(network, Collate(0)([Sample(ids, ids)]))
        rates = {layer: np.zeros(2) for layer in (None, *layers)}  # for a token, and for a pair
        for layer, tensor in saved.values():
            is_scores = tensor.ndim > 2 and tensor.shape[-2:] == (counted, counted)
            if not (is_scores and has_fused_attention):
                size = tensor.untyped_storage().nbytes()
                rates[layer] += (0, size / counted**2) if is_scores else (size / counted, 0)
        self._outside = rates[None] - (VOCABULARY * torch.float32.itemsize, 0)  # the copy's logits
        self._layers = [(rates[layer], count) for layer, count in layers.items()]
        self._inputs = np.array([width_of(architecture) * dtype.itemsize, 0])

    def kept(self, rows: float, length: int, checkpointing: Checkpointing) -> float:
        """Return the bytes held when the backward pass begins, without the logits."""
        every = RECOMPUTES_EVERY.get(checkpointing)
        rates = self._outside.copy()
        for rate, count in self._layers:
            recomputed = count // every if every else 0
            rates += recomputed * self._inputs + (count - recomputed) * rate
        return float(rates @ (rows * length, rows * length**2))

    def layer(self, rows: float, length: int) -> float:
        """Return the bytes of the largest layer, whether they are kept or recomputed."""
        sizes = (rate @ (rows * length, rows * length**2) for rate, _ in self._layers)
        return float(max(sizes, default=0))


@contextmanager
def _saved_by_layer(network: Any, layers: list[Any]) -> Iterator[dict[int, tuple[Any, Any]]]:
    """Yield a dict from the address of each saved tensor to its layer, or None, and itself."""
    weights = {parameter.untyped_storage().data_ptr() for parameter in network.parameters()}
    saved: dict[int, tuple[Any, Any]] = {}
    entered: list[Any] = [None]

    def note(tensor: torch.Tensor) -> torch.Tensor:
        if (address := tensor.untyped_storage().data_ptr()) not in weights:
            saved.setdefault(address, (entered[-1], tensor))
        return tensor.detach()

    with ExitStack() as hooks, torch.autograd.graph.saved_tensors_hooks(note, lambda kept: kept):
        for layer in layers:
            hooks.enter_context(layer.register_forward_pre_hook(lambda m, _: entered.append(m)))
            hooks.enter_context(layer.register_forward_hook(lambda *_: entered.append(None)))
        yield saved


class _WithoutProducts(TorchDispatchMode):
    """Makes matrix products return zeros. Only shapes count, and wide products are slow."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func.overloadpacket not in _PRODUCTS:
            return func(*args, **kwargs or {})
        left, right = args[-2:]
        return left.new_zeros(*left.shape[:-1], right.shape[-1])
