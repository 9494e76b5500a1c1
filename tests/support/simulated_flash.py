"""The FlashAttention kernels behind torch's `varlen_attn`, for the simulated GPU.

torch's own function and its autograd rule run. The kernels refuse what CUDA's do.
"""

from contextlib import contextmanager
from unittest.mock import patch

import torch
from torch.nn.attention import varlen

from tests.support.simulated_tensors import Refused


def _weights(query, key, bounds, is_causal, scale, window_size_left, window_size_right, **_):
    """Returns the attention weights, [heads, queries, keys], and the scale.

    A document's last query belongs to its last key. A query that sees no key gives 0.
    """
    documents, from_end = [], []
    for tensor, ends in zip((query, key), bounds, strict=True):
        documents.append(torch.bucketize(torch.arange(len(tensor)), ends, right=True))
        from_end.append(ends[documents[-1]] - torch.arange(len(tensor)))
    is_seen, behind = documents[0][:, None] == documents[1], from_end[1] - from_end[0][:, None]
    right = 0 if is_causal else window_size_right
    is_seen &= (behind <= window_size_left) | (window_size_left < 0)
    is_seen &= (-behind <= right) | (right < 0)
    scale = query.shape[2] ** -0.5 if scale is None else scale
    scores = _by_head(query, query) @ _by_head(key, query).mT * scale
    return scores.masked_fill(~is_seen, -torch.inf).softmax(2).nan_to_num(), scale


def _by_head(tensor, query):
    return tensor.float().transpose(0, 1).repeat_interleave(query.shape[1] // tensor.shape[1], 0)


def _forward(query, key, value, *rest, scale=None, **window):
    inputs, bounds, longest, is_causal = (query, key, value), rest[:2], rest[2:4], rest[5]
    if {t.dtype for t in inputs} not in ({torch.bfloat16}, {torch.float16}):
        raise Refused("FlashAttention takes fp16 or bf16")
    if query.shape[2] % 8 or query.shape[2] > 256 or key.shape != value.shape:
        raise Refused("FlashAttention takes heads of one width, a multiple of 8 up to 256")
    if any(t.stride(2) != 1 for t in inputs) or {b.dtype for b in bounds} != {torch.int32}:
        raise Refused("FlashAttention takes contiguous heads, and bounds in int32")
    for tensor, ends, most in zip(inputs, bounds, longest, strict=False):
        if ends[-1] != len(tensor) or ends.diff().max() > most:
            raise Refused("FlashAttention would leave tokens out")
    with torch.autocast("cpu", enabled=False):
        weights, _ = _weights(query, key, bounds, is_causal, scale, **window)
        output = (weights @ _by_head(value, query)).transpose(0, 1).to(query.dtype).contiguous()
    return output, *(torch.zeros(1) for _ in range(4))


def _backward(gradient, query, key, value, *rest, scale=None, **window):
    weights, scale = _weights(query, key, rest[2:4], rest[7], scale, **window)
    gradient, *by_head = (_by_head(t, query) for t in (gradient, query, key, value))
    of_weights = gradient @ by_head[2].mT
    of_scores = scale * weights * (of_weights - (weights * of_weights).sum(2, keepdim=True))
    found = of_scores @ by_head[1], of_scores.mT @ by_head[0], weights.mT @ gradient
    return tuple(
        each.unflatten(0, (t.shape[1], -1)).sum(1).transpose(0, 1).to(t.dtype).contiguous()
        for each, t in zip(found, (query, key, value), strict=True)
    )


@contextmanager
def flash_attention_on(gpu):
    attend = varlen.varlen_attn

    def on_device(*arguments, **keywords):
        gpu._check_tensors("a kernel", arguments)
        with torch._C.DisableTorchFunction():
            return gpu._placement._label(attend(*arguments, **keywords), gpu.device)

    with (
        torch.library._scoped_library("aten", "IMPL") as kernels,
        patch.object(varlen, "varlen_attn", on_device),
        patch.object(torch.backends.cuda, "is_flash_attention_available", lambda: True),
    ):
        kernels.impl("_flash_attention_forward", _forward, "CPU")
        kernels.impl("_flash_attention_backward", _backward, "CPU")
        yield
