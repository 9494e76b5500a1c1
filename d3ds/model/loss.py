"""The loss of the trainer's model on a micro-batch."""

from typing import Any

import torch

from d3ds.backends.context import context_of
from d3ds.data.samples.sample import IGNORED, ROUTER_MASK
from d3ds.loading.head import without_logits


def language_loss(engine: Any, batch: dict[str, Any]) -> torch.Tensor:
    """Return the loss that training minimises and probes measure. It includes `router_loss`."""
    return run_model(engine, batch).loss


def run_model(engine: Any, batch: dict[str, Any]) -> Any:
    """Run a forward pass of an engine or a bare model, and return the model's output.

    It has no logits, unless the head cannot be tiled.
    """
    with without_logits(engine):
        output = forward(engine, batch)
    if batch.get("labels") is not None:  # masks can leave no target, and the mean is then 0 / 0
        loss = context_of(engine).summed(output.loss)
        output.loss = loss.masked_fill((batch["labels"][:, 1:] == IGNORED).all(), 0)
    return output


def forward(engine: Any, batch: dict[str, Any]) -> Any:
    """Call the model on a batch of the trainer's collator. The output has its whole logits.

    Under context parallelism, its logits and its loss are those of this rank's stretch.
    """
    if ROUTER_MASK not in batch:
        return engine(**batch | {"use_cache": False} | context_of(engine).keywords(batch))
    # A router's loss skips padding only by the attention mask. But given a mask, the decoder would
    # let packed conversations see each other. So the model gets one, and its decoder does not.
    inputs = dict(batch)
    inputs["attention_mask"] = inputs.pop(ROUTER_MASK)
    decoder = getattr(engine, "module", engine).get_decoder()
    with decoder.register_forward_pre_hook(_drop_mask, with_kwargs=True):
        return engine(**inputs | {"use_cache": False})


def router_loss(engine: Any, output: Any) -> torch.Tensor | float:
    """Return the load-balancing term in the loss of a mixture of experts, or 0."""
    if getattr(output, "aux_loss", None) is None:
        return 0.0
    network = getattr(engine, "module", engine)
    weights = (
        getattr(owner, name, None)
        for owner in (network, network.config.get_text_config())
        for name in ("router_aux_loss_coef", "aux_loss_coef")
    )
    return next((weight for weight in weights if weight is not None), 0.0) * output.aux_loss


def _drop_mask(decoder: Any, arguments: Any, keywords: dict[str, Any]) -> tuple[Any, Any]:
    return arguments, keywords | {"attention_mask": None}
