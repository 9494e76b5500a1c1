"""Refusing, by name, the engines whose gradients d3ds would read wrongly."""

from typing import Any

import deepspeed
from deepspeed.runtime.pipe.engine import PipelineEngine
from deepspeed.runtime.utils import DummyOptim

from d3ds.backends.ranks import world_size
from d3ds.config.deepspeed import check_supported
from d3ds.errors import D3dsError


def unsupported(feature: str) -> D3dsError:
    return D3dsError(f"d3ds does not support {feature}")


def check_settings(settings: dict[str, Any]) -> None:
    """Have DeepSpeed parse its config, as it would on any number of ranks."""
    deepspeed.DeepSpeedConfig({k: v for k, v in settings.items() if k != "train_batch_size"})


def check_engine(engine: Any) -> None:
    if not isinstance(engine, deepspeed.DeepSpeedEngine):
        raise D3dsError(
            f"d3ds needs the engine from deepspeed.initialize, not a {type(engine).__name__}"
        )
    check_supported(engine.config, "DeepSpeed config: ")
    if isinstance(engine, PipelineEngine):
        raise unsupported("pipeline parallelism")
    if engine.has_moe_layers:
        raise unsupported("DeepSpeed's mixture-of-experts layers")
    if engine.dp_world_size != world_size():
        raise unsupported("model parallelism: every rank must be a data-parallel rank")
    optimizer = engine.basic_optimizer
    if optimizer is None or isinstance(optimizer, DummyOptim):
        raise unsupported("an engine without an optimizer")
    if "muon" in type(optimizer).__name__.lower():
        raise unsupported("the Muon optimizer")
    for name, parameter in engine.module.named_parameters():
        if parameter.requires_grad and not parameter.is_contiguous():
            raise unsupported(f"parameters that are not contiguous in memory, such as {name}")
