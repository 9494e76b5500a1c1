"""Data scheduling for language models on DeepSpeed.

The names in `__all__` are the whole Python interface. Every submodule is private.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from d3ds.errors import D3dsError

if TYPE_CHECKING:
    from d3ds.scheduler.attach import attach
    from d3ds.scheduler.checkpoints import load_checkpoint, save_checkpoint
    from d3ds.scheduler.sampler import BalancedBatchSampler
    from d3ds.scheduler.scheduler import Scheduler

__all__ = [
    "BalancedBatchSampler",
    "D3dsError",
    "Scheduler",
    "attach",
    "load_checkpoint",
    "save_checkpoint",
]

# Imported on first use, so that the command line starts without torch.
_HOMES = {
    "BalancedBatchSampler": "d3ds.scheduler.sampler",
    "Scheduler": "d3ds.scheduler.scheduler",
    "attach": "d3ds.scheduler.attach",
    "load_checkpoint": "d3ds.scheduler.checkpoints",
    "save_checkpoint": "d3ds.scheduler.checkpoints",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'd3ds' has no attribute '{name}'")
    return getattr(import_module(_HOMES[name]), name)
