"""What a report costs, in time and bytes, on a synthetic run of 100,000 windows."""

import json
import tempfile
from collections import deque
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from d3ds.bench.figures import Figure, Options, figure, in_turns
from d3ds.report.page import write_report
from d3ds.run.timeline import append_event
from d3ds.store.log import Commit, line_of
from d3ds.store.reader import STORE_NAME
from d3ds.store.writer import StoreWriter
from d3ds.window import Arrays

_LENGTH, _BATCH = 60, 32
_SOURCES = [f"source {number}" for number in range(12)]


def run(options: Options) -> list[Figure]:
    windows = 50 if options.quick else 100_000
    with tempfile.TemporaryDirectory(dir=".") as scratch:
        folder = Path(scratch)
        write_long_run(folder, windows)
        report, parse = partial(write_report, folder), partial(_parse, folder)
        seconds = in_turns({"report": report, "parse": parse}, 3)
        size = (folder / "report.html").stat().st_size
    name = f"a report on {windows:,} windows of {_LENGTH} steps"
    return [
        figure(f"{name}: seconds", seconds["report"]),
        figure("time over that of json.loads on its metrics", seconds["report"] / seconds["parse"]),
        figure("its size in MB", size / 1e6),
    ]


def _parse(folder: Path) -> None:
    with (folder / "metrics.jsonl").open("rb") as file:
        deque(map(json.loads, file), maxlen=0)


def write_long_run(folder: Path, windows: int, steps_per_line: int = 1) -> None:
    """Write a run whose windows all share the first one's chunks, with a random matrix."""
    steps = windows * _LENGTH
    write_config(folder, {"train": "-"}, steps)
    sources = [[name, 100] for name in _SOURCES]
    for step in range(0, steps, max(steps // 1000, 1)):
        append_event(folder, "start", step=step, ranks=64, date="2000-01-01")
    append_event(folder, "stage", name="", first_step=0, steps=steps, sources=sources)
    append_event(folder, "clock", step=steps, train_seconds=2 * steps, schedule_seconds=steps)
    by_source = ', "train": ' + json.dumps(dict.fromkeys(_SOURCES, 2.5))
    with (folder / "metrics.jsonl").open("w") as file:
        for step in range(steps_per_line, steps + 1, steps_per_line):
            fields = (
                f'"step": {step}, "loss": {2 + step**-0.3}, "lr": 3e-4, "tokens": {4096 * step}'
            )
            file.write(f"{{{fields}{by_source * (step % 10 == 0)}}}\n")
    generator = np.random.default_rng(0)
    noise = generator.normal(size=(_LENGTH, _LENGTH)).astype(np.float32)
    arrays = {
        "samples": generator.integers(100 * len(_SOURCES), size=(_LENGTH, _BATCH)),
        "order": generator.permutation(_LENGTH),
        "advantage": noise - noise.T,
    }
    write_store(folder / STORE_NAME, windows, [arrays])


def write_config(folder: Path, data: dict[str, Any], steps: int) -> None:
    """Make `folder` pass for a run of `d3ds train`."""
    config = {"model": {"architecture": "llama"}, "data": data, "output": str(folder)}
    (folder / "config.yaml").write_text(json.dumps(config | {"train": {"steps": steps}}))
    (folder / "run.json").write_text("{}")


def write_store(root: Path, windows: int, distinct: list[Arrays]) -> None:
    """Write a store that repeats the `distinct` windows in turn, by links to their chunks."""
    length, batch_size = distinct[0]["samples"].shape
    writer = StoreWriter(root, {"window": length, "sketch_dim": 1, "batch_size": batch_size}, None)
    writer.reserve(windows)
    seconds = {"probe": 50.0, "sketch": 5.0, "solve": 0.5}
    for window, arrays in enumerate(distinct):
        writer.append(
            Commit(window, window * length, length, "", {}, [], None, seconds), arrays, {}
        )
    writer.record_trained(windows * length)
    writer.close()
    firsts = list(map(writer.commit, range(len(distinct))))
    with writer.log.path.open("ab") as log:
        for window in range(len(firsts), windows):
            same = firsts[window % len(firsts)]
            log.write(line_of(replace(same, window=window, first_step=window * length)))
            for name, value in distinct[same.window].items():
                suffix = ".0" * value.ndim
                (root / name / f"c.{window}{suffix}").symlink_to(f"c.{same.window}{suffix}")
