"""The random projection of a model's linear layers to one r x r matrix."""

import hashlib
import math
import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.nn import Module
from torch.nn.functional import pad

from d3ds.backends.base import Backend
from d3ds.backends.ranks import all_reduced
from d3ds.backends.shards import ParamShard, unwrapped
from d3ds.loading.batches import Batch
from d3ds.measure.prober import Prober

_SIDES = (128, 64, 32)
_SHARE_OF_FLOPS = 0.015  # that the outer products may add, where the size is left to d3ds


def folded_dtype(values: torch.Tensor) -> torch.dtype:
    """fp16 gives fp32, since its sums could overflow."""
    is_kept = values.dtype == torch.bfloat16 and values.device.type != "cpu"
    return torch.bfloat16 if is_kept else torch.float32


class Fold:
    """A CountSketch from `width` to `side` numbers: random signs, then index i goes to i mod side.

    It costs one pass over its input for any `side`, and holds no matrix. The buckets are rotated at
    random, or the few large activations of a transformer would meet in one bucket in every layer.
    """

    def __init__(self, key: str, width: int, side: int) -> None:
        drawn = hashlib.shake_128(key.encode()).digest(4 + -(-width // 8))
        bits = np.unpackbits(np.frombuffer(drawn[4:], np.uint8), count=width)
        self.width, self.side = width, side
        self._shift = int.from_bytes(drawn[:4], "little") % side
        self._signs = torch.from_numpy(1 - 2 * bits.astype(np.float32))

    def __call__(self, values: torch.Tensor) -> torch.Tensor:
        """Fold [..., width] to [..., side]."""
        self._signs = self._signs.to(values.device, folded_dtype(values))
        if values.device.type == "cpu":
            return self._in_one_pass(values)
        signed, rest = values * self._signs, self.width % self.side
        if self.width < self.side:
            return pad(signed, (0, self.side - rest)).roll(self._shift, -1)
        folded = signed[..., : self.width - rest].unflatten(-1, (-1, self.side)).sum(-2)
        if rest:
            folded[..., :rest] += signed[..., -rest:]
        return folded.roll(self._shift, -1)

    def _in_one_pass(self, values: torch.Tensor) -> torch.Tensor:
        """Fold without a large temporary. On a GPU, the many small kernels would cost more."""
        folded = values.new_zeros(*values.shape[:-1], self.side, dtype=torch.float32)
        for origin in range(-self._shift, self.width, self.side):
            first, end = max(origin, 0), min(origin + self.side, self.width)
            buckets = folded[..., first - origin : end - origin]
            buckets.addcmul_(values[..., first:end], self._signs[first:end])
        return folded


@dataclass(frozen=True, eq=False)
class Layer:
    """A watched layer, and the folds of its two sides."""

    name: str
    module: Module
    inputs: Fold
    outputs: Fold

    def project(self, start: int, piece: torch.Tensor) -> torch.Tensor:
        """Return P'GQ, where the flattened G is `piece` from index `start` on and 0 elsewhere."""
        if _is_conv1d(self.module):  # its weight is [in, out]
            return _project_range(piece, start, self.inputs, self.outputs).T
        return _project_range(piece, start, self.outputs, self.inputs)


class Projection:
    """A model's projection. It depends only on the seed and the layers' names and widths.

    Args:
        dim: The numbers in a sketch, rounded down to a square. Default: by the model's size.
    """

    def __init__(self, model: Module, dim: int | None, seed: int) -> None:
        self.model, found = model, watched_layers(model)
        self.side = math.isqrt(dim) if dim else _side_for(model, len(found))
        self.dim = self.side**2
        self.layers = []
        for name, module in found.items():
            inputs, outputs = (
                Fold(f"watch\0{seed}\0{name}\0{end}", width, self.side)
                for end, width in zip(("in", "out"), _widths(module), strict=True)
            )
            self.layers.append(Layer(name, module, inputs, outputs))
        self._by_weight = {f"{layer.name}.weight": layer for layer in self.layers}

    @property
    def fingerprint(self) -> str:
        """A hash of the layers. Together with the seed and the size, it fixes the projection."""
        layers = [(layer.name, layer.inputs.width, layer.outputs.width) for layer in self.layers]
        return hashlib.blake2b(repr(sorted(layers)).encode(), digest_size=16).hexdigest()

    def layer_of(self, shard: ParamShard) -> Layer | None:
        """Return the watched layer whose weight contains the shard, if there is one."""
        return self._by_weight.get(unwrapped(shard.name))

    def direction(self, prober: Prober, batch: Batch) -> torch.Tensor:
        """Sketch P g on every rank, for the batch's gradient g and Adam's preconditioner P."""
        scaled = prober.preconditioned(prober.scaled_gradient(batch))
        return self.summed(prober, scaled) / prober.scale

    def summed(self, prober: Prober, vector: Iterable[torch.Tensor]) -> torch.Tensor:
        """Return the whole sketch of a vector in parameter space, on every rank: [dim]."""
        return all_reduced(self.of_shards(prober, vector))

    def of_shards(self, prober: Prober, vector: Iterable[torch.Tensor]) -> torch.Tensor:
        """Return this rank's part of the sketch of a vector in parameter space: [dim]."""
        device = prober.backend.device
        sketch = torch.zeros(self.side, self.side, device=device)
        for shard, piece in zip(prober.gradients.shards, vector, strict=True):
            if (layer := self.layer_of(shard)) is None:
                continue
            sketch += layer.project(*_contiguous(shard, piece.to(device, torch.float32)))
        return sketch.ravel()


def watched_layers(model: Module) -> dict[str, Module]:
    """Return the trainable linear layers, except the output head and the experts.

    The head's gradient mostly says which words a sample has. An expert gets its tokens in an order
    that tells nothing of their samples, and DeepSpeed's router never calls its layer.
    """
    tied = {id(m.weight) for m in model.modules() if isinstance(m, torch.nn.Embedding)}
    modules: list[Any] = list(model.modules())
    heads = [m.get_output_embeddings() for m in modules if hasattr(m, "can_generate")]
    return {
        unwrapped(f"{name}.")[:-1]: module
        for name, module in model.named_modules()
        if (isinstance(module, torch.nn.Linear) or _is_conv1d(module))
        and module.weight.requires_grad
        and id(module.weight) not in tied
        and module not in heads
        and not re.search(r"experts\.|gate\.wg$", name)
    }


def why_not_watched(model: Module) -> str:
    """Return the reason why the model cannot be watched, or "" if it can."""
    if watched_layers(model):
        return ""
    return "the model trains no torch.nn.Linear or Conv1D, besides its head and any experts"


def why_not_watched_on(backend: Backend) -> str:
    if backend.copies > backend.context.ranks or backend.needs_whole_steps:
        return "under tensor, sequence or pipeline parallelism, no rank sees a sample's whole pass"
    return why_not_watched(backend.module)


def _contiguous(shard: ParamShard, piece: torch.Tensor) -> tuple[int, torch.Tensor]:
    """Return a shard's first global index, and its values with zeros in any gaps."""
    starts, lengths = shard.runs()
    if len(starts) < 2:
        return int(starts.sum()), piece
    offsets = np.cumsum(lengths) - lengths
    indices = np.repeat(starts - starts[0] - offsets, lengths) + np.arange(len(piece))
    filled = piece.new_zeros(int(indices[-1]) + 1)
    return int(starts[0]), filled.index_copy_(0, torch.from_numpy(indices).to(piece.device), piece)


def _project_range(piece: torch.Tensor, start: int, rows: Fold, columns: Fold) -> torch.Tensor:
    """Project a matrix that is `piece` from the flat index `start` on, and 0 elsewhere."""
    first_row, before = divmod(start, columns.width)
    whole_rows = pad(piece, (before, -(before + len(piece)) % columns.width))
    folded = columns(whole_rows.view(-1, columns.width))
    return rows(pad(folded.T, (first_row, rows.width - first_row - len(folded)))).T


def _side_for(model: Module, layers: int) -> int:
    """A token costs 6 flops for each weight, and its outer product 2 r^2 in each layer."""
    weights = sum(getattr(p, "ds_numel", p.numel()) for p in model.parameters())
    affordable = (r for r in _SIDES if 2 * r**2 * layers <= _SHARE_OF_FLOPS * 6 * weights)
    return next(affordable, _SIDES[-1])


def _is_conv1d(module: Module) -> bool:
    """Tell whether a module is GPT-2's linear layer."""
    return type(module).__name__ == "Conv1D"


def _widths(module: Module) -> tuple[int, int]:
    """Return a layer's input and output widths. ZeRO-3 empties the weight, and so its shape."""
    names = ("nx", "nf") if _is_conv1d(module) else ("in_features", "out_features")
    return getattr(module, names[0]), getattr(module, names[1])
