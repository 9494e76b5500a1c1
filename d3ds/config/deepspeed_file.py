"""Reads, checks and normalises a user's DeepSpeed JSON.

DeepSpeed's own config classes cannot do this. They read the text "false" as false in some keys and
as true in others, pass over a misspelt section, and import torch. All code after this module sees
real booleans and numbers, under the keys' current names.
"""

import json
import math
from dataclasses import dataclass, field
from difflib import get_close_matches
from pathlib import Path
from typing import Any

from d3ds.config.deepspeed import check_supported, lookup, unquoted
from d3ds.config.json_file import read_json_settings
from d3ds.config.limits import CONFIG
from d3ds.config.section import local_path
from d3ds.config.urls import refuse_secrets
from d3ds.errors import D3dsError
from d3ds.extras import require

PRESETS = {f"zero{stage}": stage for stage in range(4)}
_LOGGERS = ("tensorboard", "csv_monitor", "wandb", "comet")
_SECTIONS = ("zero_optimization", "optimizer", "scheduler", "fp16", "bf16", "bfloat16", *_LOGGERS)
_IN_A_SECTION = {"type", "params", "legacy_fusion"}
_COMMENTS = ("_", "//", "#", "comment")
# DeepSpeed checks the type of none of these, nor of some `enabled`.
_SWITCHES = (
    "prescale_gradients",
    "disable_allgather",
    "disable_python_gc",
    "dump_state",
    "memory_breakdown",
    "wall_clock_breakdown",
    "managed_gradient_accumulation",
    "zero_allow_untested_optimizer",
    "zero_force_ds_cpu_optimizer",
    "load_universal",
    "use_node_local_storage",
    "torch_adam",
    "adam_w_mode",
    "enabled",
)
_POSITIVE = ("gradient_accumulation_steps", "gradient_predivide_factor", "steps_per_print")
_ALSO_IN_TRAIN = ("train_batch_size", "train_micro_batch_size_per_gpu", "gradient_clipping")
_NUMBERS = (*_ALSO_IN_TRAIN, "optimizer.params.lr", "optimizer.params.weight_decay")
_COUNTS = ("train_", "gradient_accumulation_steps", "steps_per_print", "zero_optimization.")
"""The integers under keys with these prefixes may be written as `2.0` or `5e8`."""


@dataclass
class DeepSpeedFile:
    """Holds the settings that a config's `deepspeed` key names: a preset, or a checked file."""

    name: str
    settings: dict[str, Any] = field(default_factory=dict)

    @classmethod
    def read(cls, name: str) -> "DeepSpeedFile":
        if name in PRESETS:
            return cls(name, {"zero_optimization": {"stage": PRESETS[name]}})
        if not Path(name).is_file():
            raise D3dsError(f"deepspeed: {name} is neither a file nor one of {', '.join(PRESETS)}")
        given = read_json_settings(Path(name), CONFIG)
        if not isinstance(given, dict):
            raise D3dsError(f"{name}: a DeepSpeed config is one JSON object")
        refuse_secrets(given, f"{name}: ")  # checkpoints keep this JSON
        file = cls(name)
        file.settings = file._typed(given, "")
        file._check_sections()
        file._rename_old_keys()
        file._check_contents()
        file._refuse_ignored_keys()
        return file

    def _typed(self, value: Any, key: str) -> Any:
        """Convert the quoted booleans and numbers in `value`, and check the types of known keys."""
        if isinstance(value, dict) and not key.endswith("enabled"):
            prefix = f"{key}." if key else ""
            return {name: self._typed(inner, prefix + name) for name, inner in value.items()}
        section, name = key.partition(".")[0], key.rpartition(".")[2]
        if section in _LOGGERS and name != "enabled":  # a job may be called "2024"
            is_path = name == "output_path" and isinstance(value, str) and value
            return str(local_path(value, f"{self.name}: {key}")) if is_path else value
        if isinstance(value, list):
            typed: Any = [
                self._typed(inner, f"{key}[{index}]") for index, inner in enumerate(value)
            ]
        else:
            typed = unquoted(value)
        if typed is None or typed == "auto":
            return typed
        if isinstance(typed, float) and typed.is_integer() and key.startswith(_COUNTS):
            typed = int(typed)
        is_number = type(typed) is int or (type(typed) is float and math.isfinite(typed))
        if (key in _NUMBERS and not is_number) or typed != typed:  # only NaN differs from itself
            raise self._error(f"{key} should be a number, not {_shown(value)}")
        if name in _SWITCHES:
            if typed not in (True, False):
                raise self._error(f"{key} should be true or false, not {_shown(value)}")
            return bool(typed)
        if key in _POSITIVE and (type(typed) not in (int, float) or not typed > 0):
            raise self._error(f"{key} should be a number above 0, not {_shown(value)}")
        return typed

    def _check_sections(self) -> None:
        settings, known = self.settings, [*_SECTIONS, *_POSITIVE, *_ALSO_IN_TRAIN]
        for key in sorted(settings.keys() - set(known)):  # DeepSpeed would ignore a typo
            for meant in get_close_matches(key.strip().lower(), known, n=1, cutoff=0.88):
                raise self._error(f"{key}: unknown key; did you mean '{meant}'?")
        if isinstance(is_on := settings.get("zero_optimization"), bool):  # before there were stages
            bucket = {"allgather_bucket_size": settings.pop("allgather_size", "auto")}
            settings["zero_optimization"] = {"stage": 1, **bucket} if is_on else {"stage": 0}
        for key in (*_SECTIONS, "optimizer.params", "scheduler.params"):
            parent, _, name = key.rpartition(".")
            if lookup(settings, key) is None:
                (settings.get(parent, {}) if parent else settings).pop(name, None)
            elif not isinstance(lookup(settings, key), dict):
                raise self._error(f"{key} should be an object")

    def _rename_old_keys(self) -> None:
        if "bfloat16" in self.settings:
            old = self.settings.pop("bfloat16")
            if self.settings.setdefault("bf16", old) != old:
                raise self._error("bfloat16 is the older name of bf16, which differs; keep one")
        zero = self.settings.get("zero_optimization", {})
        if "prefetch_bucket_size" in zero:  # d3ds gives this one a default under its longer name
            zero.setdefault("stage3_prefetch_bucket_size", zero.pop("prefetch_bucket_size"))

    def _check_contents(self) -> None:
        settings = self.settings
        if lookup(settings, "zero_optimization.stage") not in (None, *PRESETS.values()):
            raise self._error("zero_optimization.stage should be 0, 1, 2 or 3")
        check_supported(settings, f"{self.name}: ")
        if lookup(settings, "tensor_parallel.autotp_size") not in (None, 0, 1):
            raise self._error(
                "tensor_parallel.autotp_size: `d3ds train` is data-parallel only. "
                "Tensor parallelism works with d3ds.attach and d3ds.hf."
            )
        if lookup(settings, "zero_optimization.stage") in (1, 2):
            for key in ("elastic_checkpoint", "pipeline_loading_checkpoint"):
                if lookup(settings, f"zero_optimization.{key}"):
                    raise self._error(
                        f"zero_optimization.{key}: with it, DeepSpeed cannot load the run's "
                        "checkpoints. Remove it; d3ds resumes on other ranks by itself"
                    )
        for logger in ("tensorboard", "wandb"):
            if lookup(settings, f"{logger}.enabled"):
                require(logger, f"{self.name}: {logger}.enabled")

    def _refuse_ignored_keys(self) -> None:
        """Refuse keys that DeepSpeed would ignore, so that the run trains as the file says."""
        settings = self.settings
        for section in ("optimizer", "scheduler"):
            for key in sorted(settings.get(section, {}).keys() - _IN_A_SECTION):
                if not key.startswith(_COMMENTS):
                    raise self._error(f"{section}.{key}: settings go in {section}.params")
        if settings.get("scheduler") and settings["scheduler"].get("type") is None:
            raise self._error("scheduler has no type; give one, or use train.lr_schedule")
        if lookup(settings, "fp16.enabled") is True and lookup(settings, "bf16.enabled") is True:
            raise self._error("fp16.enabled and bf16.enabled are both true; keep one")

    def _error(self, problem: str) -> D3dsError:
        return D3dsError(f"{self.name}: {problem}")


def _shown(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)[:100]
