"""Building the DeepSpeed engine for a job."""

from typing import Any

import deepspeed
import torch
from deepspeed.accelerator import get_accelerator

from d3ds.backends.ranks import rank
from d3ds.errors import D3dsError
from d3ds.scheduler.randomness import seed_all
from d3ds.train.job import Job
from d3ds.train.model import build_model, check_packing
from d3ds_kernels.hashing import key_of


def build_engine(job: Job) -> Any:
    config, accelerator = job.config, get_accelerator()
    on_gpu, precision = accelerator.device_name() != "cpu", config.train.precision
    if precision == "auto":
        precision = "bf16" if on_gpu and accelerator.is_bf16_supported() else "fp32"
    if precision == "fp16" and not accelerator.is_fp16_supported():
        raise D3dsError("train.precision: this machine's accelerator has no fp16; use bf16 or fp32")
    seed_all(config.train.seed)
    model = build_model(config.model, job.architecture)
    if any(phase.data.packing for phase in config.phases):
        check_packing(model)
    engine, *_ = deepspeed.initialize(
        model=model,
        model_parameters=_parameter_groups(model),
        config=job.deepspeed_settings(precision, on_gpu),
    )
    seed_all(key_of("dropout", config.train.seed, rank()))
    return engine


def _parameter_groups(model: torch.nn.Module) -> list[dict[str, Any]]:
    """Biases and norms' gains are not decayed."""
    trainable = [parameter for parameter in model.parameters() if parameter.requires_grad]
    groups: list[dict[str, Any]] = [
        {"params": [parameter for parameter in trainable if parameter.ndim > 1]},
        {"params": [p for p in trainable if p.ndim <= 1], "weight_decay": 0.0},
    ]
    return [group for group in groups if group["params"]]


def language_loss(engine: Any, batch: dict[str, torch.Tensor]) -> torch.Tensor:
    return engine(**batch, use_cache=False).loss
