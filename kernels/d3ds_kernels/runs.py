"""The contiguous runs of elements that a sketch kernel reads."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch


@dataclass(frozen=True)
class Runs:
    """Run i is `lengths[i]` elements of tensor `tensors[i]`, from `offsets[i]` on.

    They are the elements from `starts[i]` on of the parameter whose key is `keys[i]`.
    """

    keys: np.ndarray
    starts: np.ndarray
    lengths: np.ndarray
    tensors: np.ndarray
    offsets: np.ndarray

    def addresses(self, tensors: Sequence[torch.Tensor]) -> np.ndarray:
        pointers = np.array([tensor.data_ptr() for tensor in tensors])
        return np.asarray(pointers[self.tensors] + self.offsets * tensors[0].itemsize)
