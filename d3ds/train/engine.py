"""Building the DeepSpeed engine for a job."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import deepspeed
import torch
from deepspeed.accelerator import get_accelerator

from d3ds.backends.deepspeed.engine import full_shape
from d3ds.backends.deepspeed.state import load_whole_state_dict
from d3ds.backends.ranks import rank
from d3ds.console import log
from d3ds.errors import D3dsError
from d3ds.scheduler.checkpoints import start_from
from d3ds.scheduler.randomness import seed_all
from d3ds.train.job import Job
from d3ds.train.model import build_model
from d3ds_kernels.hashing import key_of


def build_engine(job: Job, resumes: bool = False) -> Any:
    """With the run's first weights, unless it `resumes` from a checkpoint of its own."""
    config, accelerator = job.config, get_accelerator()
    on_gpu, precision = accelerator.device_name() != "cpu", config.train.precision
    if precision == "auto":
        precision = "bf16" if on_gpu and accelerator.is_bf16_supported() else "fp32"
    if precision == "fp16" and not accelerator.is_fp16_supported():
        raise D3dsError("train.precision: this machine's accelerator has no fp16; use bf16 or fp32")
    settings, start = job.deepspeed_settings(precision, on_gpu), None if resumes else job.start
    seed_all(config.train.seed)
    with _partitioning(settings) if config.model.partitioned else nullcontext():
        model = build_model(config.model, job.architecture)
    keeps_optimizer = start is not None and start.keeps_optimizer(job.zero_stage, precision)
    if start is not None and not keeps_optimizer:
        log.info("%s gives the weights; the optimizer starts afresh", start.checkpoint)
        load_whole_state_dict(model, start.weights)
    engine, *_ = deepspeed.initialize(
        model=model, model_parameters=_parameter_groups(model), config=settings
    )
    if start is not None and keeps_optimizer:
        start_from(engine, start.checkpoint, scratch=config.output / "checkpoints")
    seed_all(key_of("dropout", config.train.seed, rank()))
    return engine


@contextmanager
def _partitioning(settings: dict[str, Any]) -> Iterator[None]:
    """Inside, transformers builds and loads models under `deepspeed.zero.Init`."""
    from transformers.integrations.deepspeed import HfDeepSpeedConfig, unset_hf_deepspeed_config

    held = HfDeepSpeedConfig(settings)  # transformers keeps only a weak reference
    try:
        yield
    finally:
        unset_hf_deepspeed_config()
        del held


def _parameter_groups(model: torch.nn.Module) -> list[dict[str, Any]]:
    """Biases and norms' gains are not decayed."""
    trainable = [parameter for parameter in model.parameters() if parameter.requires_grad]
    groups: list[dict[str, Any]] = [
        {"params": [parameter for parameter in trainable if len(full_shape(parameter)) > 1]},
        {"params": [p for p in trainable if len(full_shape(p)) <= 1], "weight_decay": 0.0},
    ]
    return [group for group in groups if group["params"]]


def language_loss(engine: Any, batch: dict[str, torch.Tensor]) -> torch.Tensor:
    return engine(**batch, use_cache=False).loss
