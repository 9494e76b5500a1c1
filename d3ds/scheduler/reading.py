"""Reading a dataset from the training thread and, a window ahead, from another."""

import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

import numpy as np

from d3ds.data.targets import TokensFn, read_targets
from d3ds.scheduler import randomness

T = TypeVar("T")
_TRIAL_SAMPLES = 32


class SharedDataset:
    """One reader at a time: a user's dataset may hold an open file or a tokenizer."""

    def __init__(self, dataset: Any) -> None:
        self._dataset, self._lock = dataset, threading.Lock()

    def __len__(self) -> int:
        return len(self._dataset)

    def __getitem__(self, index: int) -> Any:
        with self._lock:
            return self._dataset[index]


class TargetReader:
    def __init__(
        self, dataset: SharedDataset, tokens_fn: TokensFn | None, is_stream: bool = False
    ) -> None:
        self._dataset, self._tokens_fn = dataset, tokens_fn
        self.may_run_ahead = not is_stream and not self._draws_random_numbers()

    def _draws_random_numbers(self) -> bool:
        """Another thread would take them from training's."""
        with randomness.seeded(0):
            before = randomness.capture()
            self(np.linspace(0, len(self._dataset) - 1, _TRIAL_SAMPLES).astype(int))
            return randomness.capture() != before

    def __call__(self, ids: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        return read_targets(self._dataset, ids, self._tokens_fn)


def in_background(work: Callable[[], T]) -> Future[T]:
    executor = ThreadPoolExecutor(1, "d3ds-plan-ahead")
    future = executor.submit(work)
    executor.shutdown(wait=False)
    return future
