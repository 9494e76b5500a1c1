"""The default losses, which suit a model of transformers."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch.nn.functional import cross_entropy

from d3ds.backends.context import ALONE, Context, context_of
from d3ds.data.samples.sample import IGNORED, ROUTER_MASK
from d3ds.errors import D3dsError
from d3ds.loading.head import replacing_logits, without_logits


def token_losses(model: Any, batch: Any) -> tuple[torch.Tensor, torch.Tensor]:
    """Return a causal LM's loss on each token (0 for non-targets), and the mask of targets."""
    if not isinstance(batch, Mapping) or "labels" not in batch:
        raise D3dsError(
            "selecting by loss needs labels in the batch, or a sample_loss_fn(engine, batch)"
        )
    inputs = {key: batch[key] for key in batch if key not in ("labels", ROUTER_MASK)}
    inputs |= {"use_cache": False} | context_of(model).keywords(inputs)
    _, losses = with_token_losses(model, lambda: model(**inputs), batch)
    return losses, batch["labels"][:, 1:] != IGNORED


def with_token_losses(model: Any, forward: Callable[[], Any], batch: Any) -> tuple[Any, Any]:
    """Return the output of `forward`, which calls `model`, and the losses of `token_losses`."""
    losses_of = partial(losses_from_logits, labels=batch["labels"], context=context_of(model))
    with replacing_logits(model, losses_of):  # within the pass, so that an engine's hooks see them
        output = forward()
    return output, output.logits if output.logits.ndim == 2 else losses_of(output.logits)


def losses_from_logits(
    logits: torch.Tensor, labels: torch.Tensor, context: Context = ALONE
) -> torch.Tensor:
    """Return the loss on each next token, [rows, length - 1]. It is 0 where that is no target."""
    targets = context.targets(labels)
    losses = cross_entropy(logits.float().flatten(0, 1), targets.ravel(), reduction="none")
    return context.whole(losses.view_as(targets), labels.shape[1])[:, :-1]


def default_sample_loss(model: Any, batch: Any) -> torch.Tensor:
    losses, counted = token_losses(model, batch)
    return losses.sum(dim=1) / counted.sum(dim=1).clamp(min=1)


def default_loss(model: Any, batch: Any) -> torch.Tensor:
    """Call a model that takes the batch's fields and returns a loss, as in transformers."""
    if isinstance(batch, Mapping):
        with without_logits(model):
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
