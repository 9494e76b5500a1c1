"""Watching a layer inside a compiled graph, through two operators that the compiler does not enter.

An operator takes no Python object, and a number that differed between blocks would give each block
a graph of its own. So a layer and a pass come as tickets: small tensors that name them.
"""

from itertools import count
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor

from d3ds.watch.projection import folded_dtype

_NUMBERS = count()
_HOLDERS: WeakValueDictionary[float, Any] = WeakValueDictionary()


def ticket_for(holder: Any) -> Tensor:
    _HOLDERS[number := next(_NUMBERS)] = holder
    return torch.tensor([number], dtype=torch.float64, device="cpu")


def watched_in_graph(
    inputs: Tensor, output: Tensor, side: int, layer: Tensor, sketches: Tensor
) -> Tensor:
    """Return `output`, whose backward pass now adds the `layer`'s term to `sketches`.

    `layer` must require a gradient. The compiler drops an operator whose result nothing needs.
    """
    return _Watched.apply(output, _fold(inputs, side, layer.detach()), layer, sketches)


class _Watched(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, output: Tensor, folded: Tensor, layer: Tensor, sketches: Tensor
    ) -> Tensor:
        ctx.save_for_backward(folded, layer, sketches)
        return output.clone()  # a view could not be changed in place; the compiler drops the copy

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        return gradient, None, _add(gradient, *ctx.saved_tensors), None


@torch.library.custom_op("d3ds::watch_fold", mutates_args=())
def _fold(inputs: Tensor, side: int, layer: Tensor) -> Tensor:
    with torch.autocast(inputs.device.type, enabled=False):
        return _HOLDERS[layer.item()].inputs(inputs).contiguous()


@torch.library.custom_op("d3ds::watch_add", mutates_args=())
def _add(gradient: Tensor, folded: Tensor, layer: Tensor, sketches: Tensor) -> Tensor:
    if (found := _HOLDERS.get(sketches.item())) is not None:  # or its step was dropped
        with torch.autocast(gradient.device.type, enabled=False):
            found.add(_HOLDERS[layer.item()], folded, gradient)
    return torch.zeros_like(layer)


_fold.register_fake(lambda x, side, _: x.new_empty(*x.shape[:-1], side, dtype=folded_dtype(x)))
_add.register_fake(lambda gradient, folded, layer, sketches: torch.empty_like(layer))
