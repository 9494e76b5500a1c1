"""Data scheduling for language models on DeepSpeed.

The names in `__all__`, here and in `d3ds.hf`, are the whole Python interface. The rest is private.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from d3ds.errors import D3dsError

if TYPE_CHECKING:
    from d3ds.backends.deepspeed.checkpoints import load_checkpoint, save_checkpoint
    from d3ds.backends.deepspeed.writing import wait_for_checkpoint
    from d3ds.integrations.attach import attach
    from d3ds.integrations.samplers import BalancedBatchSampler, MegatronBatchSampler
    from d3ds.integrations.scheduler import Scheduler
    from d3ds.loading.head import without_logits
    from d3ds.loading.sharing import share_prefixes
    from d3ds.plan.schedule import ScheduleWarning
    from d3ds.policies.base import Plan, Policy
    from d3ds.run.reader import open_run
    from d3ds.window import ArraySpec, Measurement, RunInfo, Window

__all__ = [
    "ArraySpec",
    "BalancedBatchSampler",
    "D3dsError",
    "Measurement",
    "MegatronBatchSampler",
    "Plan",
    "Policy",
    "RunInfo",
    "ScheduleWarning",
    "Scheduler",
    "Window",
    "attach",
    "load_checkpoint",
    "open_run",
    "save_checkpoint",
    "share_prefixes",
    "wait_for_checkpoint",
    "without_logits",
]

# Imported on first use, so that the command line starts without torch.
_HOMES = {
    **dict.fromkeys(["ArraySpec", "Measurement", "RunInfo", "Window"], "d3ds.window"),
    **dict.fromkeys(["Plan", "Policy"], "d3ds.policies.base"),
    **dict.fromkeys(["BalancedBatchSampler", "MegatronBatchSampler"], "d3ds.integrations.samplers"),
    **dict.fromkeys(["load_checkpoint", "save_checkpoint"], "d3ds.backends.deepspeed.checkpoints"),
    "wait_for_checkpoint": "d3ds.backends.deepspeed.writing",
    "ScheduleWarning": "d3ds.plan.schedule",
    "Scheduler": "d3ds.integrations.scheduler",
    "attach": "d3ds.integrations.attach",
    "open_run": "d3ds.run.reader",
    "share_prefixes": "d3ds.loading.sharing",
    "without_logits": "d3ds.loading.head",
}


def __getattr__(name: str) -> Any:
    if name == "hf":
        return import_module("d3ds.hf")
    if name not in _HOMES:
        raise AttributeError(f"module 'd3ds' has no attribute '{name}'")
    return getattr(import_module(_HOMES[name]), name)
