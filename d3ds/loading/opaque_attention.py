"""Attention within each document of a row, as one operator that `torch.compile` does not enter.

A traced loop over the documents would be compiled again for each number of them. This serves where
`varlen_attn` cannot: on a CPU, in fp32, and with dropout.
"""

from contextlib import nullcontext
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from d3ds.randomness import seeded


def attend_by_document(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    bounds: Tensor,
    scale: float | None,
    window: int | None,
    dropout: float,
) -> Tensor:
    """Take [1, heads, L, d] to [1, L, heads, d]. A token sees at most `window` tokens."""
    seed = torch.randint(2**31, (), device=query.device) if dropout else None
    inputs = (tensor.to(value.dtype) for tensor in (query, key, value))  # as autocast would
    return _forward(*inputs, bounds, seed, scale, window, dropout)


def _attend(
    bounds: list[int], scale: float | None, window: int | None, dropout: float, *inputs: Tensor
) -> Tensor:
    attend: Any = partial(scaled_dot_product_attention, dropout_p=dropout, scale=scale)
    heads, lengths, outputs = inputs[0].shape[1], np.diff(np.unique(bounds)).tolist(), []
    split = (t.repeat_interleave(heads // t.shape[1], dim=1).split(lengths, dim=2) for t in inputs)
    for length, *pieces in zip(lengths, *split, strict=True):
        mask = None
        if window and length > window:
            mask = pieces[0].new_ones(length, length, dtype=torch.bool).tril().triu(1 - window)
        outputs.append(attend(*pieces, attn_mask=mask, is_causal=mask is None).transpose(1, 2))
    return torch.cat(outputs, dim=1).contiguous()


@torch.library.custom_op("d3ds::attend_by_document", mutates_args=())
def _forward(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    bounds: Tensor,
    seed: Tensor | None,
    scale: float | None,
    window: int | None,
    dropout: float,
) -> Tensor:
    with nullcontext() if seed is None else seeded(int(seed)):
        return _attend(bounds.tolist(), scale, window, dropout, query, key, value)


@torch.library.custom_op("d3ds::attend_by_document_backward", mutates_args=())
def _backward(
    gradient: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    bounds: Tensor,
    seed: Tensor | None,
    scale: float | None,
    window: int | None,
    dropout: float,
) -> list[Tensor]:
    """Run the attention again, since an operator can save no graph."""
    attend = partial(_attend, bounds.tolist(), scale, window, dropout)
    with nullcontext() if seed is None else seeded(int(seed)):
        backward = torch.func.vjp(attend, query, key, value)[1]
    return [each.contiguous() for each in backward(gradient)]


def _save(ctx: Any, inputs: Any, output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:5])
    ctx.settings = inputs[5:]


_forward.register_fake(lambda q, k, v, *_: q.new_empty(1, q.shape[2], q.shape[1], v.shape[3]))
_backward.register_fake(lambda _, *inputs: [each.new_empty(each.shape) for each in inputs[:3]])
_forward.register_autograd(
    lambda ctx, gradient: (*_backward(gradient, *ctx.saved_tensors, *ctx.settings), *[None] * 5),
    setup_context=_save,
)
