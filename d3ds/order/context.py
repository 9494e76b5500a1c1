"""`context_ramp`: short rows at first, made by cutting samples and spreading their pieces.

Most of the gain comes from the spreading. A step then holds text from many more places than the
same tokens in whole samples would.
"""

from fractions import Fraction

import numpy as np

from d3ds.config.train import ContextRampConfig
from d3ds.order.segments import ByStep, Segments
from d3ds.order.shuffle import permute
from d3ds.rows import MOST_PIECES, row_ids
from d3ds_kernels.hashing import key_of


def ramp_steps(ramp: ContextRampConfig, sizes: ByStep[int], seq_len: int, steps: int) -> int:
    """Return the step from which the context is full, in a stage of `steps` with these batches."""
    if ramp.tokens:
        return Segments(sizes).step_after(0, Fraction(ramp.tokens, seq_len))
    return ramp.steps or max(round(ramp.DEFAULT_SHARE * steps), 1)


def ramped_pieces(start: int, seq_len: int, steps: int) -> list[tuple[int, int]]:
    """Return the pieces to a sample by step. The context doubles, at even intervals of `steps`."""
    counts = [1]
    while seq_len % (2 * counts[0]) == 0 and start <= seq_len // (2 * counts[0]):
        counts.insert(0, 2 * counts[0])
    counts = [count for count in counts if count <= MOST_PIECES]
    by_step = {steps * n // max(len(counts) - 1, 1): count for n, count in enumerate(counts)}
    return list(by_step.items())


def spread(samples: np.ndarray, pieces: int, key: int | None) -> np.ndarray:
    """Cut a window [steps, B] into pieces [steps, B * pieces], and deal them over its steps.

    The pieces of a sample go to different steps, as far as the window has enough. They stay in
    their sample's columns, so each step keeps its sources' shares. With no `key`, nothing moves.
    """
    steps, width = samples.shape
    shifts = np.zeros((width, pieces), np.int64)
    if key is not None:
        noise = permute(np.arange(width * steps), width * steps, key_of("spread", key))
        shifts = np.argsort(noise.reshape(width, steps), axis=1)[:, np.arange(pieces) % steps]
    rows = (np.arange(steps)[:, None, None] + shifts) % steps
    taken = samples[rows, np.arange(width)[:, None]]
    return row_ids(taken, pieces + np.arange(pieces)).reshape(steps, -1)
