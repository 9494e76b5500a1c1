"""Where a run stands in its data. Checkpoints keep it."""

import hashlib
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np

from d3ds.rows import first_pieces, pieces_in
from d3ds.window import Arrays


@dataclass(frozen=True)
class PlannedWindow:
    """A window's batches, and what the next plan starts from."""

    index: int = -1
    first_step: int = 0
    samples: np.ndarray = field(default_factory=lambda: np.empty((0, 0), np.int64))
    """The ids [steps, rows] of the samples or their pieces, in training order."""
    cache_key: str = ""
    """A hash of all that the plan was made from. A stored plan is reused if it has the same."""
    memory: Arrays = field(default_factory=dict)
    left_out: np.ndarray | None = None
    """By step, the samples that a selector drew and left out. They have had their turn too."""

    @property
    def end(self) -> int:
        return self.first_step + len(self.samples)

    def used(self, start: int, stop: int) -> np.ndarray:
        """Return the ids of the samples that these steps of the run use up.

        A window of pieces spreads each sample over its steps, so its first step uses up all.
        """
        if pieces_in(self.samples) == 1:
            return self.rows(start, stop)
        return first_pieces(self.rows(start, self.end if start == self.first_step else start))

    def rows(self, start: int, stop: int) -> np.ndarray:
        """Return all ids that these steps of the run have drawn, in one flat array."""
        rows = slice(start - self.first_step, stop - self.first_step)
        arrays = [self.samples] if self.left_out is None else [self.samples, self.left_out]
        return np.hstack([array[rows] for array in arrays]).ravel()

    def ending_at(self, step: int) -> Self:
        """Drop the later steps."""
        kept = slice(step - self.first_step)
        left_out = None if self.left_out is None else self.left_out[kept]
        return replace(self, samples=self.samples[kept], left_out=left_out)

    def to_json(self, with_samples: bool) -> dict[str, Any]:
        has_left_out = with_samples and self.left_out is not None
        return {
            "index": self.index,
            "first_step": self.first_step,
            "samples": self.samples.tolist() if with_samples else None,
            "cache_key": self.cache_key,
            "memory": {name: value.tolist() for name, value in self.memory.items()},
            "left_out": np.asarray(self.left_out).tolist() if has_left_out else None,
        }

    @classmethod
    def from_json(cls, values: dict[str, Any]) -> Self:
        parsed: dict[str, Any] = {
            "samples": np.array(values["samples"] or np.empty((0, 0)), np.int64),
            "memory": {name: np.array(value) for name, value in values["memory"].items()},
            "left_out": values["left_out"] and np.array(values["left_out"], np.int64),
        }
        return cls(**values | parsed)


@dataclass
class Position:
    """The part of a planner's state that every rank holds."""

    step: int = 0
    """Optimizer steps that have been trained."""
    history: str = ""
    """A hash of the first weights and of every step since, which together fix the weights now."""
    window: PlannedWindow = field(default_factory=PlannedWindow)
    """The latest window that was planned."""


def digest(*parts: Any) -> str:
    """Hash arrays and plain values to a short text."""
    state = hashlib.blake2b(digest_size=16)
    for part in parts:
        state.update(part.tobytes() if isinstance(part, np.ndarray) else repr(part).encode())
    return state.hexdigest()
