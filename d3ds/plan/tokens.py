"""Reading samples' tokens for a policy, in the training thread or a window ahead in another."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

import numpy as np

from d3ds import randomness
from d3ds.data.samples.targets import TokensFn, read_targets
from d3ds.plan.team import Team
from d3ds.rows import pieces_in

T = TypeVar("T")
TRIAL_SAMPLES = 32


class TokenReader:
    """What a policy calls as `window.tokens`."""

    def __init__(self, dataset: Any, tokens_fn: TokensFn | None) -> None:
        self._dataset, self._tokens_fn = dataset, tokens_fn
        self.may_run_ahead = False
        self._sample_tokens: float | None = None

    def __call__(self, ids: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        return read_targets(self._dataset, np.ravel(ids), self._tokens_fn)

    def check(self, ids: np.ndarray, team: Team) -> None:
        """Read some samples: to fail early, and to learn whether a second thread may read."""
        self.may_run_ahead, self._sample_tokens = team.on_rank_zero(lambda: self._try(ids))

    def sample_tokens(self, ids: np.ndarray) -> float:
        """Return a typical sample's length: from `check`, or else from the first of `ids`."""
        if self._sample_tokens is not None:
            return self._sample_tokens / pieces_in(ids)
        with randomness.seeded(0):
            return self._mean_length(np.ravel(ids)[:TRIAL_SAMPLES])

    def _try(self, ids: np.ndarray) -> tuple[bool, float]:
        with randomness.seeded(0):
            before = randomness.capture()
            length = self._mean_length(ids)
            # In a second thread, a dataset that draws random numbers would take training's.
            return randomness.capture() == before, length

    def _mean_length(self, ids: np.ndarray) -> float:
        return len(self(ids)[0]) / len(ids)


def in_background(work: Callable[[], T]) -> Future[T]:
    executor = ThreadPoolExecutor(1, "d3ds-plan-ahead")
    future = executor.submit(work)
    executor.shutdown(wait=False)
    return future
