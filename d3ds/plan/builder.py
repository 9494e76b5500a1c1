"""Building one plan for a window from those of a list of policies."""

import re
from collections.abc import Mapping
from itertools import chain
from typing import Any

import numpy as np

from d3ds.errors import D3dsError
from d3ds.policies.base import Plan
from d3ds.store.reader import CODE_ARRAYS
from d3ds.window import Arrays, ArraySpec

_BY_STEP = ArraySpec(("steps",), "int64")
_OWN_ARRAYS = dict.fromkeys(
    ("order", "shadow_order", "grouping", "selection", *CODE_ARRAYS, *chain(*CODE_ARRAYS.values())),
    _BY_STEP,
)


class PlanBuilder:
    """Applies plans in turn, and refuses any that would lose or repeat a sample."""

    def __init__(self, drawn: np.ndarray, batch_size: int, memory: Arrays) -> None:
        self._drawn, self._batch_size = drawn, batch_size
        self._kept = drawn
        """The rows after selection."""
        self._grouping: np.ndarray | None = None
        self.order = np.arange(len(drawn))
        """The order that the last policy gave its batches. Earlier orders are in the grouping."""
        self.memory = dict(memory)
        self.fallback: str | None = None
        self.arrays: Arrays = {}
        self.specs: dict[str, ArraySpec] = dict(_OWN_ARRAYS)

    @property
    def batches(self) -> np.ndarray:
        """The sample ids [L, B] in training order, as far as it is planned."""
        rows = self._kept if self._grouping is None else self._kept.ravel()[self._grouping]
        return rows[self.order]

    def apply(
        self, name: str, plan: Plan, measured: Arrays, specs: Mapping[str, ArraySpec]
    ) -> None:
        """Apply the plan that the policy `name` made for `batches`."""
        if not isinstance(plan, Plan):
            raise D3dsError(f"{name}: plan() should return a d3ds.Plan, not {type(plan).__name__}")
        if plan.fallback:
            self.fallback = str(plan.fallback)
            self.select(name, None)
            return
        self.select(name, plan.selection)
        steps, size = self._kept.shape
        if (self.order != np.arange(steps)).any():
            self._regroup(np.arange(steps * size).reshape(steps, size)[self.order])
        if plan.grouping is not None:
            self._regroup(_permutation(f"{name}: grouping", plan.grouping, (steps, size)))
        given = np.arange(steps) if plan.order is None else plan.order
        self.order = _permutation(f"{name}: order", given, (steps,))
        for key, value in (measured | plan.findings).items():
            if key in specs and not specs[key].stored:
                continue
            # An earlier policy of the list may have measured the same of other batches.
            stored_as = _checked_name(name, key)
            while stored_as in self.arrays:
                stored_as += "_again"
            self.arrays[stored_as] = _numbers(name, key, value)
            if key in specs:
                self.specs[stored_as] = specs[key]
        for key, value in plan.memory.items():
            # A checkpoint gives them back in these types, and a resumed run must plan alike.
            numbers = _numbers(name, key, value)
            exact = numbers.astype(np.float64 if numbers.dtype.kind == "f" else np.int64)
            self.memory[_checked_name(name, key)] = exact
            if key in specs:
                self.specs[key] = specs[key]
        for key in self.memory.keys() & self.arrays.keys():
            raise D3dsError(f"{name}: '{key}' names both a memory and another array; rename one")

    def select(self, name: str, selection: np.ndarray | None) -> None:
        """Cut each row of candidates down to a batch. With no selection, the first drawn stay."""
        steps, drawn = self._kept.shape
        if drawn == self._batch_size:
            if selection is not None:
                raise D3dsError(
                    f"{name}: only a policy with kind = 'select' can return a selection"
                )
            return
        if selection is not None:
            self.arrays["selection"] = _completed(name, selection, steps, self._batch_size, drawn)
            self._kept = np.take_along_axis(self._kept, self.arrays["selection"], 1)
        self._kept, self.arrays["left_out"] = np.split(self._kept, [self._batch_size], axis=1)

    def to_store(self, shadow: bool) -> Arrays:
        """Return all the window's arrays. `samples` is what will be trained."""
        arrays = {"samples": self.batches, "order": self.order} | self.memory | self.arrays
        if self._grouping is not None:
            arrays["grouping"] = self._grouping
        if shadow:
            arrays["samples"], left_out = np.split(self._drawn, [self._batch_size], axis=1)
            arrays |= {"order": np.arange(len(self.order)), "shadow_order": self.order}
            if "left_out" in arrays:
                arrays["left_out"] = left_out
        return arrays

    def _regroup(self, places: np.ndarray) -> None:
        self._grouping = places if self._grouping is None else self._grouping.ravel()[places]


def _permutation(what: str, given: Any, shape: tuple[int, ...]) -> np.ndarray:
    places, count = np.asarray(given), int(np.prod(shape))
    is_whole = places.shape == shape and places.dtype.kind in "iu"
    if not (is_whole and np.array_equal(np.sort(places, axis=None), np.arange(count))):
        raise D3dsError(
            f"{what} should have the shape {shape} and hold each of 0 to {count - 1} once, or "
            f"samples would be lost. It is {np.array2string(places, threshold=20)}."
        )
    return places.astype(np.int64)


def _completed(name: str, given: Any, steps: int, batch_size: int, drawn: int) -> np.ndarray:
    """Append to each row of a selection the places that it leaves out."""
    places = np.asarray(given)
    if places.ndim != 2 or len(places) != steps or places.shape[1] < batch_size:
        raise D3dsError(
            f"{name}: selection should have {steps} rows of at least {batch_size} places, "
            f"and has the shape {places.shape}"
        )
    rows = (np.append(row, np.setdiff1d(np.arange(drawn), row)) for row in places)
    return np.stack([_permutation(f"{name}: a row of selection", row, (drawn,)) for row in rows])


def _checked_name(policy: str, key: str) -> str:
    if key in (*_OWN_ARRAYS, "log") or not re.fullmatch(r"[A-Za-z]\w{0,39}", str(key), re.ASCII):
        raise D3dsError(
            f"{policy}: an array cannot be named {key!r}. Use up to 40 letters, digits and _, "
            f"and none of {', '.join(_OWN_ARRAYS)}, log."
        )
    return key


def _numbers(policy: str, key: str, value: Any) -> np.ndarray:
    array = np.array(value)
    if array.dtype.kind not in "biuf":
        raise D3dsError(f"{policy}: '{key}' should hold numbers, not {array.dtype}")
    return array if array.dtype.kind == "f" else array.astype(np.int64)
