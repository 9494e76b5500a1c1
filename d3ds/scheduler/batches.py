"""From a global batch's sample ids to this rank's micro-batches."""

import hashlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.data import default_collate

from d3ds.backends.base import Backend
from d3ds.backends.ranks import rank, sum_over_ranks, world_size
from d3ds.data.samples import IGNORED
from d3ds.errors import D3dsError
from d3ds.scheduler.randomness import seeded

LossFn = Callable[[Any, Any], torch.Tensor]
_FINGERPRINT_SAMPLES = 32


@dataclass(frozen=True)
class MicroBatch:
    inputs: Any
    share: float
    """Its part in the global batch's mean loss. The shares of all ranks add up to 1."""
    places: np.ndarray
    """Where its samples are in the global batch. Empty for a stand-in."""
    ids: np.ndarray


@dataclass(frozen=True)
class Batch:
    parts: list[MicroBatch]
    """This rank's, in host memory. Every rank has the same number."""
    count: int
    """The terms of its mean loss, over all ranks."""


@dataclass(frozen=True)
class Loader:
    backend: Backend
    dataset: Any
    collate_fn: Callable[[list[Any]], Any] | None = None
    count_fn: Callable[[Any], int] | None = None

    def load(self, samples: np.ndarray) -> list[MicroBatch]:
        """This rank's part of `samples`, on its device."""
        [batch] = self.load_all([samples])
        return [replace(part, inputs=self.on_device(part)) for part in batch.parts]

    def load_all(self, batches: Sequence[np.ndarray]) -> list[Batch]:
        """Many batches, for the price of one collective."""
        loaded = [[self._read(places, ids) for places in self._split(len(ids))] for ids in batches]
        totals = [len(ids) for ids in batches]
        if self.count_fn is not None:
            own = [int(sum(part.share for part in parts)) for parts in loaded]
            totals = sum_over_ranks(own, self.backend.device).tolist()
        return [
            Batch([replace(part, share=part.share / max(total, 1)) for part in parts], total)
            for parts, total in zip(loaded, totals, strict=True)
        ]

    def on_device(self, part: MicroBatch) -> Any:
        device = self.backend.device
        if hasattr(part.inputs, "to"):  # a tensor, or transformers' BatchEncoding
            return part.inputs.to(device)
        return tree_map_only(torch.Tensor, lambda t: t.to(device, non_blocking=True), part.inputs)

    def _split(self, size: int) -> Iterator[np.ndarray]:
        """A part may be empty. Its rank still runs a stand-in, since ZeRO needs every rank."""
        per_pass = self.backend.micro_batch_size * world_size()
        for start in range(0, size, per_pass):
            yield np.array_split(np.arange(start, min(start + per_pass, size)), world_size())[
                rank()
            ]

    def _read(self, places: np.ndarray, ids: np.ndarray) -> MicroBatch:
        """Its share is still a plain count."""
        samples = [self.dataset[int(i)] for i in (ids[places] if len(places) else ids[:1])]
        inputs = (self.collate_fn or default_collate)(samples)
        count = len(places) and (int(self.count_fn(inputs)) if self.count_fn else len(places))
        return MicroBatch(inputs, count, places, ids[places])


def token_losses(model: Any, batch: Any) -> tuple[torch.Tensor, torch.Tensor]:
    """A causal LM's loss on each token, which is 0 where it is no target, and whether it is one."""
    if not isinstance(batch, Mapping) or "labels" not in batch:
        raise D3dsError(
            "selecting by loss needs labels in the batch, or a sample_loss_fn(engine, batch)"
        )
    inputs, labels = {key: batch[key] for key in batch if key != "labels"}, batch["labels"][:, 1:]
    logits = model(**inputs | {"use_cache": False}).logits[:, :-1].float()
    losses = torch.nn.functional.cross_entropy(
        logits.flatten(0, 1), labels.ravel(), reduction="none"
    )
    return losses.view_as(labels), labels != IGNORED


def default_sample_loss(model: Any, batch: Any) -> torch.Tensor:
    losses, counted = token_losses(model, batch)
    return losses.sum(dim=1) / counted.sum(dim=1).clamp(min=1)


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
