"""Refuses the engines and configs whose gradients d3ds would read wrongly."""

from typing import Any

import deepspeed
from deepspeed.runtime.utils import DummyOptim

from d3ds.backends.base import Unsupported, check_contiguous, unsupported
from d3ds.backends.deepspeed.dry_run import dry_run
from d3ds.backends.ranks import world_size
from d3ds.config.deepspeed import check_supported
from d3ds.errors import D3dsError


def check_settings(settings: dict[str, Any]) -> None:
    """Have DeepSpeed parse its config, as it would on any number of ranks, and try it out."""
    for_any_ranks = {key: value for key, value in settings.items() if key != "train_batch_size"}
    dry_run(deepspeed.DeepSpeedConfig(for_any_ranks))


def check_private_names(owner: Any, *names: str) -> None:
    """Require these attributes, since setting one that DeepSpeed has renamed would do nothing."""
    for name in names:
        if not hasattr(owner, name):
            raise unsupported(
                f"DeepSpeed {deepspeed.__version__}, whose {type(owner).__name__} has no {name}; "
                "install the version of DeepSpeed that d3ds requires"
            )


def check_engine(engine: Any) -> None:
    try:
        check_supported(engine.config, "DeepSpeed config: ")
    except D3dsError as error:
        raise Unsupported(str(error)) from None
    check_private_names(engine, "losses", "timers")
    if engine.sequence_parallel_size > 1:  # it sums gradients that a loop may have summed already
        raise unsupported("an engine with sequence parallelism")
    stages = engine.num_stages if engine.pipeline_parallelism else 1
    tensor_ranks = max(engine.autotp_size(), 1)
    if engine.dp_world_size * stages * tensor_ranks != world_size():
        raise unsupported("model parallelism through an mpu of your own")
    if engine.pipeline_parallelism + (tensor_ranks > 1) + engine.has_moe_layers > 1:
        raise unsupported("two of pipeline, tensor and expert parallelism at once")
    optimizer = engine.basic_optimizer
    if optimizer is None or isinstance(optimizer, DummyOptim):
        raise unsupported("an engine without an optimizer")
    check_contiguous(engine.module)
