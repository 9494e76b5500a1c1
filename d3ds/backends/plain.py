"""Backends for plain PyTorch, in one process or under DistributedDataParallel.

A probe runs on aliases of the parameters, which share their memory and nothing else. So it never
touches `.grad`, DDP's reducer or any other hook.
"""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from d3ds.backends.base import (
    LARGEST_PROBE_SCALE,
    GradientAccess,
    LossFn,
    check_contiguous,
    moment_of,
    unsupported,
)
from d3ds.backends.loop import LoopBackend
from d3ds.backends.ownership import bit_sum
from d3ds.backends.ranks import from_all_ranks, world_size
from d3ds.backends.shards import Group, ParamShard, Replicas, whole_sizes
from d3ds.errors import D3dsError


class TorchLoop(LoopBackend):
    """Runs forward passes through any torch module, however it is wrapped or sharded."""

    def __init__(
        self,
        model: Any,
        optimizer: Any,
        batch_size: int,
        micro_batch_size: int | None,
        data_group: Group = None,
    ) -> None:
        self._wrappers: list[DistributedDataParallel] = []
        while isinstance(model, DistributedDataParallel) or hasattr(model, "_orig_mod"):
            if hasattr(model, "_orig_mod"):  # compiled
                model = model._orig_mod
            else:
                self._wrappers.append(model)
                model = model.module
        self.model = self.module = model
        self._class_names = {kind.__name__ for m in model.modules() for kind in type(m).__mro__}
        self._class_names |= {type(parameter).__name__ for parameter in model.parameters()}
        self.data_group = data_group or self._find_data_group()
        super().__init__(optimizer, batch_size, micro_batch_size)
        # FSDP may keep its shards on the host, and compute elsewhere.
        devices = (group.device for group in fsdp_groups(model))
        device = next(devices, None) or getattr(model, "compute_device", None)
        self.device = device or next(model.parameters()).device

    def _find_data_group(self) -> Group:
        for wrapper in self._wrappers:
            if dist.get_world_size(wrapper.process_group) != world_size():
                return wrapper.process_group
        groups = fsdp_groups(self.module)
        data_ranks = max((group.mesh_info.mesh.size() for group in groups), default=1)
        if "DTensor" in self._class_names and data_ranks != world_size():
            raise D3dsError(
                "attach: the model is split over ranks that must read the same samples. Give "
                "data_group, the process group among which a batch is divided."
            )
        return None

    @contextmanager
    def probing(self) -> Iterator[None]:
        try:
            yield
        finally:
            self._reshard()

    def _reshard(self) -> None:
        """Have FSDP2 drop its gathered weights, and stop waiting for a backward pass."""
        for module in fsdp_modules(self.module):
            if module._get_fsdp_state()._is_root and hasattr(module, "reset_iter_state"):
                module.reset_iter_state()
            module.reshard()

    def _optimized(self) -> list[tuple[str, torch.nn.Parameter]]:
        held = {id(p) for group in self.optimizer.param_groups for p in group["params"]}
        named = self.module.named_parameters()
        if optimized := [(name, p) for name, p in named if p.requires_grad and id(p) in held]:
            return optimized
        raise D3dsError("attach: the optimizer holds none of the model's trainable parameters")


def fsdp_modules(model: torch.nn.Module) -> list[Any]:
    """Return the modules that `fully_shard` was applied to."""
    return [module for module in model.modules() if hasattr(module, "_get_fsdp_state")]


def fsdp_groups(model: torch.nn.Module) -> list[Any]:
    """Return FSDP2's parameter groups. In older releases of torch, a module has at most one."""
    states = dict.fromkeys(module._get_fsdp_state() for module in fsdp_modules(model))
    by_state = (getattr(s, "_fsdp_param_groups", None) or [s._fsdp_param_group] for s in states)
    return [group for groups in by_state for group in groups if group is not None]


def check_same_weights(held: list[ParamShard]) -> None:
    """Refuse ranks whose weights differ, since a probe would leave them with a mix of both."""
    if len(set(from_all_ranks(bit_sum(shard.of(shard.parameter.data) for shard in held)))) > 1:
        raise D3dsError("the ranks hold different weights; use DistributedDataParallel")


class TorchGradients(TorchLoop, GradientAccess):
    """The base of the backends whose optimizer holds the model's own parameters."""

    # The loss may run in fp16. Otherwise a scale that is a power of two changes nothing.
    gradient_scale = LARGEST_PROBE_SCALE

    def second_moments(self) -> list[torch.Tensor]:
        return [moment_of(self.optimizer, s.parameter, s.start, len(s)) for s in self.shards]


class TorchBackend(TorchGradients):
    """Reads the gradients of a module that every rank holds whole."""

    def __init__(self, model: Any, optimizer: Any, *sizes_and_group: Any) -> None:
        super().__init__(model, optimizer, *sizes_and_group)
        self._check()
        self._held = [ParamShard(name, p, 0, p.numel()) for name, p in self._optimized()]
        if len({shard.parameter.device for shard in self._held}) > 1:
            raise unsupported("a model that is spread over several devices in one process")
        self.device, self.sizes = self._held[0].parameter.device, whole_sizes(self._held)
        self._replicas = Replicas(self._held, None)
        self.shards = self._replicas.shards
        self._aliases: dict[int, torch.nn.Parameter] = {}

    def _check(self) -> None:
        if "FullyShardedDataParallel" in self._class_names:
            raise unsupported("FSDP1 (FullyShardedDataParallel); use fully_shard")
        if "DTensor" in self._class_names:
            raise unsupported("DTensor, except from fully_shard")
        if "DataParallel" in self._class_names:
            raise unsupported("torch.nn.DataParallel; start one process for each GPU")
        if "ZeroRedundancyOptimizer" in self.optimizer_name:
            raise unsupported("torch's ZeroRedundancyOptimizer; ZeRO-1 shards as it does")
        if self.copies > 1:
            raise unsupported("data parallelism over a part of the ranks")
        check_contiguous(self.module)

    def publish_weights(self, as_before: bool = False) -> None:
        self._replicas.publish()

    @contextmanager
    def probing(self) -> Iterator[None]:
        check_same_weights(self._held)
        wanted = {id(shard.parameter) for shard in self._held}
        slots = [
            (module._parameters, name, parameter)
            for module in self.module.modules()
            for name, parameter in module._parameters.items()
            if parameter is not None and parameter.requires_grad
        ]
        self._aliases = {id(p): torch.nn.Parameter(p.data, id(p) in wanted) for _, _, p in slots}
        try:
            for holder, name, parameter in slots:
                holder[name] = self._aliases[id(parameter)]
                vars(holder[name]).update(vars(parameter))
            with ExitStack() as stack:
                for wrapper in self._wrappers:  # a loss function may call the wrapper itself
                    stack.enter_context(wrapper.no_sync())
                yield
        finally:
            for holder, name, parameter in slots:
                holder[name] = parameter
            self._aliases = {}

    def backward(self, loss_fn: LossFn, inputs: Iterable[Any], weights: Sequence[float]) -> None:
        for part, weight in zip(inputs, weights, strict=True):
            (loss_fn(self.model, part) * (weight * self.gradient_scale / world_size())).backward()
        aliases = [self._aliases[id(shard.parameter)] for shard in self._held]
        for alias in aliases:
            alias.grad = torch.zeros_like(alias) if alias.grad is None else alias.grad.to_dense()
        if world_size() > 1:
            for work in [dist.all_reduce(alias.grad, async_op=True) for alias in aliases]:
                work.wait()

    def gradients(self) -> list[torch.Tensor]:
        aliases: Any = self._aliases
        return [shard.of(aliases[id(shard.parameter)].grad) for shard in self.shards]

    def clear_gradients(self) -> None:
        for alias in self._aliases.values():
            alias.grad = None
