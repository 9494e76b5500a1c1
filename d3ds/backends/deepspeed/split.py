"""Locates a rank's parameters in the unsplit model, under DeepSpeed's model parallelism."""

import math
import re
from dataclasses import replace
from typing import Any

from deepspeed.checkpoint.constants import DS_AUTOTP_UC_META
from deepspeed.moe.utils import is_moe_param
from deepspeed.utils import groups

from d3ds.backends.base import unsupported
from d3ds.backends.shards import ColumnBlocks, Group, ParamShard, rank_and_size

_EXPERT_NUMBER = re.compile(r"(?<=\bdeepspeed_experts\.)\d+")


def locate(engine: Any, held: ParamShard) -> tuple[ParamShard, Group | None]:
    """Return the parameter with its name and cut in the unsplit model.

    The second result is the group of model-parallel ranks that hold the same values, if any do.
    """
    if is_moe_param(held.parameter):
        return _expert(engine, held), None
    if engine.pipeline_parallelism:
        return _in_stage(engine, held)
    if engine.autotp_size() > 1:
        group = groups.get_tensor_model_parallel_group()
        cut = _tensor_cut(held, rank_and_size(group)[0])
        return replace(held, cut=cut), None if cut else group
    return held, None


def data_group_of(engine: Any, parameter: Any) -> Group:
    if is_moe_param(parameter):
        return engine.expert_data_parallel_group[parameter.group_name]
    return engine.data_parallel_group


def _expert(engine: Any, held: ParamShard) -> ParamShard:
    """Give an expert its global number, since every rank numbers its experts from 0."""
    found = _EXPERT_NUMBER.search(held.name)
    if found is None:
        raise unsupported(f"experts outside deepspeed.moe.layer.MoE, such as {held.name}")
    per_rank = len(engine.module.get_submodule(held.name[: found.start() - 1]))
    rank, _ = rank_and_size(engine.expert_parallel_group[vars(held.parameter)["group_name"]])
    number = str(rank * per_rank + int(found.group()))
    return replace(held, name=_EXPERT_NUMBER.sub(number, held.name, count=1))


def _in_stage(engine: Any, held: ParamShard) -> tuple[ParamShard, Group | None]:
    """Locate a pipeline's parameter. Layers are numbered globally; only tied ones repeat."""
    for weight, group in engine.module.get_tied_weights_and_groups():
        if weight is held.parameter:
            return held, group
    if getattr(held.parameter, "ds_pipe_replicated", False):  # in a tied layer, but not itself tied
        return replace(held, name=f"{held.name} of stage {engine.stage_id}"), None
    return held, None


def _tensor_cut(held: ParamShard, rank: int) -> ColumnBlocks | None:
    """Read the cut from the map that AutoTP leaves on a parameter for universal checkpoints."""
    layout: Any = getattr(held.parameter, DS_AUTOTP_UC_META, None)
    is_split = getattr(held.parameter, "tensor_model_parallel", False)
    if layout["replicated"] if layout else not is_split:
        return None
    mapping = layout and layout["conversion"].get("affine_map")
    pieces = mapping["ranks"][rank]["pieces"] if mapping else None
    if pieces is None or any(len(p["locations"]) > 1 or p.get("scale", 1) != 1 for p in pieces):
        raise unsupported(f"the way in which AutoTP splits {held.name}")
    shape, axis = mapping["logical_shape"], layout["partition_dim"]
    rows = math.prod(shape[:axis])
    pieces = sorted(pieces, key=lambda piece: piece["dest"][0])
    columns = tuple((p["source"][0], math.prod(p["shape"]) // rows) for p in pieces)
    return ColumnBlocks(rows, math.prod(shape[axis:]), columns or ((0, 0),))
