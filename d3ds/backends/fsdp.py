"""The backend for PyTorch's FSDP2 (`fully_shard`), on a plain or a hybrid mesh.

A probe goes through FSDP's own passes, which leave each rank its shard of the gradient in `.grad`.
The loop's gradients, hooks and accumulation flags are set aside meanwhile. On a hybrid mesh several
ranks hold the same shard, and each of them owns a part of it.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor, Shard

from d3ds.backends.base import LossFn, patched, unsupported
from d3ds.backends.plain import TorchGradients, check_same_weights, fsdp_groups, fsdp_modules
from d3ds.backends.ranks import world_size
from d3ds.backends.shards import (
    ColumnBlocks,
    Group,
    ParamShard,
    Replicas,
    local,
    unwrapped,
    whole_sizes,
)

_REDUCE_EVERY_PASS = {
    "reduce_grads": True,
    "all_reduce_grads": True,
    "reshard_after_backward": True,
    "gradient_divide_factor": None,  # the mean over the ranks, though the loop may take the sum
}


class FsdpBackend(TorchGradients):
    """Reads a module under `fully_shard`. Parameters that FSDP ignores count as replicated."""

    def __init__(self, *loop: Any) -> None:
        super().__init__(*loop)
        self._reshard()  # after a forward pass, the module may show its gathered parameters
        self._groups = fsdp_groups(self.module)
        self._managed = {id(_parameter_of(p)): p for g in self._groups for p in g.fsdp_params}
        self._check()
        by_group: dict[Group, list[ParamShard]] = {}
        self._whole, self._unreplicated = [], []
        for name, parameter in self._optimized():
            size = local(parameter).numel()
            held = ParamShard(unwrapped(name), parameter, 0, size, _cut_of(parameter))
            if not isinstance(parameter, DTensor):
                self._whole.append(held)
            elif (group := self._replica_group(parameter)) is None:
                self._unreplicated.append(held)
            else:
                by_group.setdefault(group, []).append(held)
        by_group[None] = self._whole
        self._replicas = [Replicas(held, group) for group, held in by_group.items()]
        self.sizes = whole_sizes(sum(by_group.values(), self._unreplicated))
        self.shards = [held for held in self._unreplicated if len(held)]
        self.shards += [shard for replicas in self._replicas for shard in replicas.shards]

    def _check(self) -> None:
        if self.copies > 1 or any(g.mesh_info.mesh.size() != world_size() for g in self._groups):
            raise unsupported("FSDP2 with tensor, pipeline or expert parallelism")
        for name in _REDUCE_EVERY_PASS:  # setting one that torch has renamed would do nothing
            if not all(hasattr(group, name) for group in self._groups):
                raise unsupported(f"the FSDP2 of torch {torch.__version__}, which has no {name}")
        if self._wrappers:
            raise unsupported("FSDP2 inside DistributedDataParallel")
        for name, parameter in self._optimized():
            managed = self._managed.get(id(parameter))
            if isinstance(parameter, DTensor) and (managed is None or managed.is_dtensor):
                raise unsupported(f"FSDP2 with a DTensor of your own, such as {name}")
            if type(local(parameter.data)) is not torch.Tensor:
                raise unsupported(f"FSDP2 with quantized trainable weights, such as {name}")

    def _replica_group(self, parameter: DTensor) -> Group:
        """Return the group of ranks that hold the same shard, or None if no other rank does."""
        for axis, placement in enumerate(parameter.placements):
            if placement.is_replicate() and parameter.device_mesh.size(axis) > 1:
                if local(parameter).device.type != self.device.type:
                    raise unsupported("FSDP2 with CPU offload on a hybrid mesh")
                return parameter.device_mesh.get_group(axis)
        return None

    @property
    def between_steps(self) -> bool:
        """With gradient sync off, FSDP holds gradients where a probe would add its own."""
        return all(group._partial_reduce_output is None for group in self._groups) and all(
            p.unsharded_accumulated_grad is None
            and getattr(getattr(p, "_unsharded_param", None), "grad", None) is None
            for p in self._managed.values()
        )

    def dtype_of(self, parameter: torch.Tensor) -> torch.dtype:
        managed = self._managed.get(id(parameter))
        return (managed and managed.mp_policy.param_dtype) or parameter.dtype

    def weights(self) -> list[torch.Tensor]:
        if any(p.offload_to_cpu for p in self._managed.values()):
            # The host must not write what the device has yet to fetch.
            torch.get_device_module(self.device).synchronize()
        return super().weights()

    def publish_weights(self, as_before: bool = False) -> None:
        for replicas in self._replicas:
            replicas.publish()
        self._reshard()

    @contextmanager
    def probing(self) -> Iterator[None]:
        check_same_weights(self._whole)
        self._reshard()
        self._trainable = [p for p in self.module.parameters() if p.requires_grad]
        with ExitStack() as stack:
            for module in fsdp_modules(self.module):
                context = module._get_fsdp_state()._state_ctx
                context.post_optim_event = None  # or a pass would not wait for moved weights
                stack.enter_context(patched(context, is_last_backward=True))
            for group in self._groups:
                stack.enter_context(patched(group, **_REDUCE_EVERY_PASS))
            for parameter in self._trainable:
                stack.enter_context(_gradient_set_aside(parameter))
            stack.callback(self._drop_unreduced_gradients)
            with super().probing():
                yield

    def backward(self, loss_fn: LossFn, inputs: Iterable[Any], weights: Sequence[float]) -> None:
        for part, weight in zip(inputs, weights, strict=True):
            (loss_fn(self.model, part) * (weight * self.gradient_scale)).backward()
        for held in self._whole:
            gradient = held.parameter.grad = _gradient_of(held.parameter)
            dist.all_reduce(gradient.div_(world_size()))

    def gradients(self) -> list[torch.Tensor]:
        return [shard.of(_gradient_of(shard.parameter)) for shard in self.shards]

    def clear_gradients(self) -> None:
        for parameter in self._trainable:
            parameter.grad = None

    def _drop_unreduced_gradients(self) -> None:
        """Drop the gradients that an error in the middle of a backward pass leaves behind."""
        for managed in self._managed.values():
            managed.unsharded_accumulated_grad = None
            if hasattr(managed, "_unsharded_param"):
                managed._unsharded_param.grad = None


def _parameter_of(managed: Any) -> torch.Tensor:
    """Ask the module, since loading weights may replace a parameter before FSDP notices."""
    return getattr(managed._module_info.module, managed._module_info.param_name)


def _cut_of(parameter: torch.Tensor) -> ColumnBlocks | None:
    """FSDP cuts one dimension as `torch.chunk` does, so the last pieces are short or empty."""
    if not isinstance(parameter, DTensor):
        return None
    for axis, placement in enumerate(parameter.placements):
        if isinstance(placement, Shard):
            mesh, shape, dim = parameter.device_mesh, parameter.shape, placement.dim
            first = mesh.get_local_rank(axis) * -(-shape[dim] // mesh.size(axis))
            inner = math.prod(shape[dim + 1 :])
            columns = (first * inner, local(parameter).shape[dim] * inner)
            return ColumnBlocks(math.prod(shape[:dim]), shape[dim] * inner, (columns,))
    return None


def _gradient_of(parameter: torch.Tensor) -> torch.Tensor:
    """Return this rank's gradient shard, or zeros if the loss does not use the parameter."""
    if parameter.grad is None:
        return torch.zeros_like(local(parameter))
    return local(parameter.grad).to_dense()


@contextmanager
def _gradient_set_aside(parameter: Any) -> Iterator[None]:
    """Hide a parameter's gradient and its hooks, which may step an optimizer during backward."""
    gradient, hooks = parameter.grad, parameter._post_accumulate_grad_hooks or {}
    kept = dict(hooks)
    parameter.grad = None
    hooks.clear()
    try:
        yield
    finally:
        parameter.grad = gradient
        hooks.update(kept)
