"""Keeps the sketches of the latest window, for the policy that plans the next."""

from base64 import b64decode, b64encode
from pathlib import Path
from typing import Any

import numpy as np

from d3ds.backends.ranks import rank
from d3ds.errors import D3dsError
from d3ds.store.sample_sketches import read_samples
from d3ds.watch.watcher import WatchedStep


class RecentSketches:
    """A listener that adds up a window by source. Single samples are read back from the store."""

    def __init__(self, sources: int, dim: int, root: Path | None) -> None:
        self._sums, self._counts = np.zeros((sources, dim), "<f4"), np.zeros(sources, np.int64)
        self._root = root
        self._first_step, self._samples = 0, np.empty((0, 0), np.int64)

    def follow(self, first_step: int, samples: np.ndarray) -> None:
        """Note the window that is being trained. A new window resets the sums."""
        if first_step != self._first_step:
            self._sums[:], self._counts[:] = 0, 0
        self._first_step, self._samples = first_step, samples

    def __call__(self, watched: WatchedStep) -> None:
        self._sums += watched.source_sums.cpu().numpy()
        self._counts += watched.source_counts

    def by_source(self) -> tuple[np.ndarray, np.ndarray]:
        return self._sums / np.maximum(self._counts, 1)[:, None], self._counts.copy()

    def by_sample(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the window's sketches and sample ids. Only rank 0 plans, so only it reads any."""
        if self._root is None:
            raise D3dsError("trained_gradient is read from the store; give attach a `store`")
        dim, first = self._sums.shape[1], self._first_step
        steps = range(first, first + len(self._samples))
        none = np.empty(0, np.int64), np.empty(0, np.int64), np.empty((0, dim), np.float32)
        read = read_samples(self._root, dim, steps) if rank() == 0 else ()
        at, places, sketches = map(np.concatenate, zip(none, *read, strict=True))
        order = np.lexsort([places, at])
        return sketches[order], self._samples[at[order] - first, places[order]]

    def state(self) -> dict[str, Any]:
        sums, counts = b64encode(self._sums.tobytes()).decode(), self._counts.tolist()
        return {"first_step": self._first_step, "sums": sums, "counts": counts}

    def restore(self, state: dict[str, Any]) -> None:
        sums = np.frombuffer(b64decode(state["sums"]), "<f4")
        sources, dim = len(state["counts"]), self._sums.shape[1]  # an amendment may have added some
        if sums.size != sources * dim:
            raise D3dsError("cannot resume from this state: watch_dim has changed")
        self._first_step, self._counts[:sources] = state["first_step"], state["counts"]
        self._sums[:sources] = sums.reshape(sources, dim)
