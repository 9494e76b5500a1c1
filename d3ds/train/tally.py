"""Adding up one step's loss and tokens, and on request its loss by source."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from d3ds.data.corpus import Corpus
from d3ds.data.samples import IGNORED, count_targets
from d3ds.scheduler.batches import MicroBatch


class Tally:
    def __init__(self, corpus: Corpus, by_source: bool) -> None:
        self._corpus = corpus
        self._by_source = by_source and len(corpus.parts) > 1
        self.sums = np.zeros((1 + self._by_source * len(corpus.parts), 2))
        """This rank's loss and targets: of the step, and then summed over each source's tokens."""

    def add(self, loss: torch.Tensor, part: MicroBatch) -> None:
        self.sums[0] += (float(loss.detach()), count_targets(part.inputs))

    @contextmanager
    def watching(self, model: torch.nn.Module, part: MicroBatch) -> Iterator[None]:
        """Takes the logits of training's own pass, so it needs no other."""

        def read(module: Any, inputs: Any, output: Any) -> None:
            if torch.is_grad_enabled():  # an objective may look at other micro-batches first
                self._add_samples(output.logits.detach(), part)

        if not self._by_source:
            yield
            return
        with model.register_forward_hook(read):
            yield

    def _add_samples(self, logits: torch.Tensor, part: MicroBatch) -> None:
        labels = part.inputs["labels"][:, 1:]
        losses = [  # row by row, as the logits of a whole micro-batch are large
            torch.nn.functional.cross_entropy(row[:-1].float(), targets, reduction="sum")
            for row, targets in zip(logits, labels, strict=True)
        ]
        found = torch.stack([torch.stack(losses), (labels != IGNORED).sum(dim=1)], dim=1)
        rows = [1 + self._corpus.part_of(index) for index in part.ids.tolist()]
        np.add.at(self.sums, rows, found.cpu().numpy())

    def source_losses(self, sums: np.ndarray) -> dict[str, float]:
        """From the `sums` of all ranks. A source that the step did not draw has none."""
        by_name: dict[str, Any] = {}
        for part, row in zip(self._corpus.parts, sums[1:], strict=False):
            by_name[part.name] = by_name.get(part.name, 0) + row
        return {name: loss / targets for name, (loss, targets) in by_name.items() if targets}
