"""Adding up one step's loss and tokens, and on request its loss by source."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from d3ds.data.corpus import Corpus
from d3ds.data.samples import IGNORED
from d3ds.loading.batches import MicroBatch


class Tally:
    """One step's losses on this rank. They stay on the device, so no micro-batch waits for one."""

    def __init__(self, corpus: Corpus, by_source: bool) -> None:
        self._corpus = corpus
        self._by_source = by_source and len(corpus.parts) > 1
        self._losses: list[torch.Tensor] = []
        self._targets = 0
        self._samples: list[torch.Tensor] = []  # each one's summed loss, and its targets
        self._sample_ids: list[int] = []

    def add(self, loss: torch.Tensor, part: MicroBatch) -> None:
        self._losses.append(loss.detach())
        self._targets += part.count

    def sums(self) -> np.ndarray:
        """Rows of (loss, targets): the step's, and then the sums over each source's tokens."""
        sums = np.zeros((1 + len(self._corpus.parts) if self._by_source else 1, 2))
        sums[0] = sum(torch.stack(self._losses).tolist()), self._targets
        if self._by_source:
            rows = [1 + self._corpus.part_of(index) for index in self._sample_ids]
            np.add.at(sums, rows, torch.cat(self._samples).cpu().numpy())
        return sums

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
            torch.nn.functional.cross_entropy(row[:-1].float(), targets, reduction="none")
            for row, targets in zip(logits, labels, strict=True)
        ]
        pair = (torch.stack(losses), labels != IGNORED)
        self._samples.append(torch.stack([part.sum_by_sample(each) for each in pair], 1))
        self._sample_ids += part.ids.tolist()

    def source_losses(self, sums: np.ndarray) -> dict[str, float]:
        """From the `sums` of all ranks. A source that the step did not draw has none."""
        by_name: dict[str, Any] = {}
        for part, row in zip(self._corpus.parts, sums[1:], strict=False):
            by_name[part.name] = by_name.get(part.name, 0) + row
        return {name: loss / targets for name, (loss, targets) in by_name.items() if targets}
