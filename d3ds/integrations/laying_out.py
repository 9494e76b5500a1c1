"""Chooses the layout that a model allows, and gives defaults for batches of uneven samples."""

from collections.abc import Mapping
from typing import Any, get_args

import numpy as np
import torch

from d3ds.backends.base import Backend
from d3ds.config.train import LayoutName
from d3ds.data.samples.sample import IGNORED
from d3ds.errors import D3dsError
from d3ds.loading.layout import Layout
from d3ds.loading.positions import longrope_limit, rotate_by_own_length
from d3ds.loading.sharing import prepare_sharing
from d3ds.loading.unpadded import has_router_loss, language_model_in, prepare_model


def choose_layout(
    backend: Backend, name: Any, micro_batch_tokens: int | None, has_own_sample_loss: bool
) -> Layout | None:
    """Resolve `layout` on every rank. This may switch the model to an equivalent attention."""
    if name is None and micro_batch_tokens is None:
        return None
    name = name or "auto"
    if name not in get_args(LayoutName):
        raise D3dsError(f"layout should be one of {', '.join(get_args(LayoutName))}, not {name!r}")
    if name == "fixed" and micro_batch_tokens is not None:
        raise D3dsError("micro_batch_tokens needs a layout other than 'fixed'")
    if name != "fixed" and backend.needs_even_parts:
        raise D3dsError(
            "a pipeline and DeepSpeed's experts need micro-batches of one size; leave out layout"
        )
    network = language_model_in(backend.module)
    if network is not None:
        rotate_by_own_length(network)
        name = with_router_loss(name, network.config, micro_batch_tokens)
    shares = False
    if name in ("auto", "unpadded"):
        reason = "sample_loss_fn expects a row for each sample" if has_own_sample_loss else None
        reason = reason or prepare_model(backend)
        if reason and name == "unpadded":
            raise D3dsError(f"the layout 'unpadded' cannot work here: {reason}. Choose 'auto'.")
        shares = name == "auto" and not reason and prepare_sharing(backend)
        name = "grouped" if reason else "unpadded"
    if network is None:
        return Layout(name, micro_batch_tokens=micro_batch_tokens)
    is_flash = "flash" in network.config._attn_implementation
    needs_mask = longrope_limit(network.config) is not None
    return Layout(name, width_of(network.config), micro_batch_tokens, is_flash, needs_mask, shares)


def with_router_loss(name: LayoutName, architecture: Any, bound: int | None) -> LayoutName:
    """A router's loss depends on which samples share a pass, so `auto` moves as few as it can."""
    if name == "auto" and has_router_loss(architecture):
        return "fixed" if bound is None else "grouped"
    return name


def width_of(architecture: Any) -> int:
    return int(getattr(architecture.get_text_config(), "hidden_size", Layout.width))


def pad_collate(samples: list[Any]) -> Any:
    """Pad each sample's token fields on the right, and collate as torch does."""
    if not isinstance(samples[0], Mapping) or "input_ids" not in samples[0]:
        raise D3dsError("attach: with layout, give samples input_ids, or pass a collate_fn")
    batch = {}
    for key, first in samples[0].items():
        values = [sample[key] for sample in samples]
        if np.ndim(first) and len(first) == len(samples[0]["input_ids"]):
            rows, padding = list(map(torch.as_tensor, values)), IGNORED if key == "labels" else 0
            batch[key] = torch.nn.utils.rnn.pad_sequence(rows, True, padding)
        else:
            batch[key] = torch.utils.data.default_collate(values)
    return batch


def count_labels(batch: Any) -> int:
    """Count the terms of a causal language model's mean loss."""
    if not isinstance(batch, Mapping) or "labels" not in batch:
        raise D3dsError(
            "attach: with layout, micro-batches differ in size. Pass count_fn(batch), the number "
            "of terms in a micro-batch's mean loss."
        )
    return int((batch["labels"][..., 1:] != IGNORED).sum())
