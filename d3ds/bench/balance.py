"""`policy: balance` on tokens: its speed on a core, and what one rank of 512 waits and reads."""

import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np
import torch

import d3ds
from d3ds.bench.figures import Figure, Options, figure, peak_bytes, seconds_of
from d3ds.bench.simulated_rank import SAMPLES_PER_RANK, SEQ_LEN, FakeBackend, llama_7b, rank_zero_of
from d3ds.data.samples.targets import read_targets
from d3ds.policies.balance import Balance
from d3ds.window import Window

_VOCABULARY = 50_000
_POOLS = (1, 8)
_STEP_SECONDS = 0.1  # a 7B model takes about 0.9 s for a rank's share, on an H100
_LANE = 4


class _Text:
    """10^12 tokens of overlapping slices, which take no memory. It counts its reads."""

    def __init__(self) -> None:
        self._tokens = np.random.default_rng(0).zipf(1.1, 2000 * SEQ_LEN) % _VOCABULARY
        self.reads = 0

    def __len__(self) -> int:
        return 10**12 // SEQ_LEN

    def __getitem__(self, index: int) -> dict[str, torch.Tensor]:
        self.reads += 1
        start = index * 7919 % (len(self._tokens) - SEQ_LEN)
        return {"input_ids": torch.from_numpy(self._tokens[start : start + SEQ_LEN])}


def run(options: Options) -> list[Figure]:
    text, figures = _Text(), []
    for pool in _POOLS:
        figures += _on_one_core(text, pool, steps=4 if options.quick else 480)
    for pool in _POOLS:
        figures += _rehearsed(text, pool, options.quick)
    return figures


def _on_one_core(text: _Text, pool: int, steps: int) -> list[Figure]:
    def plan(steps: int) -> None:
        samples = np.arange(steps * _LANE * pool).reshape(steps, -1)
        Balance().plan(Window(samples, tokens=partial(read_targets, text), oversample=pool))

    plan(1)
    with peak_bytes() as peak:
        plan(steps)
        megabytes = peak() / 1e6
    seconds = np.array([seconds_of(partial(plan, steps)) for _ in range(3)])
    speeds = steps * _LANE * pool * SEQ_LEN / 1e6 / seconds
    where = f"pool {pool}, a lane of {steps} x {_LANE} x {SEQ_LEN} tokens"
    return [
        figure(f"{where}: million tokens a second, on one core", speeds),
        figure(f"{where}: MB of memory", megabytes),
    ]


def _rehearsed(text: _Text, pool: int, quick: bool) -> list[Figure]:
    """Rank 0 through a short window and two whole ones. A step is a pause, as a GPU's would be."""
    ranks, window, pause = (8, 17, 0) if quick else (512, 480, _STEP_SECONDS)
    with rank_zero_of(ranks), tempfile.TemporaryDirectory(dir=".") as scratch:
        engine, steps = FakeBackend(llama_7b(1)), 16 + 2 * window
        store = Path(scratch, "store")
        scheduler = d3ds.attach(
            engine, text, store=store, policy="balance", pool=pool, window=window, steps=steps
        )
        text.reads, waits = 0, []
        for _ in scheduler:
            waits.append(scheduler.figures["seconds"])
            time.sleep(pause)
            engine.steps += 1
    where = f"pool {pool}, {ranks} ranks"
    reads = text.reads / (steps * SAMPLES_PER_RANK)
    return [
        figure(f"{where}: seconds before the first step", waits[0]),
        figure(f"{where}: seconds at each later window", np.diff(np.unique(waits))),
        figure(f"{where}: samples read for each trained", reads),
    ]
