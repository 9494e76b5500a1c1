"""Finds what `deepspeed.initialize` or the first step would refuse, without ranks or a GPU.

DeepSpeed's own parser leaves the optimizer and the scheduler unchecked. So both are built here on
two tiny parameters, and stepped. An optimizer that must be compiled is checked by its signature.
"""

import inspect
import os
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from deepspeed.ops import adagrad, adam, lamb, lion
from deepspeed.runtime import lr_schedules
from deepspeed.runtime.config import DtypeEnum
from deepspeed.runtime.zero.utils import ZERO_SUPPORTED_OPTIMIZERS
from deepspeed.utils.logging import get_log_level_from_string

from d3ds.config.section import unknown_key_hint
from d3ds.errors import D3dsError

_COMPILED = {  # on the device, and offloaded
    "adam": (adam.FusedAdam, adam.DeepSpeedCPUAdam),
    "adamw": (adam.FusedAdam, adam.DeepSpeedCPUAdam),
    "adagrad": (torch.optim.Adagrad, adagrad.DeepSpeedCPUAdagrad),
    "lamb": (lamb.FusedLamb, lamb.FusedLamb),
    "lion": (lion.FusedLion, lion.DeepSpeedCPULion),
}
_FROM_MUP = {"muadam": torch.optim.Adam, "muadamw": torch.optim.AdamW, "musgd": torch.optim.SGD}


def dry_run(config: Any) -> None:
    """Raise `D3dsError` if an engine could not train with this DeepSpeedConfig."""
    _check_combinations(config)
    _check_data_types(config)
    _check_loggers(config.monitor_config)
    with warnings.catch_warnings(action="ignore"), torch.random.fork_rng(devices=[]):
        optimizer = _stepped_optimizer(config)
        if config.scheduler_name is not None:
            _step_scheduler(config, optimizer)


def _stepped_optimizer(config: Any) -> torch.optim.Optimizer:
    options = dict(config.optimizer_params or {})
    kind = _optimizer_class(config, options)
    is_tested = kind in (*ZERO_SUPPORTED_OPTIMIZERS, _muon) or config.zero_allow_untested_optimizer
    if config.zero_enabled and not is_tested:
        raise D3dsError(
            f"optimizer.type: under ZeRO, {config.optimizer_name} needs "
            '"zero_allow_untested_optimizer": true'
        )
    if "max_grad_norm" in options:
        raise D3dsError("optimizer.params.max_grad_norm: use gradient_clipping instead")
    _check_arguments("optimizer.params", kind, options)
    if kind is _muon:
        _muon(None, **options)
    if not kind.__module__.startswith("torch."):
        if kind is adam.FusedAdam and options.get("amsgrad"):
            raise D3dsError('optimizer.params.amsgrad: this needs AdamW with "torch_adam": true')
        kind = torch.optim.AdamW
        options = {key: options[key] for key in ("lr", "betas", "eps") if key in options}
    options.pop("capturable", None)  # it needs a GPU
    parameters = [torch.nn.Parameter(torch.ones(shape, device="cpu")) for shape in [(2, 2), (2,)]]
    for parameter in parameters:
        parameter.grad = torch.ones_like(parameter)
    with _reported_as(f"optimizer: {config.optimizer_name} fails with these params"):
        optimizer = kind([{"params": [parameter]} for parameter in parameters], **options)
        optimizer.step()
    return optimizer


def _optimizer_class(config: Any, options: dict[str, Any]) -> Any:
    """Choose the optimizer's class as the engine does, and pop the options that it consumes."""
    name = config.optimizer_name
    if name in ("adam", "adamw"):
        for key in ("adam_w_mode", "fp32_optimizer_states"):
            options.pop(key, None)
        if options.pop("torch_adam", False):
            return torch.optim.AdamW
    if name == "muon":
        return _muon
    if name in _COMPILED:
        return _COMPILED[name][_is_offloaded(config)]
    if name in _FROM_MUP:
        _require("mup", "optimizer.type")
        return _FROM_MUP[name]
    choices = _subclasses_in(torch.optim, torch.optim.Optimizer)
    return _choose("optimizer.type", name, choices | dict.fromkeys(["Lamb", "Lion"]))


def _muon(
    parameters: Any,
    lr: float = 0.02,
    muon_lr: float = 0.02,
    adam_lr: float = 3e-4,
    momentum: float = 0.95,
    weight_decay: float = 0.0,
    betas: tuple[float, float] = (0.9, 0.95),
    eps: float = 1e-10,
    ns_method: str = "gram",
    per_head_muon: bool = False,
    torch_adam: bool = False,
    adam_w_mode: bool = True,
    foreach: bool | None = None,
    fp32_optimizer_states: bool = True,
) -> None:
    """Check Muon's settings. The signature lists those that the engine reads; it ignores others."""
    _choose("optimizer.params.ns_method", ns_method, {"gram": True, "standard": True})
    if not (isinstance(momentum, int | float) and 0 <= momentum < 1):
        raise D3dsError(f"optimizer.params.momentum: should be from 0 to below 1, not {momentum}")


def _step_scheduler(config: Any, optimizer: torch.optim.Optimizer) -> None:
    name, options = config.scheduler_name, config.scheduler_params or {}
    of_deepspeed = {key: getattr(lr_schedules, key) for key in lr_schedules.VALID_LR_SCHEDULES}
    of_torch = _subclasses_in(torch.optim.lr_scheduler, torch.optim.lr_scheduler.LRScheduler)
    kind = _choose("scheduler.type", name, of_deepspeed | of_torch)
    if name not in of_deepspeed and (config.zero_enabled or _dtype(config) != torch.float32):
        raise D3dsError(
            f"scheduler.type: torch's {name} works only in fp32 without ZeRO; "
            f"DeepSpeed's own are {', '.join(of_deepspeed)}"
        )
    _check_arguments("scheduler.params", kind, options)
    with _reported_as(f"scheduler: {name} fails with these params"):
        scheduler = kind(optimizer, **options)
        for _ in range(3):
            scheduler.step()
            optimizer.step()


def _check_combinations(config: Any) -> None:
    """Repeat the engine's assertions on combinations of settings that are each valid alone."""
    zero, stage = config.zero_config, config.zero_optimization_stage
    if config.load_universal_checkpoint:
        raise D3dsError("checkpoint.load_universal: d3ds converts checkpoints itself; remove this")
    if stage and zero.legacy_stage1:
        raise D3dsError("zero_optimization.legacy_stage1: DeepSpeed no longer has it; remove this")
    if not zero.compute_grad_norm and config.gradient_clipping:
        raise D3dsError("zero_optimization.compute_grad_norm: false needs train.clip to be 0")
    is_predivided = config.prescale_gradients or config.gradient_predivide_factor != 1
    if stage >= 2 and zero.reduce_scatter and is_predivided:
        raise D3dsError(
            "prescale_gradients and gradient_predivide_factor do not work with ZeRO-2 or ZeRO-3, "
            "unless zero_optimization.reduce_scatter is false"
        )
    if config.optimizer_name == "muon" and stage == 3 and zero.reduce_scatter:
        raise D3dsError("zero_optimization.reduce_scatter: with Muon on ZeRO-3, it must be false")
    if config.optimizer_name == "lamb" and config.float16_config.loss_scale != 0:
        raise D3dsError("optimizer.type: Lamb needs a ZeRO stage above 0, and fp16.loss_scale 0")
    if config.log_level is not None:
        with _reported_as("log_level"):
            get_log_level_from_string(config.log_level)


def _check_data_types(config: Any) -> None:
    for key in ("param_dtype", "buffer_dtype", "grad_accum_dtype"):
        if (name := getattr(config, key)) is None:
            continue
        with _reported_as(f"data_types.{key}"):
            given = DtypeEnum(name).value
        must_match = key == "param_dtype" or (key == "grad_accum_dtype" and not config.zero_enabled)
        if must_match and given != _dtype(config):
            raise D3dsError(f"data_types.{key}: {name} must be the same as train.precision")
    fp16, bf16 = config.float16_config, config.bfloat16_config
    needs_offload = fp16.fp16_master_weights_and_grads or (
        bf16.bf16_master_weights_and_grads and not bf16.bf16_optimizer_states
    )
    if needs_offload and config.zero_enabled and not _is_offloaded(config):
        raise D3dsError("master weights in 16 bits need zero_optimization.offload_optimizer")


def _check_loggers(loggers: Any) -> None:
    if loggers.comet.enabled:
        _require("comet_ml", "comet.enabled")
    for name in ("tensorboard", "csv_monitor"):
        logger = getattr(loggers, name)
        folder = Path(logger.output_path, logger.job_name).absolute()
        nearest = next(path for path in [folder, *folder.parents] if os.access(path, os.F_OK))
        if logger.enabled and not (nearest.is_dir() and os.access(nearest, os.W_OK)):
            raise D3dsError(f"{name}.output_path: cannot make a folder in {nearest}")


def _require(package: str, key: str) -> None:
    if find_spec(package) is None:
        raise D3dsError(f"{key}: this needs the package {package}; install it")


def _check_arguments(key: str, function: Callable[..., Any], given: dict[str, Any]) -> None:
    """Check keywords against a signature, except its first argument, which the engine passes."""
    known = dict(list(inspect.signature(function).parameters.items())[1:])
    for name, value in given.items():
        if name not in known:
            raise D3dsError(f"{key}.{name}: unknown key; {unknown_key_hint(name, list(known))}")
        if isinstance(value, str) and not isinstance(known[name].default, str):
            raise D3dsError(f'{key}.{name}: should not be text, and is "{value:.100}"')
    for name, parameter in known.items():
        if parameter.default is parameter.empty and name not in given:
            raise D3dsError(f"{key}.{name}: this key is required")


def _choose(key: str, name: Any, choices: dict[str, Any]) -> Any:
    if not isinstance(name, str) or choices.get(name) is None:
        raise D3dsError(f"{key}: there is no {name!r}; {unknown_key_hint(str(name), [*choices])}")
    return choices[name]


def _subclasses_in(module: Any, base: type) -> dict[str, Any]:
    classes = inspect.getmembers(module, inspect.isclass)
    return {name: kind for name, kind in classes if issubclass(kind, base) and kind is not base}


def _is_offloaded(config: Any) -> bool:
    offload = config.zero_config.offload_optimizer
    return offload is not None and offload.device == "cpu"


def _dtype(config: Any) -> torch.dtype:
    if config.float16_config.enabled:
        return torch.float16
    return torch.bfloat16 if config.bfloat16_config.enabled else torch.float32


@contextmanager
def _reported_as(what: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # torch and DeepSpeed raise every kind
        raise D3dsError(f"{what}: {error}") from error
