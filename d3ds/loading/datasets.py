"""Users' datasets: what kind they are, several as one, and their fingerprints."""

import hashlib
import threading
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from torch.utils._pytree import tree_leaves

from d3ds.data.digest import digest_of
from d3ds.data.samples.corpus import Corpus
from d3ds.data.samples.parts import SourceDataset, ranges
from d3ds.data.samples.prefetch import is_remote
from d3ds.data.samples.prefixes import WIDTH, signature_of
from d3ds.data.samples.sample import across
from d3ds.data.samples.targets import TokensFn
from d3ds.errors import D3dsError
from d3ds.randomness import seeded
from d3ds.rows import row_ids

Sizes = Callable[[np.ndarray], np.ndarray]
"""From sample ids to [n, 2]: each one's tokens, and the sum of its documents' squared tokens.

For a layout that shares prefixes, the columns of each sample's signature may follow.
"""

_FINGERPRINT_SAMPLES = 32


def is_map_style(dataset: Any) -> bool:
    can_index = hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")
    return can_index and not isinstance(dataset, torch.utils.data.IterableDataset)


def has_sources(dataset: Any) -> bool:
    """Whether it is a dict of datasets by name. One with numbers for keys is a dataset itself."""
    return isinstance(dataset, Mapping) and all(isinstance(name, str) for name in dataset)


class Sources(torch.utils.data.ConcatDataset[Any]):
    """A dict of datasets as one dataset. Their samples are numbered one after another."""

    def __init__(self, datasets: Mapping[str, Any]) -> None:
        if not datasets:
            raise D3dsError("the dict of datasets is empty")
        for name, dataset in datasets.items():
            if not is_map_style(dataset) or isinstance(dataset, str | bytes):
                raise D3dsError(
                    f"the source '{name}' should be a map-style dataset, not a "
                    f"{type(dataset).__name__}. Interleave iterable ones into one yourself."
                )
            if not len(dataset):
                raise D3dsError(f"the source '{name}' is empty; leave it out")
        super().__init__(datasets.values())
        self.names = list(datasets)

    @cached_property
    def fingerprints(self) -> list[str]:
        return [fingerprint(dataset) for dataset in self.datasets]

    @property
    def fingerprint(self) -> str:
        return digest_of(self.fingerprints, self.cumulative_sizes)


class SharedDataset:
    """One reader at a time: a user's dataset may hold an open file or a tokenizer."""

    def __init__(self, dataset: Any) -> None:
        self._dataset, self.is_remote = dataset, is_remote(dataset)
        # d3ds's own needs no lock, and one reader's wait for a server must not hold up another.
        self._lock = nullcontext() if self.is_remote else threading.Lock()

    def __len__(self) -> int:
        return len(self._dataset)

    def __getitem__(self, index: int) -> Any:
        with self._lock:
            return self._dataset[index]

    def fetch_ahead(self, index: int) -> None:
        self._dataset.fetch_ahead(index)

    def row_counts(self, ids: np.ndarray) -> np.ndarray:
        return self._dataset.row_counts(ids)

    def locked(self, sizes: Sizes) -> Sizes:
        """For a function that may read the dataset too."""

        def alone(ids: np.ndarray) -> np.ndarray:
            with self._lock:
                return sizes(ids)

        return alone


def has_branches(dataset: Any) -> bool:
    """Whether some of its conversations take several rows. A user's dataset never has such."""
    own = dataset._dataset if isinstance(dataset, SharedDataset) else dataset
    return isinstance(own, Corpus | SourceDataset) and own.has_branches


def rows_of(dataset: Any, ids: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Give each branch a row of its own. Return the rows' ids, and each one's index into `ids`."""
    if not has_branches(dataset):
        return ids, np.arange(len(ids))
    counts = dataset.row_counts(ids)[:, 0]
    places, codes = ranges(np.ones_like(counts), counts + 1)
    return row_ids(ids[places], codes * (counts[places] > 1)), places


def sizes_of(
    dataset: Any, lengths: Any = None, tokens_fn: TokensFn | None = None, signed: bool = False
) -> Sizes:
    """`lengths` is an array, a dict of them by source, or a function of sample ids.

    It defaults to the dataset's own `lengths`. Without any, samples are read to be measured.
    With `signed`, signatures follow. They are 0 where they could be had only by reading more.
    """
    columns = 2 + signed * WIDTH
    if lengths is None and signed and isinstance(dataset, Corpus | SourceDataset):
        return lambda ids: np.column_stack([dataset.lengths(ids), dataset.signatures(ids)])
    lengths = getattr(dataset, "lengths", None) if lengths is None else lengths
    if isinstance(dataset, Sources) and isinstance(lengths, Mapping | None):
        named = zip(dataset.names, dataset.datasets, strict=True)
        by_source = [sizes_of(own, (lengths or {}).get(n), tokens_fn, signed) for n, own in named]
        return partial(across, by_source, dataset.cumulative_sizes, columns=columns)
    if lengths is not None and not callable(lengths):
        if len(lengths) != len(dataset):
            raise D3dsError(f"lengths has {len(lengths)} values for {len(dataset)} samples")
        lengths = np.asarray(lengths).__getitem__

    def sizes(ids: np.ndarray) -> np.ndarray:
        if lengths is None:
            with seeded(0):  # every rank must find the same
                samples = (dataset[index] for index in ids.tolist())
                found = np.array(
                    [size_of(tokens_fn(s) if tokens_fn else s, signed) for s in samples]
                )
        else:
            found = np.asarray(lengths(ids), np.int64)
        found = found if found.ndim == 2 else np.column_stack([found, found**2])
        return np.pad(found[:, :columns], [(0, 0), (0, max(columns - found.shape[1], 0))])

    return sizes


def size_of(sample: Any, signed: bool) -> np.ndarray:
    """Return a sample's row of `Sizes`."""
    tokens = _tokens_of(sample)
    sizes = np.array([len(tokens), len(tokens) ** 2])
    if not signed:
        return sizes
    fields = sample if isinstance(sample, Mapping) else getattr(sample, "__dict__", {})
    return np.append(sizes, signature_of(tokens, fields.get("position_ids")))


def length_of(sample: Any) -> int:
    return len(_tokens_of(sample))


def _tokens_of(sample: Any) -> Any:
    if isinstance(sample, Mapping):
        sample = sample.get("input_ids", sample.get("tokens"))
    tokens = getattr(sample, "input_ids", sample)
    if not hasattr(tokens, "__len__"):
        raise D3dsError("a layout needs each sample's length: give it input_ids, or pass lengths")
    return tokens


def fingerprint(dataset: Any) -> str:
    """Return the dataset's own `fingerprint`, or else a hash of evenly spaced samples."""
    if isinstance(getattr(dataset, "fingerprint", None), str):
        return str(dataset.fingerprint)
    digest = hashlib.blake2b(digest_size=16)
    with seeded(0):  # so that random augmentation is no change of data
        for index in np.linspace(0, len(dataset) - 1, _FINGERPRINT_SAMPLES).astype(int):
            sample = dataset[int(index)]
            for leaf in tree_leaves(dict(sample) if isinstance(sample, Mapping) else sample):
                digest.update(content_of(leaf))
    return digest.hexdigest()


def content_of(leaf: Any) -> bytes:
    if isinstance(leaf, torch.Tensor):
        return leaf.detach().cpu().flatten().contiguous().view(torch.uint8).numpy().tobytes()
    if isinstance(leaf, np.ndarray | np.generic) and leaf.dtype != object:
        return leaf.tobytes()
    is_plain = isinstance(leaf, str | bytes | int | float)
    return repr(leaf if is_plain else type(leaf).__name__).encode()
