"""Selection by loss: each step draws `oversample` times its batch, and keeps one batch of it."""

import numpy as np
from pydantic import Field

from d3ds.errors import D3dsError
from d3ds.policies.base import Plan, Policy
from d3ds.window import RunInfo, Window


class _ByLoss(Policy):
    """Keeps the candidates with the lowest `keys`; among equals, the first drawn."""

    kind = "select"
    needs = ("sample_loss",)

    def keys(self, losses: np.ndarray, window: Window) -> np.ndarray:
        raise NotImplementedError

    def plan(self, window: Window) -> Plan:
        keys = self.keys(window["sample_loss"], window)
        return Plan(selection=keys.argsort(axis=1, kind="stable"))


class HighLoss(_ByLoss):
    """Keeps the samples with the highest loss."""

    def keys(self, losses: np.ndarray, window: Window) -> np.ndarray:
        return -losses


class ModerateLoss(_ByLoss):
    """Keeps the samples nearest to the median loss of the step's candidates."""

    def keys(self, losses: np.ndarray, window: Window) -> np.ndarray:
        ranks = losses.argsort(axis=1, kind="stable").argsort(axis=1)
        return np.abs(ranks - (ranks.shape[1] - 1) / 2)


class SelfPaced(_ByLoss):
    """Keeps the first samples drawn under a rising loss threshold, then the next lowest."""

    threshold: tuple[float, float] | None = Field(
        None,
        description="The highest loss at the first and the last step. Default: a rising quantile.",
    )

    def check(self, run: RunInfo) -> None:
        if run.is_iterable and run.steps is None:
            raise D3dsError("on an iterable dataset, the policy 'self_paced' needs steps")

    def keys(self, losses: np.ndarray, window: Window) -> np.ndarray:
        if self.threshold is None:  # from the share that fills a batch, to all
            shares = 1 - (1 - window.progress) * (1 - 1 / window.oversample)
            limits = np.array([np.quantile(*pair) for pair in zip(losses, shares, strict=True)])
        else:
            limits = np.interp(window.progress, [0, 1], self.threshold)
        return np.maximum(losses - limits[:, None], 0)
