"""Starting DeepSpeed, and reading or changing an engine's state between steps."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import deepspeed
import torch
from deepspeed.accelerator import get_accelerator
from deepspeed.runtime import bf16_optimizer
from deepspeed.runtime.base_optimizer import place_restored_optimizer_step

from d3ds.backends.deepspeed.muon import momentum_layout
from d3ds.backends.ranks import on_rank_zero, rank, world_size
from d3ds.backends.shapes import check_shapes
from d3ds.errors import D3dsError


def init_distributed() -> None:
    """Select this rank's device, and join the other ranks."""
    # DeepSpeed selects it only when an engine is built. Until then all ranks would send from GPU 0.
    accelerator, local_rank = get_accelerator(), int(os.environ.get("LOCAL_RANK", 0))
    if accelerator.device_name() != "cpu" and local_rank >= accelerator.device_count():
        raise D3dsError(
            f"local rank {local_rank} has no GPU: this process sees {accelerator.device_count()}. "
            "Start one rank for each GPU, and let every rank see all the GPUs of its node."
        )
    accelerator.set_device(local_rank)
    # On a CPU this op compiles for a minute, and leaves its buffers in /dev/shm.
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    # ZeRO-1's class for fp32 sums would print the memory in use, several times over.
    bf16_optimizer.see_memory_usage = lambda *_, **__: None
    deepspeed.init_distributed(verbose=False)


def whole_state_dict(engine: Any) -> dict[str, torch.Tensor]:
    """Gather the model's state into rank 0's host memory, one parameter at a time."""
    copies: dict[int, torch.Tensor] = {}  # tied weights stay one tensor
    state = engine.module.state_dict(keep_vars=True)
    for tensor in {id(tensor): tensor for tensor in state.values()}.values():
        with deepspeed.zero.GatheredParameters([tensor]):
            if rank() == 0:
                copies[id(tensor)] = tensor.detach().to("cpu", copy=True)
    return {name: copies[id(tensor)] for name, tensor in state.items()} if copies else {}


def load_whole_state_dict(
    model: torch.nn.Module, read: Callable[[], dict[str, torch.Tensor]]
) -> None:
    """Rank 0 reads. Other ranks get the weights here if partitioned, and else from the engine."""
    saved: dict[str, torch.Tensor] = {}

    def read_and_check() -> None:
        saved.update(read())
        check_shapes("model.checkpoint", {name: t.shape for name, t in saved.items()}, model)

    on_rank_zero(read_and_check)
    for name, tensor in model.state_dict(keep_vars=True).items():
        with deepspeed.zero.GatheredParameters([tensor], modifier_rank=0), torch.no_grad():
            if name in saved:
                tensor.copy_(saved[name])


@contextmanager
def as_a_new_run(engine: Any) -> Iterator[None]:
    """A checkpoint loaded inside leaves the engine its own settings, schedule and step count."""
    groups, schedule = engine.basic_optimizer.param_groups, engine.lr_scheduler
    settings = [{k: v for k, v in group.items() if k not in ("params", "step")} for group in groups]
    engine.lr_scheduler = None
    yield
    engine.lr_scheduler = schedule
    for group, own in zip(engine.basic_optimizer.param_groups, settings, strict=True):
        group.update(own)
    # A fused Adam needs its step count on the device, where an unfused one did not save it.
    for parameter, state in engine.basic_optimizer.state.items():
        place_restored_optimizer_step(state, parameter, settings[0])
    engine.global_steps = engine.global_samples = engine.skipped_steps = 0


def layout_of(engine: Any) -> dict[str, Any]:
    """What decides how a checkpoint's files are laid out."""
    stage = int(engine.zero_optimization_stage())
    precision = "fp16" if engine.fp16_enabled() else "bf16" if engine.bfloat16_enabled() else "fp32"
    sums = {"passes": engine.get_data_types()[1], "ranks": engine.communication_data_type}
    return {
        "world_size": world_size(),
        "model_parallelism": _model_parallelism(engine),
        "zero_stage": stage,
        "precision": precision,
        "muon": momentum_layout(engine),
        "round_robin_gradients": stage in (1, 2) and bool(engine.zero_round_robin_gradients()),
        "fp32_sums": [over for over, dtype in sums.items() if dtype == torch.float32],
        "choices": getattr(engine, "d3ds_choices", None),  # `d3ds train` sets them
    }


def _model_parallelism(engine: Any) -> str | None:
    if engine.has_moe_layers:
        return f"experts ({', '.join(sorted(engine.expert_parallel_group))})"
    if engine.pipeline_parallelism:
        return f"a pipeline of {engine.num_stages} stages"
    return f"AutoTP over {engine.autotp_size()} ranks" if engine.autotp_size() > 1 else None
