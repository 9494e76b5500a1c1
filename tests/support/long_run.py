"""A synthetic run of any length, with restarts and advantage matrices, for the report's tests."""

import json

import numpy as np

from d3ds.bench.spikes import write_config, write_store
from d3ds.run.timeline import append_event
from d3ds.store.reader import STORE_NAME

_LENGTH, _BATCH = 60, 32
_SOURCES = [f"source {number}" for number in range(12)]


def write_long_run(folder, windows, steps_per_line=1):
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
