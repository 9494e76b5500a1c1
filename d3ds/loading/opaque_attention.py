"""Attention within each document of a row, as one operator that `torch.compile` does not enter.

A traced loop over the documents would be compiled again for each number of them. This serves where
`varlen_attn` cannot: on a CPU, in fp32, and with dropout.
"""

from collections.abc import Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad, scaled_dot_product_attention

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
    """Take [1, heads, L, d] to [1, L, heads, d]. A token sees at most `window` tokens.

    `bounds` has a row for the queries and one for the keys, of which a document may have more.
    """
    seed = torch.randint(2**31, (), device=query.device) if dropout else None
    inputs = (tensor.to(value.dtype) for tensor in (query, key, value))  # as autocast would
    return _forward(*inputs, bounds, seed, scale, window, dropout)


def attend_in_turn(
    bounds: Sequence[list[int]],
    scale: float | None,
    window: int | None,
    dropout: float,
    *inputs: Tensor,
) -> Tensor:
    """Do the work of `attend_by_document`, where the compiler may see it."""
    attend = partial(scaled_dot_product_attention, dropout_p=dropout, scale=scale)
    (queries, keys), (query, *others) = np.diff(bounds).tolist(), inputs
    if (group := query.shape[1] // others[0].shape[1]) > 1:
        others = [each.repeat_interleave(group, dim=1) for each in others]
    documents = zip(query.split(queries, 2), *(each.split(keys, 2) for each in others), strict=True)
    outputs = [_causal(attend, window, *each) for each in documents if each[0].shape[2]]
    return torch.cat([each.transpose(1, 2) for each in outputs], dim=1).contiguous()


def _causal(attend: Any, window: int | None, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    """Attend causally, where the last query belongs to the last key."""
    queries, keys = query.shape[2], key.shape[2]
    earlier = keys - queries
    if not keys:
        return value.new_zeros(*query.shape[:3], value.shape[3])
    if keys <= (window or keys) and 2 * earlier <= queries:  # a few idle queries beat a mask
        padded = pad(query, (0, 0, earlier, 0)) if earlier else query
        return attend(padded, key, value, is_causal=True)[:, :, earlier:]
    mask = query.new_ones(queries, keys, dtype=torch.bool).tril(earlier)
    return attend(query, key, value, attn_mask=mask.triu(earlier + 1 - (window or keys)))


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
        return attend_in_turn(bounds.tolist(), scale, window, dropout, query, key, value)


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
    attend = partial(attend_in_turn, bounds.tolist(), scale, window, dropout)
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
