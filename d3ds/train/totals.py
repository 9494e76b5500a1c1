"""Adding up one step's loss and tokens, its gradient norm, and its loss by source."""

from collections import defaultdict
from typing import Any

import numpy as np
import torch

from d3ds.data.samples.corpus import Corpus
from d3ds.integrations.recording import RecordedStep
from d3ds.loading.batches import MicroBatch


class StepTotals:
    """One step's losses on this rank. They stay on the device, so no micro-batch synchronises."""

    def __init__(self) -> None:
        self._losses: list[torch.Tensor] = []
        self._targets = 0
        self.skipped: str | None = None
        """The reason why the step made no update, or None if it made one."""

    def add(self, loss: torch.Tensor, part: MicroBatch) -> None:
        self._losses.append(loss.detach())
        self._targets += part.count

    def sums(self) -> tuple[float, int]:
        """Return the summed loss and the number of target tokens."""
        return sum(torch.stack(self._losses).tolist()), self._targets


def unreported_norm(engine: Any) -> torch.Tensor | None:
    """Return the gradient norm in fp32 without ZeRO, before `step` discards it."""
    if engine.optimizer is not engine.basic_optimizer or engine.torch_autocast_z0_gradscaler:
        return None
    gradients = [p.grad for p in engine.module.parameters() if p.grad is not None]
    return torch.nn.utils.get_total_norm(gradients)


def source_losses(corpus: Corpus, step: RecordedStep) -> dict[str, float]:
    """Return the mean token loss of each source that the step drew from."""
    if len(corpus.parts) == 1:
        return {}
    parts = corpus.parts_of(step.ids)
    sums = np.bincount(parts, np.where(step.targets > 0, step.losses, 0) * step.targets)
    targets = np.bincount(parts, step.targets)
    by_name: dict[str, np.ndarray] = defaultdict(lambda: np.zeros(2))
    for number in np.flatnonzero(targets):
        by_name[corpus.parts[number].name] += sums[number], targets[number]
    return {name: float(loss / count) for name, (loss, count) in by_name.items()}
