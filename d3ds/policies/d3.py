"""D3 (arXiv 2605.31164): estimate which batch of each pair should go first, then solve."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from types import MappingProxyType
from typing import Any

import numpy as np

from d3ds.config.policies import HUTCHINSON_KEYS, D3Settings, EstimatorName, default_estimator
from d3ds.errors import D3dsError
from d3ds.policies.base import Plan, Policy, settings_of
from d3ds.policies.diagnostics import cosine
from d3ds.policies.estimators import ESTIMATORS, Estimate
from d3ds.policies.solvers import solve
from d3ds.window import Arrays, ArraySpec, Measurement, RunInfo, Window

_LONGEST_WINDOW = 16_384  # S is then 2 GB in float64


class D3(D3Settings, Policy):
    """Order the batches so that each comes before those whose loss its step disturbs least.

    An estimator gives the advantage matrix S, where S[i, j] > 0 means that batch i should go
    before batch j. A solver then finds an order that goes against as little of S as it can.
    """

    arrays = MappingProxyType(
        {
            "advantage": ArraySpec(("steps", "steps")),
            "pooled_curvature": ArraySpec(("sketch_dim",), "float64"),
        }
    )

    @property
    def _estimator(self) -> EstimatorName:
        return self.estimator or default_estimator(vars(self))

    @cached_property
    def needs(self) -> Sequence[Measurement]:  # type: ignore[override]
        from d3ds.measure import curvature, gradients, hutchinson

        gradient = gradients.Gradients(self.precondition)
        match self._estimator:
            case "hutchinson":
                probed = (self.probes, self.probed_batches, self.probe_share)
                return [gradient, hutchinson.Hutchinson(*probed, repeats=self.shrinkage is None)]
            case "secant":
                return [curvature.Secant(self.precondition, self.probe_share)]
            case "lookahead":
                return [curvature.Lookahead(self.precondition)]
            case "commutator":
                return [curvature.Commutator()]
            case "adam":
                return [gradient, gradients.SecondMoment()]
        return [gradient]

    @classmethod
    def from_settings(cls, schedule: Mapping[str, Any]) -> "D3":
        """Build it from its keys of a schedule, whichever policy that schedule names."""
        return cls(
            **{key: schedule[key] for key in settings_of(cls).model_fields if key in schedule}
        )

    def unused_settings(self) -> set[str]:
        unused = set() if self._estimator == "hutchinson" else set(HUTCHINSON_KEYS)
        if self._estimator not in ("hutchinson", "secant"):
            unused.add("probe_share")
        return unused | {"precondition"} if self.estimator == "commutator" else unused

    def details(self) -> list[str]:
        return [self._estimator, self.solver]

    def check(self, run: RunInfo) -> None:
        if run.window > _LONGEST_WINDOW:
            raise D3dsError(
                f"window: D3 compares every pair of batches, and orders at most "
                f"{_LONGEST_WINDOW:,} at once. Choose a shorter window."
            )

    def estimate(self, window: Window) -> Estimate:
        return ESTIMATORS[self._estimator](window, self)

    def plan(self, window: Window) -> Plan:
        estimate = self.estimate(window)
        # Solved as it is stored, so that solving a stored window again gives the same order.
        with np.errstate(over="ignore"):
            advantage = estimate.advantage.astype(np.float32)
        if not np.isfinite(advantage).all():
            return Plan(fallback="the advantage matrix is not finite")
        findings = {"advantage": advantage, **self._agreement(window)}
        order = solve(advantage, self.solver, window.seed)
        return Plan(order, findings=findings, memory=estimate.memory)

    def _agreement(self, window: Window) -> Arrays:
        """Return the cosine between the estimates from two independent halves of the sketches."""
        middle = window["gradient_squared"].shape[1] // 2
        if self._estimator in ("secant", "lookahead") or not middle:  # their S is made of losses
            return {}
        halves = []
        for buckets in (slice(middle), slice(middle, None)):
            measured, memory = (
                {name: value[..., buckets] if value.ndim else value for name, value in part.items()}
                for part in (window.measured, window.memory)
            )
            halves.append(self.estimate(replace(window, measured=measured, memory=memory))[0])
        return {"agreement": np.array(cosine(*halves), np.float32)}
