"""One backend for each ZeRO stage, which knows where its weights, gradients and state lie."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from typing import Any

import torch
from deepspeed.accelerator import get_accelerator
from deepspeed.runtime.bf16_optimizer import BF16_Optimizer
from deepspeed.runtime.fp16.fused_optimizer import FP16_Optimizer
from deepspeed.runtime.fp16.unfused_optimizer import FP16_UnfusedOptimizer
from deepspeed.runtime.utils import all_gather_dp_groups
from deepspeed.runtime.zero.stage3 import DeepSpeedZeroOptimizer_Stage3
from deepspeed.runtime.zero.stage_1_and_2 import DeepSpeedZeroOptimizer

from d3ds.backends.base import moment_of, patched, unsupported
from d3ds.backends.deepspeed.engine import EngineBackend, EngineLoop, full_size
from d3ds.backends.deepspeed.pipeline import PipelineGradients, PipelinePasses
from d3ds.backends.deepspeed.split import data_group_of
from d3ds.backends.deepspeed.support import check_engine, check_private_names
from d3ds.backends.shards import Group, ParamShard, Replicas, rank_and_size

_ZERO12_OFFLOAD_SETS = (
    "_offload_accumulated_param_ids",
    "_offload_partition_only_param_ids",
    "_offload_unpublished_param_ids",
)
_ZERO3_RELEASE = "_PartitionedParameterCoordinator__release_param"


def engine_backend(engine: Any) -> EngineBackend:
    check_engine(engine)
    # The class must match exactly, since a subclass may keep its gradients elsewhere.
    is_bare = engine.optimizer is engine.basic_optimizer
    stage = _Replicated if is_bare else _BY_WRAPPER.get(type(engine.optimizer))
    if stage is None:
        raise unsupported(f"DeepSpeed's {type(engine.optimizer).__name__}")
    return (_pipelined(stage) if engine.pipeline_parallelism else stage)(engine)


def engine_loop(engine: Any) -> EngineLoop:
    if engine.optimizer is None:
        raise unsupported("an engine without an optimizer")
    if engine.data_parallel_group is None:
        raise unsupported(
            "an engine with Ulysses' mpu, whose data loader adapter would train each sample once "
            "for every rank that shares it. Use `d3ds train` with train.context_parallel"
        )
    return (PipelinePasses if engine.pipeline_parallelism else EngineLoop)(engine)


@cache
def _pipelined(stage: type) -> Any:
    return type(f"Pipelined{stage.__name__}", (PipelineGradients, stage), {})


def _flatten(groups: list[list[Any]]) -> list[Any]:
    return [item for group in groups for item in group]


class _Replicated(EngineBackend):
    """On stage 0, every rank of a data-parallel group holds the whole model."""

    def __init__(self, engine: Any) -> None:
        master_groups = [group["params"] for group in engine.basic_optimizer.param_groups]
        groups = getattr(engine.optimizer, "fp16_groups", master_groups)
        super().__init__(engine, _flatten(groups))
        self._masters: dict[int, tuple[torch.Tensor, int]] = {}
        for group, masters in zip(groups, master_groups, strict=True):
            is_flat, offset = isinstance(self.wrapper, FP16_Optimizer), 0
            for index, parameter in enumerate(group):
                self._masters[id(parameter)] = (
                    (masters[0], offset) if is_flat else (masters[index], 0)
                )
                offset += parameter.numel()
        by_group: dict[Group, list[ParamShard]] = {}
        for held in self._held.values():
            by_group.setdefault(data_group_of(engine, held.parameter), []).append(held)
        self._replicas = [Replicas(held, group) for group, held in by_group.items()]
        self.shards = _flatten([replicas.shards for replicas in self._replicas])

    def _gather_weights(self) -> None:
        for replicas in self._replicas:
            replicas.publish()

    def gradients(self) -> list[torch.Tensor]:
        grads = (shard.parameter.grad for shard in self.shards)
        return [
            shard.parameter.new_zeros(len(shard)) if grad is None else shard.of(grad.to_dense())
            for shard, grad in zip(self.shards, grads, strict=True)
        ]

    def second_moments(self) -> list[torch.Tensor]:
        locations = (self._masters[id(shard.parameter)] for shard in self.shards)
        return [
            moment_of(self.optimizer, master, offset + shard.start, len(shard))
            for shard, (master, offset) in zip(self.shards, locations, strict=True)
        ]


class _Partitioned(EngineBackend):
    """On stages 1 and 2, each parameter group is a flat buffer with one partition per rank."""

    _offsets: list[tuple[int, int]]
    """Each shard's parameter group, and its offset in this rank's partition of that group."""

    def _find_shards(self, flat_groups: list[torch.Tensor], groups: list[list[Any]]) -> None:
        """Parameters are views of the flat buffers, so their addresses tell the true layout.

        DeepSpeed's own `_hp_mapping` is wrong with round_robin_gradients.
        """
        self.shards, self._offsets = [], []
        for index, (flat, group) in enumerate(zip(flat_groups, groups, strict=True)):
            rank, ranks = rank_and_size(self.wrapper.real_dp_process_group[index])
            length = flat.numel() // ranks
            for held in (self._held[id(p)] for p in group if id(p) in self._held):
                at = int(held.parameter.storage_offset() - flat.storage_offset()) - rank * length
                for shard in held.narrowed(-at, length - at):
                    self.shards.append(shard)
                    self._offsets.append((index, at + shard.start))

    def _slices(self, partitions: list[torch.Tensor]) -> list[torch.Tensor]:
        return [
            partitions[group][offset : offset + len(shard)]
            for shard, (group, offset) in zip(self.shards, self._offsets, strict=True)
        ]

    def _all_gather(self, flat_groups: list[torch.Tensor], partitions: list[Any]) -> None:
        with torch.no_grad():
            all_gather_dp_groups(
                groups_flat=flat_groups,
                partitioned_param_groups=partitions,
                dp_process_group=self.wrapper.real_dp_process_group,
                start_alignment_factor=self.wrapper.nccl_start_alignment_factor,
                allgather_bucket_size=self.wrapper.allgather_bucket_size,
            )

    def second_moments(self) -> list[torch.Tensor]:
        masters = [group["params"][0] for group in self.optimizer.param_groups]
        return self._slices([moment_of(self.optimizer, m, 0, m.numel()) for m in masters])


class _Zero12(_Partitioned):
    """Reads stages 1 and 2 under DeepSpeed's usual ZeRO optimizer, with or without offloading."""

    def __init__(self, engine: Any) -> None:
        super().__init__(engine, _flatten(engine.optimizer.bit16_groups))
        self._find_shards(self.wrapper.bit16_groups_flat, self.wrapper.bit16_groups)
        self._offload_sets = _ZERO12_OFFLOAD_SETS if self.wrapper.cpu_offload else ()
        check_private_names(self.wrapper, "micro_step_id", *self._offload_sets)

    @contextmanager
    def probing(self) -> Iterator[None]:
        """Turn Muon off. These stages run it during backward, where it replaces the gradient."""
        with ExitStack() as stack:
            for parameter in self.module.parameters():
                if getattr(parameter, "use_muon", False):
                    stack.enter_context(patched(parameter, use_muon=False))
            with super().probing():
                yield

    def _gather_weights(self) -> None:
        wrapper = self.wrapper
        self._all_gather(wrapper.bit16_groups_flat, wrapper.parallel_partitioned_bit16_groups)

    def gradients(self) -> list[torch.Tensor]:
        wrapper = self.wrapper
        if wrapper.cpu_offload:
            wrapper._wait_for_offload_copies()
            return self._slices([part.grad for part in wrapper.single_partition_of_fp32_groups])
        # A partition's gradient is a list of pieces and padding, in the partition's order.
        pieces = {}
        for group, tensors in wrapper.averaged_gradients.items():
            offset = 0
            for tensor in tensors:
                pieces[group, offset] = tensor.reshape(-1)
                offset += tensor.numel()
        return [pieces[key] for key in self._offsets]

    def clear_gradients(self) -> None:
        """Also clear the buffers that `step()` resets and `zero_grad()` does not."""
        super().clear_gradients()
        wrapper = self.wrapper
        wrapper._release_preflattened_grad_buffers()
        for kept in (wrapper.averaged_gradients, wrapper.all_grad_tensors):
            kept.update(dict.fromkeys(kept))
        wrapper.micro_step_id = -1
        if wrapper.cpu_offload:
            wrapper.reset_cpu_buffers()
        for name in self._offload_sets:
            setattr(wrapper, name, set())


class _Zero1Bf16(_Partitioned):
    """Reads stage 1 in bf16 with fp32 accumulation, which has its own optimizer class."""

    def __init__(self, engine: Any) -> None:
        super().__init__(engine, _flatten(engine.optimizer.bf16_groups))
        self._find_shards(self.wrapper.bf16_groups_flat, self.wrapper.bf16_groups)

    def _gather_weights(self) -> None:
        self._all_gather(self.wrapper.bf16_groups_flat, self.wrapper.bf16_partitioned_groups)

    def gradients(self) -> list[torch.Tensor]:
        return self._slices(self.wrapper.fp32_groups_gradient_flat_partition)


class _Zero3(EngineBackend):
    """On stage 3, each parameter has one equal piece per rank. The last pieces hold padding."""

    def __init__(self, engine: Any) -> None:
        super().__init__(engine, _flatten(engine.optimizer.fp16_groups))
        self._coordinator = self.wrapper.parameter_offload.get_param_coordinator()
        check_private_names(self.wrapper, "_offload_grad_written_ids")
        check_private_names(self._coordinator, _ZERO3_RELEASE)
        rank, _ = rank_and_size(engine.data_parallel_group)
        self.shards = []
        for held in self._held.values():
            length = _piece(held.parameter).ds_numel
            self.shards += held.narrowed(rank * length, (rank + 1) * length)

    def weights(self) -> list[torch.Tensor]:
        if self.wrapper.offload_param:  # the host must not write what the device has yet to fetch
            get_accelerator().synchronize()
        return [_piece(shard.parameter).data[: len(shard)] for shard in self.shards]

    def publish_weights(self, as_before: bool = False) -> None:
        self._copies.update([(_piece(p).data, group) for p, group in self._shared], as_before)
        # Drop every gathered copy, and hpZ's too. Then gather again those that are meant to stay.
        self.wrapper.checkpoint_event_prologue()
        self.wrapper.checkpoint_event_epilogue()
        # The next pass gathers on a stream of its own, which does not wait for the new weights.
        get_accelerator().synchronize()

    @contextmanager
    def keep_weights_gathered(self) -> Iterator[None]:
        """Gather once for all passes, if the engine's own limits let it hold the whole model."""
        engine, whole = self.engine, sum(map(full_size, self.module.parameters()))
        coordinator = vars(self._coordinator)
        if whole <= min(engine.zero_max_live_parameters(), engine.zero_max_reuse_distance()):
            coordinator[_ZERO3_RELEASE] = lambda *_: None
        try:
            yield
        finally:
            coordinator.pop(_ZERO3_RELEASE, None)  # the next pass lets go of what was held

    def gradients(self) -> list[torch.Tensor]:
        # The public getter would copy each piece to fp32 on the accelerator.
        locate = self.wrapper._get_fp32_grad_state_partition
        return [locate(shard.parameter, True)[0][: len(shard)] for shard in self.shards]

    def clear_gradients(self) -> None:
        super().clear_gradients()
        self.wrapper._offload_grad_written_ids = set()
        self.wrapper.reset_cpu_buffers()

    def second_moments(self) -> list[torch.Tensor]:
        wrapper = self.wrapper
        moments = []
        for shard in self.shards:
            group, offset, _ = wrapper.grad_position[wrapper.get_param_id(shard.parameter)]
            master = wrapper.fp32_partitioned_groups_flat[group]
            moments.append(moment_of(self.optimizer, master, offset, len(shard)))
        return moments


def _piece(parameter: Any) -> Any:
    return parameter.ds_tensor


_BY_WRAPPER: dict[type, Any] = {
    FP16_Optimizer: _Replicated,
    FP16_UnfusedOptimizer: _Replicated,
    DeepSpeedZeroOptimizer: _Zero12,
    BF16_Optimizer: _Zero1Bf16,
    DeepSpeedZeroOptimizer_Stage3: _Zero3,
}
