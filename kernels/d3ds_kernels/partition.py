"""Bin packing of samples onto ranks and passes, so that the ranks of a pass finish together.

The two that fill take the samples in order of falling cost, and return each one's bin. Bin b is
rank `b % ranks` in pass `b // ranks`. With at least as many samples as bins, none stays empty.
"""

import numpy as np
from numba import njit


@njit(cache=True, nogil=True)
def fill_unpadded(
    costs: np.ndarray, tokens: np.ndarray, ranks: int, passes: int, most_tokens: int
) -> np.ndarray:
    """Fill bins that cost the sum of their samples. Add passes if `most_tokens` needs them.

    Each sample goes to the least loaded rank (longest processing time first). A pass lasts at least
    as long as its costliest sample, so bins are filled to that level, or to an even share of the
    remaining cost.
    """
    bins = np.full(len(costs), -1)
    left, cost_left, tokens_left, pass_index = len(costs), costs.sum(), tokens.sum(), 0
    while left:
        later_bins = max(passes - pass_index - 1, 0) * ranks
        loads, held = np.zeros(ranks), np.zeros(ranks, np.int64)
        level, lightest = cost_left / (later_bins + ranks), 0
        winners = _tournament(ranks)
        for sample in range(len(costs)):
            if bins[sample] >= 0:
                continue
            rank, cost = lightest, costs[sample]
            if loads[rank] == 0:
                level = max(level, cost)
            else:
                can_wait = later_bins > 0 and tokens_left <= later_bins * most_tokens
                if left <= later_bins or (can_wait and loads[rank] + cost > level):
                    continue
                if held[rank] + tokens[sample] > most_tokens:
                    rank = _lightest_with_room(loads, held, most_tokens - tokens[sample])
                    if rank < 0:
                        continue
            bins[sample] = pass_index * ranks + rank
            loads[rank] += cost
            held[rank] += tokens[sample]
            left, cost_left, tokens_left = left - 1, cost_left - cost, tokens_left - tokens[sample]
            lightest = _replay(winners, loads, rank)
        pass_index += 1
    return bins


@njit(cache=True, nogil=True)
def _tournament(ranks: int) -> np.ndarray:
    """Return a binary tree over empty ranks. Each node has the first of the lightest below it."""
    leaves = 1
    while leaves < ranks:
        leaves *= 2
    winners = np.minimum(np.arange(-leaves, leaves), ranks - 1)  # the last rank fills spare leaves
    for node in range(leaves - 1, 0, -1):
        winners[node] = winners[2 * node]
    return winners


@njit(cache=True, nogil=True)
def _replay(winners: np.ndarray, loads: np.ndarray, rank: int) -> int:
    """Update the tournament after a rank's load has grown, and return the lightest rank."""
    node = (len(winners) // 2 + rank) // 2
    while node:
        left, right = winners[2 * node], winners[2 * node + 1]
        winners[node] = left if loads[left] <= loads[right] else right
        node //= 2
    return int(winners[1])


@njit(cache=True, nogil=True)
def _lightest_with_room(loads: np.ndarray, held: np.ndarray, most_held: int) -> int:
    best = -1
    for rank in range(len(loads)):
        if held[rank] <= most_held and (best < 0 or loads[rank] < loads[best]):
            best = rank
    return best


@njit(cache=True, nogil=True)
def fill_padded(
    costs: np.ndarray, tokens: np.ndarray, ranks: int, passes: int, most_tokens: int
) -> np.ndarray:
    """Fill bins whose samples are padded to the longest, so that similar lengths share a bin.

    Bisection finds the least cost of a bin with which the samples fit.
    """
    needed = _cut(costs, tokens, np.inf, most_tokens, 0)[-1] + 1
    count = max(passes, -(-needed // ranks)) * ranks
    low, high = 0.0, costs[0] * len(costs)
    for _ in range(30):
        middle = (low + high) / 2
        if _cut(costs, tokens, middle, most_tokens, 0)[-1] < count:
            high = middle
        else:
            low = middle
    return _cut(costs, tokens, high, most_tokens, count)


@njit(cache=True, nogil=True)
def _cut(
    costs: np.ndarray, tokens: np.ndarray, most_cost: float, most_tokens: int, count: int
) -> np.ndarray:
    """Cut the samples into runs within both bounds. The last go alone, to fill `count` bins."""
    bins, first = np.zeros(len(costs), np.int64), 0
    for sample in range(1, len(costs)):
        size, current = sample - first + 1, bins[sample - 1]
        is_full = size * costs[first] > most_cost or size * tokens[first] > most_tokens
        if is_full or len(costs) - sample < count - current:
            first, current = sample, current + 1
        bins[sample] = current
    return bins


@njit(cache=True, nogil=True)
def join_neighbours(
    sizes: np.ndarray, links: np.ndarray, savings: np.ndarray, most: np.ndarray, fewest: int
) -> tuple[np.ndarray, np.ndarray]:
    """Join neighbours into at least `fewest` groups. Return each one's group, and their sizes.

    A size is a cost and a number of tokens, and no group grows beyond `most`. Link i joins samples
    i and i + 1, and takes `savings[i]` off their sum. The `links` are tried in the given order.
    """
    totals, groups = sizes.copy(), len(sizes)  # a group's total is at its first sample
    other_end, is_first = np.arange(len(sizes)), np.ones(len(sizes), np.bool_)
    for link in links:
        first, last = other_end[link], other_end[link + 1]
        cost = totals[first, 0] + totals[link + 1, 0] - savings[link, 0]
        tokens = totals[first, 1] + totals[link + 1, 1] - savings[link, 1]
        if groups > fewest and cost <= most[0] and tokens <= most[1]:
            totals[first, 0], totals[first, 1] = cost, tokens
            other_end[first], other_end[last] = last, first
            is_first[link + 1], groups = False, groups - 1
    return np.cumsum(is_first) - 1, totals[is_first]


@njit(cache=True, nogil=True)
def common_in_bins(hashes: np.ndarray, bins: np.ndarray) -> np.ndarray:
    """Count the first hashes that each row shares with the row before it in its bin.

    A hash of 0 lies beyond a sample's end, and matches nothing.
    """
    counts, last = np.zeros(len(bins), np.int64), np.full(bins.max() + 1, -1)
    for row in range(len(bins)):
        other, count = last[bins[row]], 0
        while other >= 0 and count < hashes.shape[1]:
            if hashes[row, count] == 0 or hashes[row, count] != hashes[other, count]:
                break
            count += 1
        counts[row], last[bins[row]] = count, row
    return counts
