"""Backends for Megatron-Core, which keeps gradients in its DistributedDataParallel's buffers."""

import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from megatron.core.distributed import DistributedDataParallel, finalize_model_grads
from megatron.core.transformer.attention import Attention
from megatron.core.transformer.module import Float16Module
from megatron.core.transformer.transformer_block import TransformerBlock

from d3ds.backends.base import (
    LARGEST_PROBE_SCALE,
    GradientAccess,
    LossFn,
    check_contiguous,
    moment_of,
    patched,
    unsupported,
)
from d3ds.backends.loop import LoopBackend
from d3ds.backends.shards import (
    ColumnBlocks,
    ModelParallelCopies,
    ParamShard,
    Replicas,
    rank_and_size,
    whole_sizes,
)
from d3ds.errors import D3dsError
from d3ds.window import Measurement


class MegatronLoop(LoopBackend):
    """Runs forward passes through Megatron's DistributedDataParallel."""

    def __init__(
        self, model: Any, optimizer: Any, batch_size: int, micro_batch_size: int | None
    ) -> None:
        if not isinstance(model, DistributedDataParallel):
            kind = type(model).__name__
            raise D3dsError(f"attach needs Megatron's DistributedDataParallel, not a bare {kind}")
        self._chained = getattr(optimizer, "chained_optimizers", [optimizer])
        self._wrapper, self.data_group = self._chained[-1], model.dp_group
        inner = getattr(self._wrapper, "optimizer", self._wrapper)
        super().__init__(inner, batch_size, micro_batch_size)
        self.model = model
        self.module = (
            model.module.module if isinstance(model.module, Float16Module) else model.module
        )
        self.device = next(self.module.parameters()).device

    def why_not_measured(self, measurement: Measurement) -> str:
        if self.model.config.pipeline_model_parallel_size > 1:
            return "d3ds cannot pass a batch through Megatron's pipeline by itself"
        return super().why_not_measured(measurement)

    def recomputes(self, module: torch.nn.Module) -> bool:
        return isinstance(module, TransformerBlock | Attention)  # neither has a dropout of its own


class MegatronBackend(MegatronLoop, GradientAccess):
    """Reads the gradient buffers, under tensor parallelism and the distributed optimizer."""

    def __init__(self, model: Any, *optimizer_and_sizes: Any) -> None:
        super().__init__(model, *optimizer_and_sizes)
        _check(model)
        if len(self._chained) > 1:
            raise unsupported("several chained Megatron optimizers")
        check_contiguous(self.module)
        self._is_distributed = model.ddp_config.use_distributed_optimizer
        held = [
            ParamShard(name, parameter, 0, parameter.numel(), _cut_of(parameter, model.tp_group))
            for name, parameter in self.module.named_parameters()
            if parameter.requires_grad
        ]
        self.sizes = whole_sizes(held)
        # The first tensor-parallel rank owns the parameters that all of them hold.
        self._unsplit = [shard.parameter for shard in held if shard.cut is None]
        self._copies = ModelParallelCopies()
        counted = [s for s in held if s.cut is not None or rank_and_size(model.tp_group)[0] == 0]
        self._replicas = Replicas(counted, self.data_group)
        self.shards = self._scattered(counted) if self._is_distributed else self._replicas.shards

    def _scattered(self, held: list[ParamShard]) -> list[ParamShard]:
        """Return this rank's shards. A bucket is scattered in equal pieces across parameters."""
        rank, size = rank_and_size(self.data_group)
        shards = []
        for whole in held:
            parameter: Any = whole.parameter
            bucket = (
                self.model.param_to_bucket_group[parameter].param_to_bucket[parameter].grad_data
            )
            length = bucket.numel() // size
            start = rank * length - (parameter.main_grad.storage_offset() - bucket.storage_offset())
            shards += whole.narrowed(start, start + length)
        return shards

    @property
    def gradient_scale(self) -> float:
        if not self.model.config.fp16:
            return 1.0
        scale = getattr(self._wrapper, "get_loss_scale", lambda: LARGEST_PROBE_SCALE)()
        return min(float(scale), LARGEST_PROBE_SCALE)

    def publish_weights(self, as_before: bool = False) -> None:
        if self._is_distributed:
            self.model.start_param_sync(force_sync=True)
        else:
            self._replicas.publish()
        self._copies.update([(p.data, self.model.tp_group) for p in self._unsplit], as_before)

    @contextmanager
    def probing(self) -> Iterator[None]:
        """Turn off Megatron's checks: a probe that is not finite must not end the run."""
        unchecked = {"check_for_nan_in_grad": False, "check_for_large_grads": False}
        with patched(self.model.config, timers=None), patched(self.model.ddp_config, **unchecked):
            try:
                yield
            finally:
                self.clear_gradients()

    def backward(self, loss_fn: LossFn, inputs: Iterable[Any], weights: Sequence[float]) -> None:
        is_summed = self.model.config.calculate_per_token_loss
        scale = self.gradient_scale / (self.data_ranks if is_summed else 1)
        for number, (part, weight) in enumerate(zip(inputs, weights, strict=True), 1):
            with nullcontext() if number == len(weights) else self.model.no_sync():
                (loss_fn(self.model, part) * (weight * scale)).backward()
        finalize_model_grads([self.model])

    def gradients(self) -> list[torch.Tensor]:
        return [shard.of(vars(shard.parameter)["main_grad"]) for shard in self.shards]

    def clear_gradients(self) -> None:
        self.model.zero_grad_buffer()
        # After a step in fp32, `.grad` is the buffer itself, and a pass would count twice.
        self.module.zero_grad(set_to_none=True)

    def second_moments(self) -> list[torch.Tensor]:
        return [moment_of(self.optimizer, *self._master(s), len(s)) for s in self.shards]

    def _master(self, shard: ParamShard) -> tuple[torch.Tensor, int]:
        """Return the optimizer's master tensor, and the shard's offset in it."""
        indices = getattr(self._wrapper, "model_param_group_index_map", None)
        if indices is None:
            return getattr(shard.parameter, "main_param", shard.parameter), shard.start
        group, index = indices[shard.parameter]
        return self.optimizer.param_groups[group]["params"][index], 0


def _cut_of(parameter: Any, group: Any) -> ColumnBlocks | None:
    """With a stride of 2, as in a gated MLP, a rank holds its share of each half."""
    rank, size = rank_and_size(group)
    if size == 1 or not getattr(parameter, "tensor_model_parallel", False):
        return None
    rows, stride = math.prod(parameter.shape[: parameter.partition_dim]), parameter.partition_stride
    block = parameter.numel() // rows // stride
    columns = tuple(((part * size + rank) * block, block) for part in range(stride))
    return ColumnBlocks(rows, block * stride * size, columns)


def _check(model: Any) -> None:
    config = model.config
    refused = {
        "pipeline parallelism": config.pipeline_model_parallel_size > 1,
        "context parallelism": (
            config.context_parallel_size > 1 or getattr(config, "dynamic_context_parallel", False)
        ),
        "tensor_parallel_num_weight_shards": getattr(config, "gtp_weight_remat_size", 1) > 1,
        "mixture-of-experts layers": config.num_moe_experts,
        "multi-token prediction": config.mtp_num_layers,
        "fp8 and fp4": config.fp8 or config.fp4,
        "CUDA graphs": config.cuda_graph_impl != "none",
        "several instances of the distributed optimizer": (
            model.ddp_config.num_distributed_optimizer_instances > 1
        ),
    }
    for feature, is_used in refused.items():
        if is_used:
            raise unsupported(f"Megatron's {feature}")
