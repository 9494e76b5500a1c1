"""An attention function for transformers, which keeps the documents of one row apart.

On a GPU the row goes to torch's `varlen_attn` in one call. Where that cannot serve, each document
goes to SDPA by itself: a mask over the whole row would make attention cost the square of the row.
"""

import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cache, partial
from typing import Any

import torch

from d3ds.loading.opaque_attention import attend_by_document

ATTENTION = "d3ds_sdpa"
# In between, some GPUs have no backward pass.
_FLASH_HEAD_WIDTHS = (*range(8, 193, 8), 256)


@cache
def registered_attention() -> str:
    """Register the function and its mask with transformers, and return their name."""
    from transformers import AttentionInterface, AttentionMaskInterface

    AttentionInterface.register(ATTENTION, partial(_attention, AttentionInterface()["sdpa"]))
    AttentionMaskInterface.register(ATTENTION, partial(_mask, AttentionMaskInterface()["sdpa"]))
    return ATTENTION


class _RowMask:
    """A row's attention mask. It builds only the blocks that are used, once for all layers."""

    def __init__(self, build: Any, kwargs: Mapping[str, Any]) -> None:
        self._build, self._kwargs = build, kwargs
        self._blocks: dict[tuple[int, int] | None, torch.Tensor | None] = {}
        device = torch.device(kwargs.get("device") or "cpu")
        self.window: int | None = kwargs.get("local_size")
        """How many tokens each one sees, counting itself."""
        self.is_causal = not kwargs.get("use_vmap") and not _looks_ahead(kwargs, device)
        """Whether the documents' bounds and the window are all that there is to the mask."""
        self.has_flash = has_flash_attention(device)
        if kwargs["allow_is_causal_skip"] and kwargs["q_length"] <= (self.window or math.inf):
            self._blocks[None] = None  # inside a compiled block, transformers would build one

    def whole(self) -> torch.Tensor | None:
        if None not in self._blocks:
            self._blocks[None] = self._build(**self._kwargs)
        return self._blocks[None]

    def block(self, start: int, length: int) -> torch.Tensor | None:
        """Return one document's mask, or None if it is plain causal, which SDPA runs fastest."""
        if self.is_causal and length <= (self.window or length):
            return None
        if (start, length) not in self._blocks:
            span = {"q_offset": start, "kv_offset": start, "q_length": length, "kv_length": length}
            self._blocks[start, length] = self._build(**{**self._kwargs, **span})
        return self._blocks[start, length]


def _looks_ahead(kwargs: Mapping[str, Any], device: torch.device) -> bool:
    """Tell whether any token sees the next one, as those of an image do in some models."""
    if kwargs["allow_is_causal_skip"]:
        return False
    places = torch.arange(kwargs["q_length"], device=device)
    return bool(kwargs["mask_function"](places[0], places[0], places[:-1], places[1:]).any())


def has_flash_attention(device: torch.device) -> bool:
    if device.type != "cuda" or torch.version.hip:
        return False
    is_on = torch.backends.cuda.is_flash_attention_available()
    is_on = is_on and torch.backends.cuda.flash_sdp_enabled()
    return is_on and torch.cuda.get_device_capability(device) >= (8, 0)


def _mask(build: Any, **kwargs: Any) -> Any:
    is_one_row = kwargs["batch_size"] == 1 and kwargs["q_length"] == kwargs["kv_length"]
    if is_one_row and kwargs.get("attention_mask") is None:
        return _RowMask(build, kwargs)
    return build(**kwargs)


def _attention(
    sdpa: Any, module: Any, query: Any, key: Any, value: Any, mask: Any, **keywords: Any
) -> tuple[torch.Tensor, None]:
    """Attend within each document that `cu_seq_lens_q` marks. Tensors are [1, heads, L, d]."""
    if not isinstance(mask, _RowMask):
        return sdpa(module, query, key, value, mask, **keywords)
    if keywords.get("cu_seq_lens_q") is None or keywords.get("position_bias") is not None:
        return sdpa(module, query, key, value, mask.whole(), **keywords)
    is_plain = mask.is_causal and keywords.get("softcap") is None
    if is_plain and mask.has_flash and not keywords.get("dropout") and takes_one_call(key, value):
        return in_one_call(query, key, value, mask.window, keywords), None
    if is_plain and torch.compiler.is_compiling():
        settings = keywords.get("scaling"), mask.window, keywords.get("dropout", 0.0)
        bounds = keywords["cu_seq_lens_q"].expand(2, -1)
        return attend_by_document(query, key, value, bounds, *settings), None
    # `unpad` gives the lengths on the host. TRL's collator only has bounds, and some repeat.
    lengths = keywords.get("segment_lengths") or keywords["cu_seq_lens_q"].unique().diff().tolist()
    outputs, start = [], 0
    with without_cudnn():
        for pieces in zip(*(t.split(lengths, dim=2) for t in (query, key, value)), strict=True):
            length = pieces[0].shape[2]
            outputs.append(sdpa(module, *pieces, mask.block(start, length), **keywords)[0])
            start += length
    return torch.cat(outputs, dim=1), None


def takes_one_call(key: torch.Tensor, value: torch.Tensor) -> bool:
    has_widths = key.shape[3] == value.shape[3] and key.shape[3] in _FLASH_HEAD_WIDTHS
    return has_widths and _dtype_for(value) in (torch.bfloat16, torch.float16)


def in_one_call(
    query: Any, key: Any, value: Any, window: int | None, keywords: Mapping[str, Any]
) -> torch.Tensor:
    from torch.nn.attention.varlen import varlen_attn

    names = ("cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k")
    dtype = _dtype_for(value)
    query, key, value = (t[0].transpose(0, 1).to(dtype).contiguous() for t in (query, key, value))
    output: Any = varlen_attn(
        *(query, key, value, *(keywords[name] for name in names)),
        scale=keywords.get("scaling"),
        window_size=(window - 1 if window else -1, 0),
        enable_gqa=True,
    )
    return output[None]


def _dtype_for(tensor: torch.Tensor) -> torch.dtype:
    """Autocast has no rule for `varlen_attn`, and rotary embeddings can leave queries in fp32."""
    device = tensor.device.type
    return torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else tensor.dtype


@contextmanager
def without_cudnn() -> Iterator[None]:
    """cuDNN's attention builds a plan for each new length, which takes longer than attending."""
    was_enabled = torch.backends.cuda.cudnn_sdp_enabled()
    torch.backends.cuda.enable_cudnn_sdp(False)
    try:
        yield
    finally:
        torch.backends.cuda.enable_cudnn_sdp(was_enabled)
