"""The default losses, which suit a model of transformers."""

from collections.abc import Mapping
from typing import Any

import torch

from d3ds.data.samples.sample import IGNORED, ROUTER_MASK
from d3ds.errors import D3dsError


def token_losses(model: Any, batch: Any) -> tuple[torch.Tensor, torch.Tensor]:
    """Return a causal LM's loss on each token (0 for non-targets), and the mask of targets."""
    if not isinstance(batch, Mapping) or "labels" not in batch:
        raise D3dsError(
            "selecting by loss needs labels in the batch, or a sample_loss_fn(engine, batch)"
        )
    inputs = {key: batch[key] for key in batch if key not in ("labels", ROUTER_MASK)}
    return losses_from_logits(model(**inputs | {"use_cache": False}).logits, batch["labels"])


def losses_from_logits(
    logits: torch.Tensor, labels: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the results of `token_losses` from logits. Both are [rows, length - 1]."""
    targets = labels[:, 1:]
    losses = torch.nn.functional.cross_entropy(
        logits[:, :-1].float().flatten(0, 1), targets.ravel(), reduction="none"
    )
    return losses.view_as(targets), targets != IGNORED


def default_sample_loss(model: Any, batch: Any) -> torch.Tensor:
    losses, counted = token_losses(model, batch)
    return losses.sum(dim=1) / counted.sum(dim=1).clamp(min=1)


def default_loss(model: Any, batch: Any) -> torch.Tensor:
    """Call a model that takes the batch's fields and returns a loss, as in transformers."""
    if isinstance(batch, Mapping):
        output = model(**batch)
    else:
        output = model(*batch) if isinstance(batch, list | tuple) else model(batch)
    if isinstance(output, Mapping):
        output = output.get("loss")
    elif isinstance(output, list | tuple) and not hasattr(output, "loss"):
        output = output[0]
    loss = getattr(output, "loss", output)
    if not isinstance(loss, torch.Tensor) or loss.numel() != 1:
        raise D3dsError(
            "the model returned no scalar loss. Put labels in the batch, "
            "or give attach a loss_fn(engine, batch)."
        )
    return loss
