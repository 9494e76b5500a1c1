"""Support for models whose output depends on the row's length, or on a sample's offset in it."""

from typing import Any

import torch

# From these lengths on, a model chunks or scales attention by the index in the row.
_ROW_LIMITS = ("attention_chunk_size", "floor_scale", "log_scaling_n_floor")
_MASK = "_d3ds_attention_mask"


def row_limit(architecture: Any) -> int | None:
    """Return the row length from which the output depends on where a sample starts, if any."""
    text = architecture.get_text_config(decoder=True)
    return min(filter(None, (getattr(text, key, None) for key in _ROW_LIMITS)), default=None)


def longrope_limit(architecture: Any) -> int | None:
    """Return the length beyond which LongRoPE uses its long factors, or None without LongRoPE."""
    rope = getattr(architecture.get_text_config(decoder=True), "rope_parameters", None) or {}
    return rope["original_max_position_embeddings"] if rope.get("rope_type") == "longrope" else None


def rotate_by_own_length(network: Any) -> None:
    """Make LongRoPE choose each sample's factors by that sample, and not by the longest in a pass.

    A sample ends where `position_ids` start again, or where `attention_mask` ends.
    """
    for decoder in network.modules():
        rotary = decoder._modules.get("rotary_emb")
        if (
            hasattr(rotary, "config")
            and longrope_limit(rotary.config)
            and _MASK not in vars(rotary)
        ):
            setattr(rotary, _MASK, None)
            decoder.register_forward_pre_hook(_note_mask, with_kwargs=True)
            rotary.register_forward_hook(_with_short_factors, with_kwargs=True)


def _note_mask(decoder: Any, arguments: Any, keywords: dict[str, Any]) -> None:
    setattr(decoder.rotary_emb, _MASK, keywords.get("attention_mask"))


def _with_short_factors(rotary: Any, arguments: Any, keywords: dict[str, Any], angles: Any) -> Any:
    """Recompute the cosines and sines of short samples, which got those of the longest."""
    hidden, positions = (*arguments, *keywords.values())[:2]
    flat, mask = positions.flatten(), getattr(rotary, _MASK)
    sample = (positions.diff(prepend=positions[:, :1]) != 1).flatten().cumsum(0) - 1
    last = torch.zeros_like(flat).scatter_reduce(0, sample, flat, "amax")
    lengths = last[sample].view_as(positions) + 1
    if torch.is_tensor(mask) and mask.ndim == 2:
        lengths = lengths.minimum(mask.count_nonzero(dim=1)[:, None])
    limit = longrope_limit(rotary.config) or 0
    short = rotary.forward(hidden, positions.clamp(max=limit - 1))
    is_long = (lengths > limit)[..., None]
    return tuple(torch.where(is_long, *pair) for pair in zip(angles, short, strict=True))
