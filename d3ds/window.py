"""What planning is made of: a window, the measurements taken of it, and facts about the run."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from types import MappingProxyType
from typing import Any

import numpy as np

from d3ds.errors import D3dsError

Arrays = dict[str, np.ndarray]
ReadTokens = Callable[[np.ndarray], tuple[np.ndarray, np.ndarray, np.ndarray]]


def window_seed(run_seed: int, index: int) -> int:
    from d3ds_kernels.hashing import key_of  # it loads the compiler

    return key_of("window", run_seed, index)


def _tokens_not_asked_for(ids: np.ndarray) -> Any:
    raise D3dsError("a policy that calls window.tokens() must list 'tokens' in its needs")


@dataclass(frozen=True)
class Window:
    """The L batches that are planned together. `window[name]` is one of its measurements."""

    samples: np.ndarray
    """[L, B] sample ids, one batch to a row. For a selector, B counts the candidates."""
    measured: Arrays = field(default_factory=dict)
    """What the policy needs, by array name. Rows follow `samples`."""
    memory: Arrays = field(default_factory=dict)
    """What the plans of earlier windows left for this one."""
    step_size: float = 0
    """The look-ahead step: by default the peak learning rate."""
    seed: int = 0
    """For any random choice. It is the same on every rank and after every restart."""
    tokens: ReadTokens = _tokens_not_asked_for
    """`tokens(ids)` gives those samples' tokens end to end, which of them are targets, and each
    sample's offset. It is a function because a window's text may not fit in memory."""
    progress: np.ndarray = field(default_factory=lambda: np.empty(0))
    """[L] how far each step is through the run, from 0 to 1."""
    oversample: int = 1
    """For a selector: how many candidates a row holds for each sample that is kept."""

    @property
    def batch_size(self) -> int:
        """The samples that a step trains on."""
        return self.samples.shape[1] // self.oversample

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
    """Samples that a step trains on."""
    drawn: int
    """Samples in a row of `Window.samples`: more than a batch for a selector."""
    sketch_dim: int
    ranks: int = 1

    def share(self, samples: int) -> float:
        """A pass over `samples`, in passes over a batch. No rank can sit a pass out."""
        return math.ceil(samples / self.ranks) * self.ranks / self.batch_size


@dataclass(frozen=True)
class ArraySpec:
    """How one window's array is stored."""

    shape: tuple[str | int, ...]
    """Numbers, or the names of `WindowShape`'s sizes, as in `("steps", "sketch_dim")`."""
    dtype: str = "float32"
    prunable: bool = False
    """Whether `keep_sketches` deletes it from old windows."""
    stored: bool = True
    """False for a measurement's array that only the policy gets."""

    def bytes(self, shape: WindowShape) -> int:
        if not self.stored:
            return 0
        sizes = (size if isinstance(size, int) else getattr(shape, size) for size in self.shape)
        return math.prod(sizes) * np.dtype(self.dtype).itemsize


SKETCH = ArraySpec(("sketch_dim",), prunable=True)
SKETCHES = ArraySpec(("steps", "sketch_dim"), prunable=True)


@dataclass(frozen=True)
class RunInfo:
    """What a policy or a measurement may want to check before training starts."""

    batch_size: int
    window: int
    """The most steps that a window will hold."""
    steps: int | None = None
    """None where the loop runs epoch by epoch."""
    is_iterable: bool = False
    """Whether the dataset can be read only in order."""
    has_target: bool = False
    optimizer: str | None = None
    """The name of its class, where that is known."""
    has_16_bit_weights: bool = False


class Measurement:
    """Numbers about a window that take passes through the model. A policy lists it in `needs`."""

    arrays: Mapping[str, ArraySpec] = MappingProxyType({})
    """What `run` returns."""
    needs_gradients = True
    """False if it runs forward passes only, which every engine allows."""
    needs_watch = False
    """Whether it reads what `watch` has seen, which it then turns on."""

    def run(self, prober: Any, window: Window) -> Mapping[str, Any]:
        """Measure the window. Every rank calls this, and training never notices.

        The prober's tensors are this rank's parts. Return tensors, and they are summed over the
        ranks in one all-reduce. A NumPy array is taken as whole.
        """
        raise NotImplementedError

    def passes(self, shape: WindowShape) -> float:
        """The cost for each step, in forward and backward passes over a batch."""
        raise NotImplementedError

    def budgeted_passes(self, shape: WindowShape) -> float:
        """What `max_overhead` charges. A change of it changes the order of resumed runs."""
        return self.passes(shape)

    def stored_bytes(self, shape: WindowShape) -> int:
        """Of its prunable arrays in one window."""
        return sum(spec.bytes(shape) for spec in self.arrays.values() if spec.prunable)

    def check(self, run: RunInfo) -> None:
        """Raise `D3dsError` if it cannot work in this run."""
