"""An iterable dataset as a dataset and its order, one buffered window at a time."""

from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any

import numpy as np

from d3ds import randomness
from d3ds.backends.ranks import from_all_ranks
from d3ds.errors import D3dsError
from d3ds.loading.datasets import fingerprint
from d3ds_kernels.hashing import key_of


class IterableSource:
    """Every rank reads all of it. A sample's id is the number of samples drawn before it."""

    epoch = None  # a pass ends where the iterable does, and `buffer` ends the window there

    def __init__(self, iterable: Iterable[Any], per_step: int, seed: int) -> None:
        self._iterable, self.per_step, self._seed = iterable, per_step, seed
        self._samples: list[Any] = []
        self._first_id = 0
        self._begin_pass(0)
        self.digest = ""
        """Of the buffered samples."""

    def __len__(self) -> int:
        return self._first_id + len(self._samples)

    def __getitem__(self, index: int) -> Any:
        return self._samples[index - self._first_id]

    def batches(self, start: int, stop: int) -> np.ndarray:
        ids = np.arange(start * self.per_step, min(stop * self.per_step, len(self)))
        return ids.reshape(-1, self.per_step)

    def buffer(self, start: int, steps: int, repeat: bool) -> bool:
        """Hold `steps` steps from `start`, or fewer at the end of a pass. False if there are none.

        With `repeat`, another pass then begins.
        """
        is_held = len(self) > start * self.per_step  # a probe was cut short
        return is_held or self._advance(steps) or (repeat and self._advance(steps))

    def _advance(self, steps: int) -> bool:
        """False at the end of a pass; the next call begins another."""
        self._first_id, self._samples = len(self), []
        self._fill(steps * self.per_step)
        if self._samples:
            return True
        if self._first_id == self._pass_start:
            again = " when read again; a generator can be read only once" if self._pass else ""
            raise D3dsError(f"the iterable dataset did not fill a batch of {self.per_step}{again}")
        self._begin_pass(self._pass + 1)
        return False

    def state(self) -> dict[str, Any]:
        return {
            "pass": self._pass,
            "pass_start": self._pass_start,
            "first_id": self._first_id,
            "buffered": len(self._samples),
            "digest": self.digest,
        }

    def restore(self, state: dict[str, Any]) -> None:
        """Read the pass again from its start: an iterable has no other way to a position."""
        self._first_id = state["pass_start"]
        self._begin_pass(state["pass"])
        with randomness.using(self._random):
            items, skipped = self._items(), state["first_id"] - self._first_id
            next(islice(items, skipped, skipped), None)
        self._first_id = state["first_id"]
        self._fill(state["buffered"])
        if state["buffered"] and (self.digest, len(self)) != (
            state["digest"],
            state["first_id"] + state["buffered"],
        ):
            raise D3dsError(
                "cannot resume from this state: the iterable dataset now gives other samples. "
                "It must give the same ones, in the same order, each time that it is read."
            )

    def _begin_pass(self, number: int) -> None:
        self._pass, self._pass_start = number, self._first_id
        self._iterator: Iterator[Any] | None = None
        # Generators of its own, so that it reads alike on all ranks and wherever windows end.
        with randomness.seeded(key_of("stream", self._seed, number)):
            self._random = randomness.capture()

    def _items(self) -> Iterator[Any]:
        if self._iterator is None:
            for owner in (self._iterable, getattr(self._iterable, "dataset", None)):
                getattr(owner, "set_epoch", lambda _: None)(self._pass)
            self._iterator = iter(self._iterable)
        return self._iterator

    def _fill(self, count: int) -> None:
        with randomness.using(self._random):
            samples = list(islice(self._items(), count))
        self._samples = samples[: len(samples) - len(samples) % self.per_step]
        self.digest = fingerprint(self._samples) if self._samples else ""
        if len(set(from_all_ranks((self.digest, len(self._samples))))) > 1:
            raise D3dsError(
                "the iterable dataset gives different samples on different ranks. Give every "
                "rank the whole of it, with one seed; d3ds divides each batch among them."
            )
