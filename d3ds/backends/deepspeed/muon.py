"""Support for DeepSpeed's Muon: which parameters it trains, and how its momentum is laid out."""

import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import deepspeed
import torch
from deepspeed.runtime.zero.stage_1_and_2 import DeepSpeedZeroOptimizer

from d3ds.backends.base import patched
from d3ds.backends.deepspeed.support import check_private_names
from d3ds.backends.shards import rank_and_size

BY_WEIGHT, BY_MATRIX = "momentum by weight", "momentum by whole matrix"


def momentum_layout(engine: Any) -> str | None:
    """Return how Muon's momentum is sharded, or None if the engine has no Muon.

    ZeRO 1 and 2 give a rank the whole momentum of each matrix that reaches into its partition,
    unless they offload it. Elsewhere it is laid out as the weights are.
    """
    groups = getattr(engine.basic_optimizer, "param_groups", ())
    if not any(group.get("use_muon") for group in groups):
        return None
    wrapper = engine.optimizer
    is_whole = isinstance(wrapper, DeepSpeedZeroOptimizer) and not wrapper.cpu_offload
    return BY_MATRIX if is_whole else BY_WEIGHT


@contextmanager
def left_to_adam(model: Any, names: list[str]) -> Iterator[None]:
    """Make an engine that is built inside use Adam for `names`, the embeddings and the head.

    DeepSpeed would give Muon every matrix that is not named `embed` or `lm_head`.
    """
    tag = deepspeed.set_optimizer_flags

    def tag_and_correct(*arguments: Any) -> None:
        tag(*arguments)
        embeddings = [
            module for module in model.modules() if isinstance(module, torch.nn.Embedding)
        ]
        excluded = torch.nn.ModuleList([*embeddings, model.get_output_embeddings()])
        for parameter in [*excluded.parameters(), *map(model.get_parameter, names)]:
            vars(parameter)["use_muon"] = False

    with patched(deepspeed, set_optimizer_flags=tag_and_correct):
        yield


def update_on_every_rank(engine: Any) -> None:
    """Keep the memory of ZeRO-3's Muon from growing with the number of ranks.

    Every rank gathers a matrix's gradient and momentum. DeepSpeed then lets one of them compute,
    and gathers two padded copies from each: 120 GB for an 8B model on 512 ranks. Here each
    computes, as under DeepSpeed's offloading, in the time that it would have waited.
    """
    if engine.zero_optimization_stage() == 3 and momentum_layout(engine):
        check_private_names(engine.optimizer, "_muon_update_sub_group")
        engine.optimizer._muon_update_sub_group = partial(_update, engine.optimizer)


def _update(wrapper: Any, group: int, matrices: list[Any], dtype: torch.dtype) -> None:
    """Replace each whole gradient by its update, and advance this rank's piece of the momentum."""
    from deepspeed.runtime.zero.muon.original_muon import muon_update

    master = wrapper.fp32_partitioned_groups_flat[group]
    if "momentum_buffer" not in wrapper.optimizer.state.get(master, {}):
        wrapper._create_momentum_buffer(master.numel(), group, master.ds_id)
    momenta = wrapper.optimizer.state[master]["momentum_buffer"]
    rank, _ = rank_and_size(wrapper._get_sub_group_process_group(group))
    options = {"beta": wrapper.muon_beta, "ns_method": wrapper.muon_ns_method}
    for parameter, offset, gradient in matrices:
        piece = momenta[offset : offset + parameter.partition_numel()]
        [momentum] = wrapper._partitioned_buffers_all_gather([parameter], [piece], dtype)
        heads = getattr(parameter, "muon_num_heads", None)
        gradient.copy_(muon_update(gradient, momentum, num_heads=heads, **options))
        own = momentum.view(-1)[rank * len(piece) :][: len(piece)]
        piece[: len(own)] = own


def run_uncompiled() -> None:
    """Take `torch.compile` off the update, in this process.

    It would need a compiler, and a process's first step would run other kernels than later ones,
    so that a resumed run could round differently.
    """
    from deepspeed.runtime.zero.muon import muon_optimizer, original_muon

    for name in ("muon_update", "zeropower_via_gram_newtonschulz", "zeropower_via_newtonschulz5"):
        setattr(original_muon, name, inspect.unwrap(getattr(original_muon, name)))
    muon_optimizer.muon_update = original_muon.muon_update
