"""The processes that plan together."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from d3ds.backends.ranks import from_all_ranks, on_all_ranks, on_rank_zero, rank, world_size
from d3ds.policies.base import Plan
from d3ds.stopwatch import clock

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
            stopped = clock.stopped()
            by_rank = from_all_ranks(on_all_ranks(lambda: (work(), clock.stopped() - stopped)))
            # All ranks have waited for the one that compiled longest.
            clock.leave_out(max(seconds for _, seconds in by_rank) - by_rank[rank()][1])
            return {lane: plan for plans, _ in by_rank for lane, plan in plans.items()}

        return cls(rank() == 0, on_rank_zero, lambda n, _: n % world_size() == rank(), gather)
