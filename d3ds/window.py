"""The types that policies, measurements and the store share."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from types import MappingProxyType
from typing import Any

import numpy as np

from d3ds.errors import D3dsError
from d3ds.rows import pieces_in

Arrays = dict[str, np.ndarray]
ReadTokens = Callable[[np.ndarray], tuple[np.ndarray, np.ndarray, np.ndarray]]


def window_seed(run_seed: int, index: int) -> int:
    from d3ds_kernels.hashing import key_of  # imported late, since it loads Numba

    return key_of("window", run_seed, index)


def _tokens_not_asked_for(ids: np.ndarray) -> Any:
    raise D3dsError("a policy that calls window.tokens() must list 'tokens' in its needs")


@dataclass(frozen=True)
class Window:
    """A window is L batches that are planned together. `window[name]` reads a measurement."""

    samples: np.ndarray
    """[L, B] The sample ids, one batch to a row. For a selector, B counts the candidates."""
    measured: Arrays = field(default_factory=dict)
    """The measured arrays, by name. Their rows follow `samples`."""
    memory: Arrays = field(default_factory=dict)
    """The arrays that the plans of earlier windows left in `Plan.memory`."""
    step_size: float = 0
    """The size of a look-ahead step, which by default is the peak learning rate."""
    seed: int = 0
    """The seed for any random choice. It is the same on every rank and after every restart."""
    tokens: ReadTokens = _tokens_not_asked_for
    """`tokens(ids)` gives those samples' tokens end to end, which of them are targets, and each
    sample's offset. It is a function because a window's text may not fit in memory."""
    progress: np.ndarray = field(default_factory=lambda: np.empty(0))
    """[L] The fraction of the run that is done at each step, from 0 to 1."""
    oversample: int = 1
    """The number of candidates that a selector gets for each sample that it keeps."""

    @property
    def batch_size(self) -> int:
        """The number of samples that a step trains on."""
        return self.samples.shape[1] // self.oversample

    @property
    def pieces(self) -> int:
        """How many rows a context ramp has cut each sample into. `samples` then names pieces."""
        return pieces_in(self.samples)

    def __len__(self) -> int:
        return len(self.samples)

    def __getitem__(self, name: str) -> np.ndarray:
        if name not in self.measured:
            found = ", ".join(self.measured) or "nothing"
            raise D3dsError(
                f"a policy reads window[{name!r}], and its needs gave {found}. Add to its needs."
            )
        return self.measured[name]


@dataclass(frozen=True)
class WindowShape:
    """The sizes that decide what a window costs."""

    steps: int
    batch_size: int
    """The number of samples that a step trains on."""
    drawn: int
    """The number of samples in a row of `Window.samples`. For a selector it exceeds the batch."""
    sketch_dim: int
    ranks: int = 1

    def share(self, samples: int) -> float:
        """Return the cost of a pass over `samples`, in batches. Idle ranks count as working."""
        return math.ceil(samples / self.ranks) * self.ranks / self.batch_size


@dataclass(frozen=True)
class ArraySpec:
    """The shape, type and lifetime of an array that is stored for each window."""

    shape: tuple[str | int, ...]
    """Each size is a number or a field of `WindowShape`, as in `("steps", "sketch_dim")`."""
    dtype: str = "float32"
    prunable: bool = False
    """Whether `keep_sketches` deletes the array from old windows."""
    stored: bool = True
    """Whether the array goes into the store. Otherwise only the policy sees it."""

    def bytes(self, shape: WindowShape) -> int:
        if not self.stored:
            return 0
        sizes = (size if isinstance(size, int) else getattr(shape, size) for size in self.shape)
        return math.prod(sizes) * np.dtype(self.dtype).itemsize


SKETCH = ArraySpec(("sketch_dim",), prunable=True)
SKETCHES = ArraySpec(("steps", "sketch_dim"), prunable=True)


@dataclass(frozen=True)
class RunInfo:
    """Facts about a run, which policies and measurements may check before it starts."""

    batch_size: int
    window: int
    """The most steps that a window will hold."""
    steps: int | None = None
    """The length of the run, or None if the loop runs epoch by epoch."""
    is_iterable: bool = False
    """Whether the dataset can be read only in order."""
    has_target: bool = False
    optimizer: str | None = None
    """The optimizer's class name, if it is known."""
    has_16_bit_weights: bool = False


class Measurement:
    """A measurement runs the model on a window. A policy lists it in `needs`."""

    arrays: Mapping[str, ArraySpec] = MappingProxyType({})
    """The arrays that `run` returns, by name."""
    needs_gradients = True
    """Whether `run` makes backward passes. Forward passes work on every engine."""
    needs_watch = False
    """Whether `run` reads the sketches of `watch`, which is then turned on."""

    def run(self, prober: Any, window: Window) -> Mapping[str, Any]:
        """Measure the window. Every rank calls this, and training is not affected.

        The prober's tensors are this rank's parts. Return tensors, and they are summed over the
        ranks in one all-reduce. A NumPy array is taken as whole.
        """
        raise NotImplementedError

    def passes(self, shape: WindowShape) -> float:
        """Return the cost per step, in forward and backward passes over a batch."""
        raise NotImplementedError

    def budgeted_passes(self, shape: WindowShape) -> float:
        """Return the cost that `max_overhead` charges. Changing it reorders resumed runs."""
        return self.passes(shape)

    def stored_bytes(self, shape: WindowShape) -> int:
        """Return the size of one window's prunable arrays."""
        return sum(spec.bytes(shape) for spec in self.arrays.values() if spec.prunable)

    def check(self, run: RunInfo) -> None:
        """Raise `D3dsError` if the measurement cannot work in this run."""
