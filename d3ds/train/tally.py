"""Adding up one step's loss and tokens, its gradient norm, and its loss by source."""

from collections import defaultdict
from typing import Any

import numpy as np
import torch

from d3ds.data.samples.corpus import Corpus
from d3ds.integrations.recording import RecordedStep
from d3ds.loading.batches import MicroBatch


class Tally:
    """One step's losses on this rank. They stay on the device, so no micro-batch waits for one."""

    def __init__(self) -> None:
        self._losses: list[torch.Tensor] = []
        self._targets = 0
        self.skipped: str | None = None
        """Why the step made no update."""

    def add(self, loss: torch.Tensor, part: MicroBatch) -> None:
        self._losses.append(loss.detach())
        self._targets += part.count

    def sums(self) -> tuple[float, int]:
        """Of the losses, and of the targets."""
        return sum(torch.stack(self._losses).tolist()), self._targets


def unreported_norm(engine: Any) -> torch.Tensor | None:
    """Before a step: the gradient norm in fp32 without ZeRO, the one that DeepSpeed discards."""
    if engine.optimizer is not engine.basic_optimizer or engine.torch_autocast_z0_gradscaler:
        return None
    gradients = [p.grad for p in engine.module.parameters() if p.grad is not None]
    return torch.nn.utils.get_total_norm(gradients)


def source_losses(corpus: Corpus, step: RecordedStep) -> dict[str, float]:
    """The mean over each source's tokens. A source that the step did not draw has none."""
    if len(corpus.parts) == 1:
        return {}
    parts = corpus.parts_of(step.ids)
    sums = np.bincount(parts, np.where(step.targets > 0, step.losses, 0) * step.targets)
    targets = np.bincount(parts, step.targets)
    by_name: dict[str, np.ndarray] = defaultdict(lambda: np.zeros(2))
    for number in np.flatnonzero(targets):
        by_name[corpus.parts[number].name] += sums[number], targets[number]
    return {name: float(loss / count) for name, (loss, count) in by_name.items()}
