"""Skipping the update of steps in `train.skip_steps`, and of outliers. Their batch is used up."""

import math
from collections import deque
from collections.abc import Iterable
from contextlib import AbstractContextManager, nullcontext
from functools import cached_property
from typing import Any

import numpy as np
import torch

from d3ds.backends.base import GradientAccess
from d3ds.backends.choose import backend_for
from d3ds.backends.ranks import sum_over_ranks, world_size
from d3ds.config.train import TrainConfig
from d3ds.errors import D3dsError
from d3ds.train.totals import StepTotals, unreported_norm

RECENT_STEPS = 128
_FEWEST_STEPS = 16
_MOST_OUTLIERS = 8  # among the recent steps; more are a new level, which training must follow
_LISTED, _REPLAYED = "train.skip_steps", "replay"


class Guard:
    """Decides, between a step's last backward pass and its update, whether to drop the update.

    An outlier's loss or gradient norm is `train.skip_outliers` deviations above the mean of the
    recent steps. Those are lines of `metrics.jsonl`, so a resumed run decides alike. Every rank
    calls each method.

    Args:
        recent: The latest lines of metrics, since the stage began or its mix last changed.
        replayed: The steps, counted from 1, that were skipped in the run that this one replays.
    """

    def __init__(
        self,
        engine: Any,
        settings: TrainConfig,
        recent: Iterable[dict[str, Any]],
        replayed: set[int],
    ) -> None:
        self._engine, self._settings, self._replayed = engine, settings, replayed
        self._recent = deque(recent, RECENT_STEPS)
        if settings.skip_steps or settings.skip_outliers or replayed:
            assert self._backend  # refuse an unfit engine now, and not at the step to skip
        has_muon = any(group.get("use_muon") for group in engine.optimizer.param_groups)
        if settings.skip_outliers and has_muon and engine.zero_optimization_stage() in (1, 2):
            raise D3dsError(
                "train.skip_outliers: ZeRO-1 and 2 run Muon in the backward pass, before a step "
                "can be judged. Use ZeRO-0 or 3, or train.skip_steps"
            )

    def passes(self) -> AbstractContextManager[None]:
        """Return a context for a step's passes. Those of a listed step leave no trace."""
        return self._backend.probing() if self._listed() else nullcontext()

    def step(self, totals: StepTotals) -> torch.Tensor | float | None:
        """Take or drop the update, in place of the last `engine.step()`, and note a skip in
        `totals`.

        Returns the gradient norm, or None if the engine reports it.
        """
        reason, norm = self._listed(), None
        if reason or self._settings.skip_outliers:
            measured = self._measure(totals)
            outliers = (name for name, value in measured.items() if self._is_outlier(name, value))
            reason, norm = reason or next(outliers, None), measured["grad_norm"]
        if reason:
            totals.skipped = reason
            self._drop_update()
            return norm
        unreported = unreported_norm(self._engine) if norm is None else norm
        self._engine.step()
        return unreported

    def remember(self, line: dict[str, Any]) -> None:
        self._recent.append(line)

    @cached_property
    def _backend(self) -> GradientAccess:
        backend = backend_for(self._engine)
        if not isinstance(backend, GradientAccess):
            raise D3dsError(f"steps cannot be skipped here: {backend.why_no_gradients}")
        return backend

    def _listed(self) -> str | None:
        step = self._engine.global_steps + 1
        if any(first <= step <= last for first, last in self._settings.skip_steps):
            return _LISTED
        return _REPLAYED if step in self._replayed else None

    def _measure(self, totals: StepTotals) -> dict[str, float]:
        engine, gradients = self._engine, self._backend.gradients()
        norms = [torch.linalg.vector_norm(piece, dtype=torch.float32) for piece in gradients]
        squares = torch.stack(norms).square().sum().item() if norms else 0.0
        loss, squares = sum_over_ranks([totals.sums()[0], squares], engine.device).tolist()
        return {
            "loss": loss / (world_size() * engine.gradient_accumulation_steps()),
            "grad_norm": math.sqrt(squares) / float(getattr(engine.optimizer, "loss_scale", 1)),
        }

    def _is_outlier(self, name: str, value: float) -> bool:
        """A value that is not finite is no outlier: fp16's loss scaler or the loop handles it."""
        lines = [line for line in self._recent if line.get("skipped") not in (_LISTED, _REPLAYED)]
        if sum("skipped" in line for line in lines) <= _MOST_OUTLIERS:
            lines = [line for line in lines if "skipped" not in line]  # or one hides the next
        recent = np.array([line.get(name) for line in lines], float)
        recent = recent[np.isfinite(recent) & (recent > 0)]  # 0 or less: no target, or an overflow
        if len(recent) < _FEWEST_STEPS or not math.isfinite(value):
            return False
        return bool(value > recent.mean() + (self._settings.skip_outliers or 0) * recent.std())

    def _drop_update(self) -> None:
        """Advance the counters as `engine.step()` does, leaving the weights and the optimizer
        alone.
        """
        engine = self._engine
        self._backend.clear_gradients()
        engine.losses = None
        engine.micro_steps += 1
        engine.global_steps += 1
        engine.global_samples += engine.train_batch_size()
        if engine.lr_scheduler is not None:
            engine.lr_scheduler.step()
