"""What the scheduler needs from a training engine."""

from abc import ABC, abstractmethod
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch


@dataclass(frozen=True, eq=False)
class Shard:
    """Elements `start` to `stop` of a flattened parameter, which this rank alone owns."""

    name: str
    parameter: torch.nn.Parameter
    start: int
    stop: int

    def __len__(self) -> int:
        return self.stop - self.start

    def of(self, whole: torch.Tensor) -> torch.Tensor:
        return whole.reshape(-1)[self.start : self.stop]


class Backend(ABC):
    """Every list of tensors here follows `shards`, and holds flat views, not copies."""

    model: Any
    """What a loss function calls."""
    module: torch.nn.Module
    device: torch.device
    sizes: dict[str, int]
    """The elements of each trainable parameter, by name. Tied weights count once."""
    shards: list[Shard]

    @property
    @abstractmethod
    def micro_batch_size(self) -> int: ...

    @property
    @abstractmethod
    def batch_size(self) -> int:
        """Samples per optimizer step, over all ranks."""

    @property
    @abstractmethod
    def optimizer(self) -> torch.optim.Optimizer:
        """The optimizer inside any wrapper."""

    @property
    @abstractmethod
    def steps_taken(self) -> int: ...

    @property
    @abstractmethod
    def between_steps(self) -> bool:
        """Whether no gradient is half accumulated."""

    @abstractmethod
    def weights(self) -> list[torch.Tensor]:
        """The weights that the model computes with, not the optimizer's master copy."""

    @abstractmethod
    def publish_weights(self) -> None:
        """Make what each rank wrote into `weights()` take effect on all ranks."""

    @abstractmethod
    def probing(self) -> AbstractContextManager[None]:
        """Put back whatever the engine counts or keeps during passes made inside."""

    def weights_at_rest(self) -> AbstractContextManager[None]:
        """A promise that no weight changes inside, so that passes may share work."""
        return nullcontext()

    @abstractmethod
    def backward(self, loss: torch.Tensor, last: bool) -> None:
        """Add one micro-batch. After the last, `gradients()` holds the sum's mean over ranks."""

    @abstractmethod
    def gradients(self) -> list[torch.Tensor]:
        """The gradient times `gradient_scale`."""

    @property
    def gradient_scale(self) -> float:
        return 1.0

    @abstractmethod
    def clear_gradients(self) -> None: ...

    @abstractmethod
    def second_moments(self) -> list[torch.Tensor]:
        """Adam's second moment; zeros where the optimizer has none (yet)."""
