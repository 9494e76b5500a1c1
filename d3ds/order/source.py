"""A source, as far as drawing from it is concerned: a number of samples, and which may be drawn."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from d3ds.data.samples.parts import Cut

Overlaps = Callable[[np.ndarray, Cut, Cut], tuple[np.ndarray, np.ndarray]]
"""Maps samples of one cut to those of a second that share tokens with them. It returns pairs: an
index into the given samples, and a sample of the second cut."""


@dataclass(frozen=True, eq=False)
class Source:
    """One source of a mixture. Its samples are numbered from 0."""

    name: str
    key: str
    """Names its cursor. It follows from the content, so it outlasts a new name, stage or cut."""
    size: int
    weight: float | None = None
    """Its weight in the mixture. Default: its number of drawable samples."""
    is_listed: bool = True
    """False for a source that only earlier stages list, or that an amendment has removed."""
    replay_weight: float = 0
    """The samples that earlier stages are expected to draw from it, if this stage replays them."""
    drawn_before: float = 0
    """The same for any stage, whether it replays or not."""
    subset: np.ndarray | None = None
    """Whether `order.subset` keeps each sample."""
    excluded: np.ndarray = field(default_factory=lambda: np.empty(0, np.int64))
    """The samples that are never drawn, in ascending order."""
    cut: Cut = field(default_factory=Cut)
    shifts: bool = False
    """Whether later epochs shift its samples along the text."""
    is_tied_to_cut: bool = False
    """Whether something names its samples, such as scores, so that none may be shifted."""
    overlaps: Overlaps | None = None
    later_cuts: Mapping[Cut, tuple[int, int]] = field(default_factory=dict)
    """For each coarser cut that later stages use: its size, and how many samples they draw."""
    former_key: str | None = None
    """The key of a source whose cursor this one takes over, as after a correction of its tokens."""

    @property
    def is_drawn(self) -> bool:
        return self.is_listed or self.replay_weight > 0

    @cached_property
    def drawable(self) -> int:
        """The number of samples in one of its epochs."""
        if self.subset is None:
            return self.size - len(self.excluded)
        return int(self.subset.sum() - self.subset[self.excluded].sum())

    def is_excluded(self, samples: np.ndarray) -> np.ndarray:
        after = np.searchsorted(self.excluded, samples, side="right")
        return after > np.searchsorted(self.excluded, samples)

    def is_in_subset(self, samples: np.ndarray) -> np.ndarray:
        return np.ones(len(samples), bool) if self.subset is None else self.subset[samples]

    def drawable_samples(self) -> np.ndarray:
        samples = np.arange(self.size)
        return samples[self.is_in_subset(samples) & ~self.is_excluded(samples)]
