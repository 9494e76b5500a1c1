"""Attention over a prefix tree: each branch's queries meet the keys and values of its path.

transformers' mask and attention functions are wrapped under their own names, so a model's config
stays as it is. Outside a shared pass, the wrappers hand every call on.
"""

import threading
from functools import cache, partial
from typing import Any

import numpy as np
import torch
from torch.nn.functional import embedding

from d3ds.loading.attention import has_flash_attention, in_one_call, takes_one_call, without_cudnn
from d3ds.loading.opaque_attention import attend_by_document, attend_in_turn
from d3ds.loading.prefix_tree import PrefixTree


class _Current(threading.local):
    tree: PrefixTree | None = None
    """The tree that this thread's backbone is running on."""


current = _Current()


class _TreeMask:
    """What a layer gets for its attention mask. Checkpointing keeps it for the backward pass."""

    def __init__(self, tree: PrefixTree, window: int | None, device: torch.device) -> None:
        self.window, self.has_flash = window, has_flash_attention(device)
        self.paths = torch.from_numpy(tree.paths).to(device)
        self.bounds = {
            "cu_seq_lens_q": torch.from_numpy(tree.branch_bounds).to(device),
            "cu_seq_lens_k": torch.from_numpy(tree.path_bounds).to(device),
            "max_length_q": int(np.diff(tree.branch_bounds).max()),
            "max_length_k": int(np.diff(tree.path_bounds).max()),
        }
        self.on_host = tree.branch_bounds.tolist(), tree.path_bounds.tolist()


@cache
def take_trees(name: str) -> None:
    """Make the attention implementation of this name take a prefix tree."""
    from transformers.masking_utils import ALL_MASK_ATTENTION_FUNCTIONS as masks
    from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS as attentions

    masks[name] = partial(_mask, masks[name])
    attentions[name] = partial(_attention, attentions[name], "flash" in name)


def gathered(row: torch.Tensor, indices: torch.Tensor) -> torch.Tensor:
    """Return `row[indices]`. On a GPU, an embedding sums the copies' gradients in fp32."""
    return embedding(indices, row.flatten(1)).unflatten(-1, row.shape[1:])


def _mask(build: Any, *arguments: Any, **keywords: Any) -> Any:
    if current.tree is None:
        return build(*arguments, **keywords)
    if keywords.get("use_vmap"):
        raise ValueError("the model has a mask of its own")
    return _TreeMask(current.tree, keywords.get("local_size"), torch.device(keywords["device"]))


def _attention(attention: Any, is_flash: bool, module: Any, *given: Any, **keywords: Any) -> Any:
    """Tensors are [1, heads, L, d]."""
    if len(given) != 4 or not isinstance(given[3], _TreeMask):
        return attention(module, *given, **keywords)
    query, key, value, mask = given
    key, value = (
        gathered(each[0].transpose(0, 1), mask.paths).transpose(0, 1)[None] for each in (key, value)
    )
    keywords |= mask.bounds
    if is_flash:  # like `varlen_attn`, it aligns a causal mask at the lower right
        return attention(module, query, key, value, None, **keywords)
    if any(keywords.get(name) is not None for name in ("softcap", "position_bias", "s_aux")):
        raise ValueError("the model's attention has a term of its own")
    if mask.has_flash and takes_one_call(key, value):
        return in_one_call(query, key, value, mask.window, keywords), None
    settings = keywords.get("scaling"), mask.window, 0.0
    if torch.compiler.is_compiling():
        bounds = torch.stack([keywords["cu_seq_lens_q"], keywords["cu_seq_lens_k"]])
        return attend_by_document(query, key, value, bounds, *settings), None
    with without_cudnn():
        return attend_in_turn(mask.on_host, *settings, query, key, value), None
