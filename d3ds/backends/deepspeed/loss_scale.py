"""The factor by which an engine's backward passes scale the loss."""

from typing import Any

import torch
from deepspeed.runtime.base_optimizer import ZeROOptimizer


def training_loss_scale(engine: Any) -> torch.Tensor:
    """Return the loss scale. `engine.scale` would also make the engine expect a backward pass."""
    with torch.enable_grad():  # only a scalar with a graph is taken for a loss
        one = torch.ones((), device=engine.device, requires_grad=True).clone()
    if isinstance(engine.optimizer, ZeROOptimizer):
        return torch.detach(engine.optimizer.scale_if_loss(one))
    scaler = engine.torch_autocast_z0_gradscaler
    return torch.detach(scaler.scale(one) if scaler else one)
