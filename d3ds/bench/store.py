"""Whether committing a window and resuming cost more in a long store than in a short one."""

import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np

from d3ds.bench.figures import Figure, Options, figure, in_turns
from d3ds.store.log import Commit
from d3ds.store.writer import StoreWriter

_IDENTITY = {"window": 60, "sketch_dim": 100, "batch_size": 8}
_ROUNDS = 41


def run(options: Options) -> Iterator[Figure]:
    short, long = (3, 20) if options.quick else (100, 10_000)
    with tempfile.TemporaryDirectory(dir=".") as scratch:  # the temporary folder may be in memory
        roots = {str(windows): Path(scratch, str(windows)) for windows in (short, long)}
        writers = {name: StoreWriter(root, _IDENTITY, None) for name, root in roots.items()}
        for name, writer in writers.items():
            writer.reserve(int(name) + _ROUNDS)
            for _ in range(int(name)):
                _commit(writer)
        commits = in_turns({name: partial(_commit, w) for name, w in writers.items()}, _ROUNDS)
        for writer in writers.values():
            writer.close()
        resumes = in_turns({name: partial(_resume, root) for name, root in roots.items()}, _ROUNDS)
    for work, seconds in {"commit": commits, "resume": resumes}.items():
        few, many = seconds[str(short)], seconds[str(long)]
        yield figure(f"{work} at {short} windows: milliseconds", 1e3 * few)
        yield figure(f"{work} at {long:,} windows: time over that", many / few)


def _commit(writer: StoreWriter) -> None:
    window, generator = len(writer.log), np.random.default_rng(0)
    arrays: dict[str, np.ndarray] = {
        "samples": np.arange(480).reshape(60, 8),
        "gradient": generator.random((60, 100), np.float32),
    }
    writer.append(Commit(window, 60 * window, 60, "", {}, [], None, {}), arrays, {})


def _resume(root: Path) -> None:
    """Do all that a resumed run does with its store: lock it, check it, and read the last plan."""
    writer = StoreWriter(root, _IDENTITY, None)
    writer.read(writer.commit(len(writer.log) - 1), "samples")
    writer.close()
