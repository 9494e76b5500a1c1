"""`policy: balance` on tokens: its speed, and how time and memory grow with the window."""

from functools import partial

import numpy as np

from d3ds.bench.figures import Figure, Options, figure, peak_bytes, seconds_of
from d3ds.data.targets import read_targets
from d3ds.policies.balance import Balance
from d3ds.window import Window

_VOCABULARY = 50_000


def run(options: Options) -> list[Figure]:
    batch_size, length = (8, 64) if options.quick else (1024, 2048)
    text = np.random.default_rng(0).zipf(1.1, 2000 * length) % _VOCABULARY
    # Overlapping slices stand in for a corpus, so that the corpus takes no memory.
    dataset = np.lib.stride_tricks.sliding_window_view(text, length)[::31]

    def plan(steps: int) -> None:
        samples = np.random.default_rng(0).permutation(len(dataset))[: steps * batch_size]
        window = Window(samples.reshape(steps, -1), tokens=partial(read_targets, dataset))
        Balance().plan(window)

    plan(1)
    figures = []
    for steps in (30, 60):
        with peak_bytes() as peak:
            seconds = seconds_of(partial(plan, steps))
            where = f"{steps} x {batch_size} sequences of {length} tokens"
            speed = steps * batch_size * length / 1e6 / seconds
            figures.append(figure(f"{where}: million tokens a second, on one core", speed, ">= 3"))
            figures.append(figure(f"{where}: MB of memory", peak() / 1e6))
    return figures
