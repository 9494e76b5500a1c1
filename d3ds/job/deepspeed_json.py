"""DeepSpeed's JSON for a run: a preset or the user's own, made to agree with the run's config."""

import copy
from pathlib import Path
from typing import Any

from d3ds.config.deepspeed import lookup
from d3ds.config.deepspeed_file import PRESETS as PRESETS
from d3ds.config.deepspeed_file import DeepSpeedFile
from d3ds.config.run import RunConfig
from d3ds.config.train import TrainConfig
from d3ds.console import counted
from d3ds.errors import D3dsError
from d3ds.job.rates import warmup_steps

_SHARED_KEYS = {
    "train_batch_size": "batch_size",
    "train_micro_batch_size_per_gpu": "micro_batch_size",
    "gradient_clipping": "clip",
    "optimizer.params.lr": "lr",
    "optimizer.params.betas": "betas",
    "optimizer.params.weight_decay": "weight_decay",
}
"""Settings that both files can give."""
_RATES_UNDER_MUON = {"lr": "optimizer.params.adam_lr", "muon_lr": "optimizer.params.muon_lr"}
"""In DeepSpeed's JSON, `lr` stands for either of these that is missing."""
_ONLY_IN_TORCH = ("amsgrad", "maximize", "foreach", "fused", "capturable", "differentiable")
_ACCUMULATION = "gradient_accumulation_steps"
_LARGEST_DEFAULT_MICRO_BATCH = 8
_LARGEST_BUCKET = 50_000_000


def read_settings(name: str) -> dict[str, Any]:
    return DeepSpeedFile.read(name).settings


def reconcile(config: RunConfig, settings: dict[str, Any], ranks: int) -> RunConfig:
    """Return the config with the JSON's numbers taken in, and every batch size resolved."""
    if config.stages and "scheduler" in settings:
        raise D3dsError(f"{config.deepspeed}: scheduler: each stage has its own; remove this one")
    _check_hpz(config, settings, ranks)
    if ranks % (shared := config.train.context_parallel):
        raise D3dsError(
            f"train.context_parallel: {shared} does not divide {counted(ranks, 'rank')}. "
            "Change it, or the number of ranks (--ranks)"
        )
    fixed, ranks = fixed_by(settings), ranks // shared
    passes = _fixed(settings, _ACCUMULATION)
    stages = [
        stage.model_copy(update={"train": _resolve(config, index, fixed, passes, ranks)})
        for index, stage in enumerate(config.phases)
    ]
    _check_optimizer(config, settings, stages[0].train)
    if config.stages:  # the top level must not contradict the stages
        return config.model_copy(update={"stages": stages, "train": stages[0].train})
    return config.model_copy(update={"train": stages[0].train})


def _check_hpz(config: RunConfig, settings: dict[str, Any], ranks: int) -> None:
    key = "zero_optimization.zero_hpz_partition_size"
    if isinstance(size := lookup(settings, key), int) and 1 < size < ranks and ranks % size:
        raise D3dsError(f"{config.deepspeed}: {key}: {size} does not divide {ranks} ranks")


def _check_optimizer(config: RunConfig, settings: dict[str, Any], train: TrainConfig) -> None:
    in_json = _fixed(settings, "optimizer.type")
    if train.optimizer and in_json and train.optimizer != str(in_json).lower():
        raise D3dsError(
            f"train.optimizer is {train.optimizer}, but {config.deepspeed} sets optimizer.type to "
            f"{in_json}. Leave out one of them."
        )
    scheduler = lookup(settings, "scheduler.type")
    has_two_rates = train.optimizer == "muon" and train.muon_lr != train.lr
    if has_two_rates and scheduler not in (None, "WarmupCosineLR"):
        raise D3dsError(
            f"{config.deepspeed}: scheduler: {scheduler} would give Muon the rate of AdamW. "
            "Remove it, and use train.lr_schedule."
        )


def _resolve(
    config: RunConfig, index: int, fixed: dict[str, tuple[str, Any]], passes: Any, ranks: int
) -> TrainConfig:
    """Complete a stage's `train` section from what the JSON fixes."""
    train = config.phases[index].train
    where = f"stages[{index}].train" if config.stages else "train"
    given = train.model_dump(mode="json", exclude_unset=True, exclude_none=True)
    if given.get("precision") == "auto":
        del given["precision"]
    for key, (json_key, value) in fixed.items():
        if given.setdefault(key, value) != value:
            raise D3dsError(
                f"{where}.{key} is {given[key]}, but {config.deepspeed} sets {json_key} to "
                f'{value}. Make them agree, or write "auto" there.'
            )
    if given.get("optimizer") == "muon":  # ZeRO clips Muon's update, whose norm is far above 1
        given.setdefault("clip", 0.0)
    train = TrainConfig.parse(given, where=f"{config.deepspeed}: ")
    batch, micro = train.batch_size, train.micro_batch_size
    takers = describe_data_ranks(ranks, train.context_parallel)
    if passes is not None:
        if not isinstance(passes, int) or passes < 1:
            raise D3dsError(f"{config.deepspeed}: gradient_accumulation_steps cannot be {passes!r}")
        batch = micro * passes * ranks if micro and "batch_size" not in given else batch
        micro = micro or max(batch // (passes * ranks), 1)
        if batch != micro * passes * ranks:
            raise D3dsError(
                f"{where}.batch_size is {batch}, which is not {takers} x {micro} sequences x "
                f"the gradient_accumulation_steps of {config.deepspeed} ({passes})"
            )
    if batch % (ranks * (micro or 1)):
        parts = f" x micro_batch_size {micro}" if micro else ""
        raise D3dsError(f"{where}.batch_size: {batch} does not divide by {takers}{parts}")
    fitting = (m for m in range(_LARGEST_DEFAULT_MICRO_BATCH, 0, -1) if batch % (ranks * m) == 0)
    return train.model_copy(
        update={"batch_size": batch, "micro_batch_size": micro or next(fitting)}
    )


def describe_data_ranks(count: int, shared: int) -> str:
    return f"{count} ranks" if shared == 1 else f"{counted(count, 'group')} of {shared} ranks"


def _fixed(settings: dict[str, Any], key: str) -> Any:
    value = lookup(settings, key)
    return None if value == "auto" else value


def fixed_by(settings: dict[str, Any]) -> dict[str, tuple[str, Any]]:
    """Map each `train` key that the JSON decides to the JSON's key and the value."""
    fixed = {key: (name, _fixed(settings, name)) for name, key in _SHARED_KEYS.items()}
    if str(lookup(settings, "optimizer.type")).lower() == "muon":
        fixed |= {"optimizer": ("optimizer.type", "muon"), "muon_lr": fixed["lr"]}
    for key, name in _RATES_UNDER_MUON.items():
        if _fixed(settings, name) is not None:
            fixed[key] = (name, _fixed(settings, name))
    for precision in ("fp16", "bf16"):
        if _fixed(settings, f"{precision}.enabled"):
            fixed["precision"] = (f"{precision}.enabled", precision)
    if _fixed(settings, "bf16.enabled") is False and lookup(settings, "fp16.enabled") != "auto":
        fixed.setdefault("precision", ("bf16.enabled", "fp32"))
    return {key: entry for key, entry in fixed.items() if entry[1] is not None}


def fixes_micro_batch(settings: dict[str, Any]) -> bool:
    return "micro_batch_size" in fixed_by(settings) or _fixed(settings, _ACCUMULATION) is not None


def complete(
    given: dict[str, Any],
    train: TrainConfig,
    *,
    steps: int,
    parameters: int,
    on_gpu: bool,
    logs: Path,
) -> dict[str, Any]:
    """What `deepspeed.initialize` gets. `train` is reconciled, and its precision is not `auto`."""
    settings = copy.deepcopy(given)
    settings.pop(_ACCUMULATION, None)  # it follows from the two sizes
    # d3ds writes the checkpoints, so these writers would only hold processes and memory.
    (settings.get("checkpoint") or {}).pop("writer", None)
    settings.pop("datastates_ckpt", None)
    settings["train_batch_size"] = train.batch_size * train.context_parallel  # with the copies
    settings["train_micro_batch_size_per_gpu"] = train.micro_batch_size
    settings["gradient_clipping"] = train.clip
    for precision in ("fp16", "bf16"):
        settings.setdefault(precision, {})["enabled"] = train.precision == precision
    zero = settings.setdefault("zero_optimization", {})
    if not zero.get("stage"):  # there DeepSpeed divides by the loss scale, but never multiplies
        settings["fp16"]["loss_scale"] = 1
    for bucket in ("reduce_bucket_size", "stage3_prefetch_bucket_size"):
        zero.setdefault(bucket, "auto")

    for logger in ("tensorboard", "csv_monitor"):
        if lookup(settings, f"{logger}.enabled") and not settings[logger].get("output_path"):
            settings[logger] = {"job_name": logger} | settings[logger] | {"output_path": str(logs)}

    optimizer = settings.setdefault("optimizer", {})
    if train.optimizer == "muon":
        optimizer["type"] = "Muon"
    optimizer.setdefault("type", "AdamW")
    options = optimizer.setdefault("params", {})
    options |= {"lr": train.lr, "weight_decay": train.weight_decay}
    # DeepSpeed's own Adam must be compiled, which pays off only where it is offloaded.
    is_offloaded = lookup(zero, "offload_optimizer.device") == "cpu"
    if train.optimizer == "muon":
        options |= {"adam_lr": train.lr, "muon_lr": train.muon_lr, "betas": list(train.betas)}
        options.setdefault("torch_adam", not (is_offloaded and on_gpu))
        if zero.get("stage") == 3 and _fixed(zero, "reduce_scatter") is None:
            zero["reduce_scatter"] = False  # DeepSpeed refuses Muon with it
        # It serves NVMe offload only, and DeepSpeed does not restore that buffer on a resume.
        zero.pop("save_muon_momentum_buffer_in_memory", None)
    elif str(optimizer.get("type")).lower() in ("adam", "adamw"):
        options["betas"] = list(train.betas)
        _choose_adam(options, on_gpu, prefer_torch="optimizer" not in given and not is_offloaded)

    automatic = {
        "reduce_bucket_size": min(parameters, _LARGEST_BUCKET),
        "allgather_bucket_size": _LARGEST_BUCKET,
        "stage3_prefetch_bucket_size": min(parameters, _LARGEST_BUCKET),
        "stage3_param_persistence_threshold": 100_000,
        "betas": list(train.betas),
        "eps": 1e-8,
        "warmup_min_lr": 0,
        "warmup_max_lr": train.lr,
        "warmup_num_steps": max(warmup_steps(train, steps), 1),  # DeepSpeed refuses 0
        "total_num_steps": steps,
    }
    return _fill_auto(settings, automatic)


def _choose_adam(options: dict[str, Any], on_gpu: bool, prefer_torch: bool) -> None:
    """Edit Adam's `options` to select torch's or DeepSpeed's, whichever can honour them."""
    needs_torch = any(options.get(key) for key in _ONLY_IN_TORCH)
    can_be_torch = options.get("bias_correction") is not False
    if needs_torch or (can_be_torch and (prefer_torch or not on_gpu)):
        options.setdefault("torch_adam", True)
    if options.get("torch_adam") is not True:
        idle = [key for key in _ONLY_IN_TORCH if not options.get(key)]
    else:
        idle = ["bias_correction"] if can_be_torch else []
        # The fused kernel rounds differently, so runs on a CPU keep the results that they had.
        if on_gpu and not options.get("foreach") and not options.get("differentiable"):
            options.setdefault("fused", True)
    for key in (*idle, "set_grad_none"):  # the engine clears the gradients itself
        options.pop(key, None)


def _fill_auto(settings: dict[str, Any], automatic: dict[str, Any]) -> dict[str, Any]:
    """Any other "auto" is dropped, which leaves it to DeepSpeed's default."""
    filled = {}
    for key, value in settings.items():
        if isinstance(value, dict):
            filled[key] = _fill_auto(value, automatic)
        elif value != "auto" or key in automatic:
            filled[key] = automatic[key] if value == "auto" else value
    return filled
