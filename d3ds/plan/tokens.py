"""Reading samples' tokens for a policy, in the training thread or a window ahead in another."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

import numpy as np

from d3ds import randomness
from d3ds.data.targets import TokensFn, read_targets

T = TypeVar("T")
_TRIAL_SAMPLES = 32


class TokenReader:
    """What a policy calls as `window.tokens`."""

    def __init__(self, dataset: Any, tokens_fn: TokensFn | None) -> None:
        self._dataset, self._tokens_fn = dataset, tokens_fn
        self.may_run_ahead = False

    def __call__(self, ids: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        return read_targets(self._dataset, np.ravel(ids), self._tokens_fn)

    def check(self) -> None:
        """Read a few samples: to fail early, and to learn whether a second thread may read."""
        with randomness.seeded(0):
            before = randomness.capture()
            self(np.linspace(0, len(self._dataset) - 1, _TRIAL_SAMPLES).astype(int))
            # A dataset that draws random numbers would take training's.
            self.may_run_ahead = randomness.capture() == before


def in_background(work: Callable[[], T]) -> Future[T]:
    executor = ThreadPoolExecutor(1, "d3ds-plan-ahead")
    future = executor.submit(work)
    executor.shutdown(wait=False)
    return future
