"""Data scheduling for language models on DeepSpeed.

The names in `__all__`, here and in `d3ds.hf`, are the whole Python interface. The rest is private.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from d3ds.errors import D3dsError

if TYPE_CHECKING:
    from d3ds.scheduler.attach import attach
    from d3ds.scheduler.checkpoints import load_checkpoint, save_checkpoint
    from d3ds.scheduler.megatron_sampler import MegatronBatchSampler
    from d3ds.scheduler.sampler import BalancedBatchSampler
    from d3ds.scheduler.scheduler import Scheduler

__all__ = [
    "BalancedBatchSampler",
    "D3dsError",
    "MegatronBatchSampler",
    "Scheduler",
    "attach",
    "load_checkpoint",
    "save_checkpoint",
]

# Imported on first use, so that the command line starts without torch.
_HOMES = {
    "BalancedBatchSampler": "d3ds.scheduler.sampler",
    "MegatronBatchSampler": "d3ds.scheduler.megatron_sampler",
    "Scheduler": "d3ds.scheduler.scheduler",
    "attach": "d3ds.scheduler.attach",
    "load_checkpoint": "d3ds.scheduler.checkpoints",
    "save_checkpoint": "d3ds.scheduler.checkpoints",
}


def __getattr__(name: str) -> Any:
    if name == "hf":
        return import_module("d3ds.hf")
    if name not in _HOMES:
        raise AttributeError(f"module 'd3ds' has no attribute '{name}'")
    return getattr(import_module(_HOMES[name]), name)
