"""From a global batch's sample ids to this rank's micro-batches."""

import hashlib
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.data import default_collate

from d3ds.backends.base import Backend
from d3ds.backends.ranks import rank, sum_over_ranks, world_size
from d3ds.errors import D3dsError
from d3ds.scheduler.randomness import seeded

LossFn = Callable[[Any, Any], torch.Tensor]
_FINGERPRINT_SAMPLES = 32


@dataclass(frozen=True)
class MicroBatch:
    inputs: Any
    share: float
    """Its part in the global batch's mean loss. The shares of all ranks add up to 1."""


@dataclass(frozen=True)
class Loader:
    backend: Backend
    dataset: Any
    collate_fn: Callable[[list[Any]], Any] | None = None
    count_fn: Callable[[Any], int] | None = None

    def load(self, samples: np.ndarray) -> list[MicroBatch]:
        """This rank's part of `samples`. Every rank gets the same number of micro-batches."""
        parts = list(self._split(samples))
        batches = [self._collate(ids if len(ids) else samples[:1]) for ids in parts]
        counts = [len(ids) for ids in parts]
        total = len(samples)
        if self.count_fn is not None:
            counts = [n and int(self.count_fn(b)) for n, b in zip(counts, batches, strict=True)]
            total = int(sum_over_ranks(sum(counts), self.backend.device))
        return [
            MicroBatch(to_device(batch, self.backend.device), count / max(total, 1))
            for batch, count in zip(batches, counts, strict=True)
        ]

    def _split(self, samples: np.ndarray) -> Iterator[np.ndarray]:
        """A part may be empty. Its rank still runs a stand-in, since ZeRO needs every rank."""
        per_pass = self.backend.micro_batch_size * world_size()
        for start in range(0, len(samples), per_pass):
            yield np.array_split(samples[start : start + per_pass], world_size())[rank()]

    def _collate(self, ids: np.ndarray) -> Any:
        return (self.collate_fn or default_collate)([self.dataset[int(i)] for i in ids])


def to_device(batch: Any, device: torch.device) -> Any:
    if hasattr(batch, "to"):  # a tensor, or transformers' BatchEncoding
        return batch.to(device)
    return tree_map_only(torch.Tensor, lambda tensor: tensor.to(device), batch)


def default_loss(model: Any, batch: Any) -> torch.Tensor:
    """The loss of a model that takes the batch's fields and returns a loss, as in transformers."""
    if isinstance(batch, Mapping):
        output = model(**batch)
    else:
        output = model(*batch) if isinstance(batch, list | tuple) else model(batch)
    if isinstance(output, Mapping):
        output = output.get("loss")
    elif isinstance(output, list | tuple) and not hasattr(output, "loss"):
        output = output[0]
    loss = getattr(output, "loss", output)
    if not isinstance(loss, torch.Tensor) or loss.numel() != 1:
        raise D3dsError(
            "the model returned no scalar loss. Put labels in the batch, "
            "or give attach a loss_fn(engine, batch)."
        )
    return loss


def fingerprint(dataset: Any) -> str:
    """The dataset's own `fingerprint`, or else a hash of evenly spaced samples."""
    if isinstance(getattr(dataset, "fingerprint", None), str):
        return str(dataset.fingerprint)
    digest = hashlib.blake2b(digest_size=16)
    with seeded(0):  # so that random augmentation is no change of data
        for index in np.linspace(0, len(dataset) - 1, _FINGERPRINT_SAMPLES).astype(int):
            sample = dataset[int(index)]
            for leaf in tree_leaves(dict(sample) if isinstance(sample, Mapping) else sample):
                digest.update(_content(leaf))
    return digest.hexdigest()


def _content(leaf: Any) -> bytes:
    if isinstance(leaf, torch.Tensor):
        return leaf.detach().cpu().flatten().contiguous().view(torch.uint8).numpy().tobytes()
    if isinstance(leaf, np.ndarray | np.generic) and leaf.dtype != object:
        return leaf.tobytes()
    is_plain = isinstance(leaf, str | bytes | int | float)
    return repr(leaf if is_plain else type(leaf).__name__).encode()
