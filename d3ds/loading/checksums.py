"""A checksum of all of a user's dataset, where that can be read without running their code."""

import hashlib
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from torch.utils._pytree import tree_leaves
from torch.utils.data import ConcatDataset, Subset, TensorDataset

from d3ds.backends.ranks import from_all_ranks, on_all_ranks, rank, world_size
from d3ds.data.digest import digest_of
from d3ds.data.tokens.cache import Cache
from d3ds.errors import D3dsError
from d3ds.loading.datasets import content_of

_SHARES = 64
"""The most ranks that can share the work. It is fixed, so that any number gives one checksum."""
_ROWS = 1000


def checksums(datasets: Sequence[Any]) -> list[str | None]:
    """Hash each Hugging Face dataset, list or tensor; any other gets None. For all ranks."""
    own = range(rank(), _SHARES, world_size())
    by_rank = from_all_ranks(on_all_ranks(lambda: [[_share(d, n) for d in datasets] for n in own]))
    by_share = [by_rank[n % world_size()][n // world_size()] for n in range(_SHARES)]
    return [digest_of(shares) if any(shares) else None for shares in zip(*by_share, strict=True)]


def _share(dataset: Any, share: int) -> str | None:
    if isinstance(dataset, ConcatDataset):
        parts = [_share(part, share) for part in dataset.datasets]
        return digest_of(parts) if any(parts) else None
    if type(dataset) is Subset:
        indices = b"" if share else np.asarray(dataset.indices, np.int64).tobytes()
        return digest_of(_share(dataset.dataset, share), hashlib.sha256(indices).hexdigest())
    blocks = -(-len(dataset) // _ROWS)
    first, end = (blocks * number // _SHARES * _ROWS for number in (share, share + 1))
    rows = range(first, min(end, len(dataset)))
    if rows and type(dataset) in (list, tuple, TensorDataset):
        return _of_samples(dataset, rows)
    hugging_face = sys.modules.get("datasets")
    is_table = hugging_face is not None and isinstance(dataset, hugging_face.Dataset)
    if not (rows and is_table):
        return None
    measure = partial(_of_table, dataset, rows)
    if files := [Path(file["filename"]) for file in dataset.cache_files]:
        with suppress(D3dsError, OSError):  # a loop needs no cache that it can write to
            # `datasets` changes its fingerprint with each transform, and not with the files.
            name = f"rows/{digest_of(dataset._fingerprint, dataset.format['columns'], share)}"
            return str(Cache(None).remembered(name, files, measure))
    return measure()


def _of_samples(dataset: Any, rows: range) -> str:
    def is_numbers(value: Any) -> bool:
        return isinstance(value, list) and bool(value) and type(value[0]) in (int, float)

    state = hashlib.sha256()
    for sample in map(dataset.__getitem__, rows):
        for leaf in tree_leaves(
            dict(sample) if isinstance(sample, Mapping) else sample, is_numbers
        ):
            state.update(repr(leaf).encode() if is_numbers(leaf) else content_of(leaf))
    return state.hexdigest()


def _of_table(dataset: Any, rows: range) -> str:
    columns = sorted(dataset.format["columns"] or dataset.column_names)
    state, table = hashlib.sha256(), dataset.with_format("arrow", columns)
    for first in rows[::_ROWS]:
        block = table[first : first + _ROWS]
        for name in columns:
            _add_array(state, block[name].combine_chunks())
    return state.hexdigest()


def _add_array(state: Any, array: Any) -> None:
    """Only its values count, and not how Arrow has laid them out."""
    from pyarrow import types

    array = getattr(array, "storage", array)
    state.update(array.is_null().to_numpy(zero_copy_only=False))
    array = array.drop_null()
    if types.is_struct(array.type):
        for field in array.flatten():
            _add_array(state, field)
    elif hasattr(array, "value_lengths"):
        state.update(array.value_lengths().to_numpy().astype("<i8"))
        _add_array(state, array.flatten())
    elif types.is_integer(array.type) or types.is_floating(array.type):
        state.update(array.to_numpy())
    else:
        state.update(repr(array.to_pylist()).encode())
