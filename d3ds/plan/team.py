"""The processes that plan together."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from d3ds.backends.ranks import from_all_ranks, on_all_ranks, on_rank_zero, rank, world_size
from d3ds.policies.base import Plan

LanePlans = dict[int, Plan]
"""The plans of some lanes, each under its lane's first column."""


@dataclass(frozen=True)
class Team:
    """How planning is shared. By default one process does it all, and needs no process group."""

    is_rank_zero: bool = True
    on_rank_zero: Callable[[Callable[[], Any]], Any] = lambda work: work()
    """Runs the work on rank 0, and returns its result on all ranks."""
    plans_lane: Callable[[int, range], bool] = lambda number, columns: True
    """Tells whether this process plans a lane, given its number in the run and its columns."""
    gather: Callable[[Callable[[], LanePlans]], LanePlans] = lambda work: work()
    """Runs the work on all ranks, and returns the plans of all."""

    @classmethod
    def of_all_ranks(cls) -> "Team":
        """The ranks take the lanes in turn."""

        def gather(work: Callable[[], LanePlans]) -> LanePlans:
            by_rank = from_all_ranks(on_all_ranks(work))
            return {lane: plan for plans in by_rank for lane, plan in plans.items()}

        return cls(rank() == 0, on_rank_zero, lambda n, _: n % world_size() == rank(), gather)
