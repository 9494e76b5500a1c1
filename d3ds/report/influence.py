"""Which domain should go before which, from matrices that compare batches."""

import math
from collections import defaultdict
from dataclasses import dataclass
from itertools import combinations

import numpy as np

from d3ds.report.windows import Ordered

_SIGMAS = 3  # of a sign test; there are up to 28 pairs


@dataclass(frozen=True)
class Edge:
    first: int
    then: int
    strength: float
    """The median over windows, in units of each window's root mean square of S."""
    agreeing: int
    windows: int

    @property
    def is_steady(self) -> bool:
        return 2 * self.agreeing - self.windows >= _SIGMAS * math.sqrt(self.windows)


def domain_edges(windows: list[Ordered]) -> list[Edge]:
    """Fits S = P M P' in each window, where P holds the domains' shares in each batch."""
    found = defaultdict(list)
    for window in windows:
        scale = np.sqrt(np.mean(np.square(window.advantage, dtype=np.float64)))
        if window.shares is None or not scale:
            continue
        present = np.flatnonzero(window.shares.any(axis=0))
        shares = window.shares[:, present]
        if np.linalg.matrix_rank(shares) < len(present):  # the batches are too alike to tell
            continue
        inverse = np.linalg.pinv(shares)
        between = inverse @ window.advantage @ inverse.T / scale
        for (a, first), (b, then) in combinations(enumerate(present.tolist()), 2):
            found[first, then].append(between[a, b])
    edges = []
    for pair, values in found.items():
        middle = float(np.median(values))
        agreeing = int((np.array(values) * middle > 0).sum())
        first, then = pair if middle > 0 else pair[::-1]
        edges.append(Edge(first, then, abs(middle), agreeing, len(values)))
    return edges
