"""An iterable dataset as a dataset and its order, one buffered window at a time."""

import base64
import io
import pickle
import zlib
from collections.abc import Iterable, Iterator
from copy import deepcopy
from itertools import islice
from typing import Any

import numpy as np
import torch

from d3ds import randomness
from d3ds.backends.ranks import from_all_ranks
from d3ds.console import log
from d3ds.errors import D3dsError
from d3ds.loading.datasets import fingerprint
from d3ds.order.segments import Segments
from d3ds_kernels.hashing import key_of


class IterableSource:
    """Every rank reads all of it. A sample's id is the number of samples drawn before it."""

    def __init__(
        self, iterable: Iterable[Any], segments: Segments, oversample: int, seed: int
    ) -> None:
        self._iterable, self.segments, self._oversample = iterable, segments, oversample
        self._seed, self._per_step = seed, segments.at(0).batch_size * oversample
        self._samples: list[Any] = []
        self._first_id = 0
        self._iterator: Iterator[Any] | None
        self._random: dict[str, Any]
        self._begin_pass(0)
        self.digest = ""
        """A hash of the buffered samples."""

    def __len__(self) -> int:
        return self._first_id + len(self._samples)

    def __getitem__(self, index: int) -> Any:
        return self._samples[index - self._first_id]

    def batches(self, start: int, stop: int) -> np.ndarray:
        ids = np.arange(self._drawn_before(start), min(self._drawn_before(stop), len(self)))
        return ids.reshape(-1, self._per_step)

    def buffer(self, start: int, steps: int, repeat: bool) -> bool:
        """Hold `steps` steps from `start`, or fewer at the end of a pass. False if there are none.

        With `repeat`, another pass then begins.
        """
        self._per_step = self.segments.at(start).batch_size * self._oversample
        steps = len(self.segments.of_one_size(start, start + steps)[0])
        is_held = len(self) > self._drawn_before(start)  # a probe was cut short
        return is_held or self._advance(steps) or (repeat and self._advance(steps))

    def _drawn_before(self, step: int) -> int:
        return self.segments.samples(0, step) * self._oversample

    def _advance(self, steps: int) -> bool:
        """Buffer the next steps. Return False at the end of a pass; the next call starts anew."""
        self._first_id, self._samples = len(self), []
        self._position = self._saved_position()
        self._fill(steps * self._per_step)
        if self._samples:
            return True
        if self._first_id == self._pass_start:
            again = " when read again; a generator can be read only once" if self._pass else ""
            raise D3dsError(f"the iterable dataset did not fill a batch of {self._per_step}{again}")
        self._begin_pass(self._pass + 1)
        return False

    def state(self) -> dict[str, Any]:
        return {
            "pass": self._pass,
            "pass_start": self._pass_start,
            "first_id": self._first_id,
            "buffered": len(self._samples),
            "digest": self.digest,
            "position": self._position,
        }

    def restore(self, state: dict[str, Any], step: int) -> None:
        """Go on after `step` steps: by the iterable's own state, or by reading its pass again."""
        self._per_step = self.segments.at(max(step - 1, 0)).batch_size * self._oversample
        if state.get("position") and _has_state(self._iterable):
            if self._jump_to(state):
                return
            log.warning(
                "the iterable dataset's state_dict() does not lead back to the same samples, as "
                "with a shuffle buffer, or holds more than plain values, arrays and tensors. "
                "Reading its pass again from the start instead"
            )
        self._first_id = state["pass_start"]
        self._begin_pass(state["pass"])
        with randomness.using(self._random):
            items, skipped = self._items(), state["first_id"] - self._first_id
            next(islice(items, skipped, skipped), None)
        if not self._refill(state):
            raise D3dsError(
                "cannot resume from this state: the iterable dataset now gives other samples. "
                "It must give the same ones, in the same order, each time that it is read."
            )

    def _jump_to(self, state: dict[str, Any]) -> bool:
        """Load the iterable's own state. If that gives other samples, put it back as it was."""
        if (position := _unpacked(state["position"])) is None:
            return False
        iterable: Any = self._iterable
        self._first_id = state["pass_start"]
        self._begin_pass(state["pass"])
        self._set_epoch()
        with randomness.using(self._random):
            at_first = deepcopy(iterable.state_dict())
            iterable.load_state_dict(position["dataset"])
            self._iterator = iter(iterable)
        self._random = position["random"]
        if self._refill(state):
            return True
        iterable.load_state_dict(at_first)
        return False

    def _refill(self, state: dict[str, Any]) -> bool:
        """Buffer the saved window again. Returns whether it has the same samples."""
        self._first_id, self._position = state["first_id"], state.get("position", "")
        self._fill(state["buffered"])
        found = self.digest, len(self._samples)
        return not state["buffered"] or found == (state["digest"], state["buffered"])

    def _saved_position(self) -> str:
        """Return the iterable's state as one string, which is empty at the start of a pass."""
        iterable: Any = self._iterable
        if self._iterator is None or not _has_state(iterable):
            return ""
        content = io.BytesIO()
        try:
            torch.save({"dataset": iterable.state_dict(), "random": self._random}, content)
        except (pickle.PicklingError, AttributeError, TypeError, NotImplementedError):
            return ""  # a state that cannot be saved must not stop the training
        return base64.b64encode(zlib.compress(content.getvalue(), 1)).decode()

    def _begin_pass(self, number: int) -> None:
        self._pass, self._pass_start = number, self._first_id
        self._iterator = None
        self._position = ""
        """The iterable's own state before the buffered samples, if it has one."""
        # It gets generators of its own, to read alike on all ranks and wherever windows end.
        with randomness.seeded(key_of("stream", self._seed, number)):
            self._random = randomness.capture()

    def _set_epoch(self) -> None:
        for owner in (self._iterable, getattr(self._iterable, "dataset", None)):
            getattr(owner, "set_epoch", lambda _: None)(self._pass)

    def _items(self) -> Iterator[Any]:
        if self._iterator is None:
            self._set_epoch()
            self._iterator = iter(self._iterable)
        return self._iterator

    def _fill(self, count: int) -> None:
        with randomness.using(self._random):
            samples = list(islice(self._items(), count))
        self._samples = samples[: len(samples) - len(samples) % self._per_step]
        self.digest = fingerprint(self._samples) if self._samples else ""
        if len(set(from_all_ranks((self.digest, len(self._samples))))) > 1:
            raise D3dsError(
                "the iterable dataset gives different samples on different ranks. Give every "
                "rank the whole of it, with one seed; d3ds divides each batch among them."
            )


def _has_state(iterable: Any) -> bool:
    return hasattr(iterable, "state_dict") and hasattr(iterable, "load_state_dict")


def _unpacked(position: str) -> dict[str, Any] | None:
    """Read a saved position, unless it holds objects whose loading could run code."""
    rebuilders = [value.__reduce__()[0] for value in (np.empty(0), np.int64(0))]
    dtypes = {type(np.dtype(code)) for code in "?bBhHiIlLqQefdSU"}
    allowed: list[Any] = [np.ndarray, np.dtype, *rebuilders, *dtypes]
    content = io.BytesIO(zlib.decompress(base64.b64decode(position)))
    try:
        with torch.serialization.safe_globals(allowed):
            return dict(torch.load(content, map_location="cpu", weights_only=True))
    except pickle.UnpicklingError:
        return None
