"""Refuses the DeepSpeed settings that d3ds would get wrong, without importing DeepSpeed."""

import re
from collections.abc import Callable, Mapping
from typing import Any

from d3ds.errors import D3dsError

_WORDS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}


def _above_one(value: Any) -> bool:
    return isinstance(value, int) and value > 1


def _is_nvme(value: Any) -> bool:
    return bool(value == "nvme")


_UNSUPPORTED: dict[str, tuple[Callable[[Any], bool], str]] = {
    "zero_optimization.offload_optimizer.device": (_is_nvme, "NVMe offload"),
    "zero_optimization.offload_param.device": (_is_nvme, "NVMe offload"),
    "zero_optimization.offload_optimizer.ratio": (lambda r: r != 1, "partial offload"),
    "zero_optimization.offload_optimizer.super_offload": (bool, "SuperOffload"),
    "zero_optimization.zero_quantized_weights": (bool, "ZeRO++'s quantization"),
    "zero_optimization.zero_quantized_gradients": (bool, "ZeRO++'s quantization"),
    "zero_optimization.zenflow": (lambda _: True, "ZenFlow"),
    "sequence_parallel_size": (_above_one, "this key; `d3ds train` has train.context_parallel"),
    "expert_parallel.enabled": (bool, "AutoEP; it does support deepspeed.moe.layer.MoE"),
    "compile.deepcompile": (bool, "DeepCompile"),
    "data_efficiency.enabled": (bool, "DeepSpeed's own data scheduling"),
    "managed_gradient_accumulation": (lambda on: not on, "unmanaged gradient accumulation"),
    "torch_autocast.dtype": (
        lambda dtype: str(dtype).removeprefix("torch.") in ("fp16", "float16", "half"),
        "autocast to fp16",
    ),
}


def lookup(settings: Any, key: str) -> Any:
    """Return the value at a dotted key, or None."""
    for part in key.split("."):
        settings = settings.get(part) if isinstance(settings, Mapping) else None
    return settings


def unquoted(value: Any) -> Any:
    """Convert a text such as "false" or "1e-3" to its boolean or number, and leave all else."""
    if not isinstance(value, str):
        return value
    text = value.strip().lower()
    if re.fullmatch(r"[-+]?[0-9]{1,30}", text):
        return int(text)
    if re.fullmatch(r"[-+]?([0-9]+(\.[0-9]*)?|\.[0-9]+)(e[-+]?[0-9]+)?", text):
        return float(text)
    return "auto" if text == "auto" else _WORDS.get(text, value)


def check_supported(settings: Mapping[str, Any], where: str = "") -> None:
    for key, (is_refused, feature) in _UNSUPPORTED.items():
        value = lookup(settings, key)
        if key.startswith("zero_optimization."):  # there DeepSpeed, too, reads "4" as 4
            value = unquoted(value)
        if value is not None and is_refused(value):
            raise D3dsError(f"{where}{key}: d3ds does not support {feature}")
