"""Running a schedule's policies on a window that has been drawn."""

from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np

from d3ds import randomness
from d3ds.console import log
from d3ds.plan.builder import PlanBuilder
from d3ds.plan.lanes import Lanes
from d3ds.plan.position import digest
from d3ds.plan.schedule import NamedPolicy, Schedule
from d3ds.plan.team import Team
from d3ds.plan.tokens import TokenReader, in_background
from d3ds.policies.base import Plan
from d3ds.rows import pieces_in
from d3ds.stopwatch import Stopwatch
from d3ds.window import Arrays, Measurement, Window


@dataclass
class PolicyRunner:
    """Measures a window for each policy in turn, and applies that policy's plan.

    All ranks take part in measuring. Rank 0 plans, except for a policy with lanes, of which each
    rank plans its share.
    """

    schedule: Schedule
    tokens: TokenReader | None = None
    """Needed if a policy reads tokens."""
    measure: Callable[[Sequence[Measurement], Window], Arrays] | None = None
    """Needed if a policy needs the model."""
    team: Team = field(default_factory=Team)
    stopwatch: Stopwatch = field(default_factory=Stopwatch)
    shortest: int = 2
    """Shorter windows stay as they were drawn, but for a selector's choice."""
    _ahead: dict[str, Future[Any]] = field(default_factory=dict)

    @property
    def plans_ahead(self) -> bool:
        """Whether the first policy may plan the next window in a second thread."""
        first, may_read = self.schedule.policies[0], self.tokens and self.tokens.may_run_ahead
        return bool(first.policy.plans_ahead and not first.measurements and may_read)

    def start_ahead(self, drawn: Window, index: int) -> None:
        """Start the first policy on the next window. `run` picks its plan up."""
        first, window = self.schedule.policies[0], self._for_policy(drawn)
        if len(window) < self.shortest or _key_of(window) in self._ahead:
            return
        if first.lane_tokens is not None:
            work: Callable[[], Any] = self._lanes(first, window, index).plan_ahead
            self._ahead = {_key_of(window): in_background(work)}
        elif self.team.is_rank_zero:
            self._ahead = {_key_of(window): in_background(partial(first.policy.plan, window))}

    def choose(self, drawn: Window, index: int) -> tuple[np.ndarray, Arrays]:
        """Let the first policy choose from its pool. Return its batches, and what to store."""
        builder = self.run(drawn, index, self.schedule.policies[:1])
        stored = {"left_out": builder.arrays["left_out"]} if self.team.is_rank_zero else {}
        return self.team.on_rank_zero(lambda: builder.batches), stored

    def run(
        self, drawn: Window, index: int, policies: Sequence[NamedPolicy] | None = None
    ) -> PlanBuilder:
        """Plan window number `index`. The builder that it returns holds the plan on rank 0 only."""
        policies, size = policies or self.schedule.policies, drawn.batch_size
        if len(drawn) < self.shortest:
            policies = [named for named in policies if named.policy.kind == "select"]
        if not self.schedule.is_measured(index, size // pieces_in(drawn.samples)):
            policies = [named for named in policies if not named.measurements]
        builder = PlanBuilder(drawn.samples, size, drawn.memory)
        if self.schedule.policies[0] not in policies:  # no policy will choose among the candidates
            builder.select("", None)
        batches, memory = builder.batches, builder.memory
        for named in policies:
            oversample = batches.shape[1] // size
            window = replace(drawn, samples=batches, memory=memory, oversample=oversample)
            window = self._for_policy(window)
            if named.measurements:
                assert self.measure is not None
                window = replace(window, measured=self.measure(named.measurements, window))
            solve: Callable[[], Plan] = partial(self._plan, named, window)
            if named.lane_tokens is not None:
                solve = self._plan_in_lanes(named, window, index)
            apply = partial(self._apply, named, solve, window, builder, index)
            batches, memory = self.team.on_rank_zero(apply)
        return builder

    def _for_policy(self, window: Window) -> Window:
        """Copy the arrays, so that no policy can change what is trained or remembered."""
        memory = {name: value.copy() for name, value in window.memory.items()}
        tokens = self.tokens or window.tokens
        return replace(window, samples=window.samples.copy(), memory=memory, tokens=tokens)

    def _apply(
        self,
        named: NamedPolicy,
        solve: Callable[[], Plan],
        window: Window,
        builder: PlanBuilder,
        index: int,
    ) -> tuple[np.ndarray, Arrays]:
        with self.stopwatch("solve"):
            plan = solve()
        specs = {name: spec for each in named.measurements for name, spec in each.arrays.items()}
        builder.apply(named.name, plan, window.measured, specs | dict(named.policy.arrays))
        if plan.fallback:
            log.warning("window %d keeps its shuffled order: %s", index, plan.fallback)
        return builder.batches, builder.memory

    def _plan(self, named: NamedPolicy, window: Window) -> Plan:
        for name, value in window.measured.items():
            if not np.isfinite(value).all():
                return Plan(fallback=f"the probe's {name} is not finite")
        if (plan := self._planned_ahead(named, window)) is not None:
            return plan
        exact = {
            name: value.astype(np.float64 if value.dtype.kind == "f" else value.dtype)
            for name, value in window.measured.items()
        }
        with randomness.seeded(window.seed):
            return named.policy.plan(replace(window, measured=exact))

    def _plan_in_lanes(self, named: NamedPolicy, window: Window, index: int) -> Callable[[], Plan]:
        """Plan this rank's lanes now. Return the function with which rank 0 joins all lanes."""
        lanes = self._lanes(named, window, index)
        with self.stopwatch("solve"):
            plans = self.team.gather(lambda: self._planned_ahead(named, window) or lanes.plan())
        return partial(lanes.joined, plans)

    def _lanes(self, named: NamedPolicy, window: Window, index: int) -> Lanes:
        assert self.tokens is not None
        length = self.tokens.sample_tokens(window.samples)
        return Lanes(named.policy, window, index, length, self.team)

    def _planned_ahead(self, named: NamedPolicy, window: Window) -> Any:
        """Return the second thread's result, unless it failed: a dataset may need one thread."""
        is_first = named is self.schedule.policies[0]
        ahead = self._ahead.pop(_key_of(window), None) if is_first else None
        return ahead.result() if ahead is not None and ahead.exception() is None else None


def _key_of(window: Window) -> str:
    return digest(window.samples, window.seed, window.progress)
