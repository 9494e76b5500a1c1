"""What the scheduler needs from a training engine."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from types import MappingProxyType
from typing import Any

import torch

from d3ds.backends.context import Context
from d3ds.backends.optimizers import Optimizers
from d3ds.backends.ranks import world_size
from d3ds.backends.shards import Group, ParamShard, local, rank_and_size
from d3ds.errors import D3dsError
from d3ds.window import Measurement

LossFn = Callable[[Any, Any], torch.Tensor]

# Training keeps its loss scale near overflow and skips the steps that overflow. One overflow
# would spoil a whole window's probe, so probes stay well below.
LARGEST_PROBE_SCALE = 1024.0


class Unsupported(D3dsError):
    """An engine whose gradients d3ds would read wrongly."""


def unsupported(feature: str) -> Unsupported:
    return Unsupported(f"d3ds does not support {feature}")


class Backend(ABC):
    """What any training loop knows: its ranks, batch sizes and steps, and how to run forward."""

    model: Any
    """What a loss function calls."""
    module: torch.nn.Module
    device: torch.device
    sizes: Mapping[str, int] = MappingProxyType({})
    """The elements of each trainable parameter of the unsplit model, where they are known."""
    data_group: Group = None
    """The ranks among which a batch is divided."""
    context = Context()
    """The ranks that share each of this rank's rows."""
    needs_even_parts = False
    """Whether all micro-batches of a pass, on all ranks, must have one size."""
    needs_whole_steps = False
    """Whether the engine takes a step's micro-batches in one call."""
    counts_skipped_steps = False
    """Whether `steps_taken` includes those that an overflow made the optimizer skip."""
    why_no_gradients = ""
    """Why d3ds cannot read this engine's gradients. It is empty for a `GradientAccess`."""

    @property
    def data_ranks(self) -> int:
        return rank_and_size(self.data_group)[1]

    @property
    def copies(self) -> int:
        """How many ranks read the same samples."""
        return world_size() // self.data_ranks

    @property
    @abstractmethod
    def micro_batch_size(self) -> int: ...

    @property
    @abstractmethod
    def batch_size(self) -> int:
        """Samples per optimizer step, over all ranks."""

    @property
    @abstractmethod
    def optimizer(self) -> torch.optim.Optimizer | Optimizers:
        """The optimizer inside any wrapper."""

    @property
    def optimizer_name(self) -> str:
        optimizer = self.optimizer
        return optimizer.name if isinstance(optimizer, Optimizers) else type(optimizer).__name__

    @property
    @abstractmethod
    def steps_taken(self) -> int: ...

    @property
    def between_steps(self) -> bool:
        """Whether no gradient is half accumulated, as far as can be told."""
        return True

    def set_batch_size(self, batch_size: int, micro_batch_size: int) -> None:
        """Change the batch between two optimizer steps."""
        raise unsupported("a batch size that changes, on this engine")

    def set_passes(self, passes: int | None) -> None:  # noqa: B027
        """Tell an engine that counts micro-batches how many the next step has. None: as usual."""

    def why_not_measured(self, measurement: Measurement) -> str:
        """Empty where it can be."""
        if measurement.needs_gradients and self.why_no_gradients:
            return f"{self.why_no_gradients}. Policies that need no gradients do work."
        return ""

    def dtype_of(self, parameter: torch.Tensor) -> torch.dtype:
        """Return the type that the model computes with, to which FSDP may cast for each pass."""
        return parameter.dtype

    def weights(self) -> list[torch.Tensor]:
        """This rank's pieces of the trainable weights, however they are sharded."""
        pieces = (getattr(p, "ds_tensor", p) for p in self.module.parameters() if p.requires_grad)
        return [local(piece).detach().reshape(-1) for piece in pieces]

    def probing(self) -> AbstractContextManager[None]:
        """Put back whatever the engine counts or keeps during passes made inside."""
        return nullcontext()

    def keep_weights_gathered(self) -> AbstractContextManager[None]:
        """A promise that no weight changes inside, so that passes may share work."""
        return nullcontext()

    def recomputes(self, module: torch.nn.Module) -> bool:
        """Whether this module saves memory by recomputing activations, in training mode only."""
        return getattr(module, "gradient_checkpointing", False) is True

    def losses(self, loss_fn: LossFn, inputs: Iterable[Any], count: int) -> torch.Tensor:
        """Return the loss of each of `count` micro-batches, equal on ranks that read the same."""
        return torch.stack([loss_fn(self.model, part).reshape(()) for part in inputs])

    def monitor(self, figures: Mapping[str, float]) -> None:  # noqa: B027
        """Write to the engine's own loggers, if it has any, at its current step."""


class GradientAccess(Backend):
    """A backend that also knows where this rank's piece of each gradient lies in the whole.

    Every list of tensors here follows `shards`, and holds flat views, not copies.
    """

    shards: list[ParamShard]
    """The parameter slices that this rank owns."""

    def weights(self) -> list[torch.Tensor]:
        """Return the weights that the model computes with, not the optimizer's master copy."""
        return [shard.of(shard.parameter.data) for shard in self.shards]

    @abstractmethod
    def publish_weights(self, as_before: bool = False) -> None:
        """Make what each rank wrote into `weights()` take effect on all ranks.

        `as_before` says that they are what they were before the first such call.
        """

    @abstractmethod
    def backward(self, loss_fn: LossFn, inputs: Iterable[Any], weights: Sequence[float]) -> None:
        """Then `gradients()` is that of the weighted sum of losses, averaged over `data_group`."""

    @abstractmethod
    def gradients(self) -> list[torch.Tensor]:
        """Return the gradient times `gradient_scale`."""

    @property
    def gradient_scale(self) -> float:
        return 1.0

    @abstractmethod
    def clear_gradients(self) -> None: ...

    @abstractmethod
    def second_moments(self) -> list[torch.Tensor]:
        """Adam's second moment; zeros where the optimizer has none (yet)."""


def moment_of(
    optimizer: torch.optim.Optimizer | Optimizers, master: torch.Tensor, offset: int, length: int
) -> torch.Tensor:
    """Part of the second moment that hangs on one of the optimizer's own tensors."""
    moment = optimizer.state.get(master, {}).get("exp_avg_sq")
    if moment is None:
        return torch.zeros(1, device=local(master).device).expand(length)
    return local(moment).reshape(-1)[offset : offset + length]


def check_contiguous(module: torch.nn.Module) -> None:
    for name, parameter in module.named_parameters():
        if parameter.requires_grad and not parameter.is_contiguous():
            raise unsupported(f"parameters that are not contiguous in memory, such as {name}")


@contextmanager
def patched(owner: Any, **attributes: Any) -> Iterator[None]:
    """Set attributes for a while, past the rules that a torch module has for its children."""
    own = vars(owner)
    before = {name: own[name] for name in attributes if name in own}
    own.update(attributes)
    try:
        yield
    finally:
        for name in attributes:
            own.pop(name, None)
        own.update(before)
