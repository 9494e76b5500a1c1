"""What a report costs, in time and bytes, on a made-up run of 100,000 windows."""

import json
import tempfile
from collections import deque
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from d3ds.bench.figures import Figure, Options, figure, in_turns
from d3ds.report.page import write_report
from d3ds.run.timeline import append_event
from d3ds.store.log import Commit, line_of
from d3ds.store.reader import STORE_NAME
from d3ds.store.writer import StoreWriter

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
        figure("its size in MB", size / 1e6, "< 5"),
    ]


def _parse(folder: Path) -> None:
    with (folder / "metrics.jsonl").open("rb") as file:
        deque(map(json.loads, file), maxlen=0)


def write_long_run(folder: Path, windows: int, steps_per_line: int = 1) -> None:
    """All windows share the chunks of the first, whose matrix is noise."""
    steps = windows * _LENGTH
    config = {"model": {"architecture": "llama"}, "data": {"train": "-"}, "output": str(folder)}
    (folder / "config.yaml").write_text(json.dumps(config | {"train": {"steps": steps}}))
    (folder / "run.json").touch()
    sources = [[name, 100] for name in _SOURCES]
    for step in range(0, steps, max(steps // 1000, 1)):
        append_event(folder, "start", step=step, ranks=64, date="2000-01-01")
    append_event(folder, "stage", name="", first_step=0, steps=steps, sources=sources)
    append_event(folder, "clock", step=steps, train_seconds=2 * steps, schedule_seconds=steps)
    by_source = ', "train": ' + json.dumps(dict.fromkeys(_SOURCES, 2.5))
    with (folder / "metrics.jsonl").open("w") as file:
        for step in range(steps_per_line, steps + 1, steps_per_line):
            own = f'"step": {step}, "loss": {2 + step**-0.3}, "lr": 3e-4, "tokens": {4096 * step}'
            file.write(f"{{{own}{by_source * (step % 10 == 0)}}}\n")
    _write_store(folder / STORE_NAME, windows)


def _write_store(root: Path, windows: int) -> None:
    generator = np.random.default_rng(0)
    noise = generator.normal(size=(_LENGTH, _LENGTH)).astype(np.float32)
    arrays = {
        "samples": generator.integers(100 * len(_SOURCES), size=(_LENGTH, _BATCH)),
        "order": generator.permutation(_LENGTH),
        "advantage": noise - noise.T,
    }
    writer = StoreWriter(root, {"window": _LENGTH, "sketch_dim": 1, "batch_size": _BATCH}, None)
    writer.reserve(windows)
    first = Commit(0, 0, _LENGTH, "", {}, [], None, {"probe": 50.0, "sketch": 5.0, "solve": 0.5})
    writer.append(first, arrays, {})
    writer.record_trained(windows * _LENGTH)
    writer.close()
    with writer.log.path.open("ab") as log:
        for window in range(1, windows):
            log.write(line_of(replace(first, window=window, first_step=window * _LENGTH)))
    for chunk in list(root.glob("*/c.0.*")):
        for window in range(1, windows):
            chunk.with_name(chunk.name.replace("c.0", f"c.{window}")).symlink_to(chunk.name)
