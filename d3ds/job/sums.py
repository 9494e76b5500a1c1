"""Makes DeepSpeed sum 16-bit gradients in fp32, over a step's passes and over the ranks.

Its own default rounds after every addition, and so loses more as batches and clusters grow.
"""

from contextlib import suppress
from pathlib import Path
from typing import Any

from d3ds.config.deepspeed import lookup
from d3ds.run.manifest import checkpoints_in, read_manifest
from d3ds.store.log import DamageError


def with_fp32_sums(settings: dict[str, Any], run: Path) -> dict[str, Any]:
    """Fill in what DeepSpeed's complete `settings` leave open, as `run` did if it has begun."""
    precision = next((name for name in ("bf16", "fp16") if settings[name]["enabled"]), None)
    if precision is None or settings[precision].get(f"{precision}_master_weights_and_grads"):
        return settings
    sums, added = _recorded(run), dict[str, Any]()
    if "ranks" in sums:
        added["communication_data_type"] = settings.get("communication_data_type") or "fp32"
    types = settings.get("data_types") or {}
    if "passes" in sums and not types.get("grad_accum_dtype") and _can_accumulate(settings):
        added["data_types"] = types | {"grad_accum_dtype": "fp32"}
        # Otherwise ZeRO-1 keeps all the bf16 gradients beside their sums.
        added["bf16"] = {"immediate_grad_update": True} | settings["bf16"]
    return settings | added


def _recorded(run: Path) -> list[str]:
    """Return what the run's newest checkpoint summed over in fp32. Formats before 3 do not say."""
    for checkpoint in checkpoints_in(run / "checkpoints"):
        with suppress(DamageError):
            return list(read_manifest(checkpoint)["layout"].get("fp32_sums", ()))
    return ["passes", "ranks"]


def _can_accumulate(settings: dict[str, Any]) -> bool:
    """ZeRO-0 cannot. With Muon, ZeRO-2 would not, and ZeRO-1 would refuse experts' matrices."""
    zero = settings["zero_optimization"]
    stage, has_muon = zero.get("stage"), str(lookup(settings, "optimizer.type")).lower() == "muon"
    if stage == 1:  # it takes another optimizer class, which lacks these options
        is_rearranged = zero.get("round_robin_gradients") or zero.get("parameter_alignment")
        return not (has_muon or is_rearranged or zero.get("compute_grad_norm") is False)
    return stage == 3 or (stage == 2 and not has_muon)
