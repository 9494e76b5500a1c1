"""Where a run stands in its data. Every rank holds the same position, and checkpoints keep it."""

import hashlib
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from d3ds.window import Arrays


@dataclass(frozen=True)
class PlannedWindow:
    """A window's batches, and what the next plan starts from."""

    index: int = -1
    first_step: int = 0
    samples: np.ndarray = field(default_factory=lambda: np.empty((0, 0), np.int64))
    """[steps, batch size], in training order."""
    basis: str = ""
    """A hash of all that the plan was made from."""
    memory: Arrays = field(default_factory=dict)

    @property
    def end(self) -> int:
        return self.first_step + len(self.samples)


@dataclass
class Position:
    """All that a resumed planner needs."""

    step: int = 0
    """Optimizer steps that have been trained."""
    history: str = ""
    """A hash of the first weights and of every step since, which together fix the weights now."""
    window: PlannedWindow = field(default_factory=PlannedWindow)
    """The latest window that was planned."""

    def to_plain(self) -> dict[str, Any]:
        window = self.window
        return {
            "step": self.step,
            "history": self.history,
            "window": {
                "index": window.index,
                "first_step": window.first_step,
                "samples": window.samples.tolist(),
                "basis": window.basis,
                "memory": {name: value.tolist() for name, value in window.memory.items()},
            },
        }

    @classmethod
    def from_plain(cls, plain: dict[str, Any]) -> "Position":
        window = dict(plain["window"])
        window["samples"] = np.array(window["samples"], dtype=np.int64)
        window["memory"] = {name: np.array(value) for name, value in window["memory"].items()}
        return cls(plain["step"], plain["history"], PlannedWindow(**window))


def digest(*parts: Any) -> str:
    """A short hash of arrays and plain values."""
    state = hashlib.blake2b(digest_size=16)
    for part in parts:
        state.update(part.tobytes() if isinstance(part, np.ndarray) else repr(part).encode())
    return state.hexdigest()
