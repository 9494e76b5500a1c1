"""Reads a layout's sizes from the Arrow columns of a Hugging Face dataset, without Python lists."""

from typing import Any

import numpy as np

from d3ds.data.samples.prefixes import signature_of
from d3ds.loading.datasets import Sizes, is_map_style


def list_lengths(dataset: Any, column: str) -> np.ndarray | None:
    """Return the lengths of a column's lists, or None if the dataset does not hold them."""
    is_arrow = hasattr(dataset, "with_format") and is_map_style(dataset)
    if not is_arrow or column not in dataset.column_names or dataset.format["type"] == "custom":
        return None
    import pyarrow.compute

    lists = dataset.with_format("arrow")[column]
    return np.asarray(pyarrow.compute.list_value_length(lists).to_numpy(), np.int64)


def with_signatures(lengths: np.ndarray, dataset: Any, column: str) -> Sizes:
    """Add the signatures of a column's tokens to the samples' lengths.

    Each step hashes its own samples, so the start of a run takes no pass over the data.
    """
    table = dataset.select_columns(column).with_format("arrow")

    def sizes(ids: np.ndarray) -> np.ndarray:
        lists = table[ids.tolist()][column].combine_chunks()
        rows = np.split(lists.flatten().to_numpy(), np.cumsum(lists.value_lengths())[:-1])
        return np.column_stack([lengths[ids], lengths[ids] ** 2, list(map(signature_of, rows))])

    return sizes
