"""How long `d3ds show`, `spikes` and `report` take on a synthetic run of a million steps."""

import json
import subprocess
import sys
import tempfile
from functools import partial
from glob import escape
from pathlib import Path

import numpy as np

from d3ds.bench.figures import Figure, Options, figure, in_turns
from d3ds.bench.report import write_config, write_store
from d3ds.config.data import DataConfig
from d3ds.data.demo_text import write_demo_text
from d3ds.data.samples.corpus import Corpus, open_parts
from d3ds.data.tokens.tokenizer import load_tokenizer
from d3ds.incident.samples import record_sources
from d3ds.run.timeline import TIMELINE, append_event
from d3ds.store.losses import SAMPLE, STEP, pack_slices, step_checksum
from d3ds.store.reader import LOG, STORE_NAME

_WINDOW, _BATCH, _SEQ_LEN = 50, 32, 128
_DISTINCT_WINDOWS = 8
_BLOCK = 10_000  # steps
_SPIKE_EVERY = 500


def run(options: Options) -> list[Figure]:
    steps = 1000 if options.quick else 1_000_000
    with tempfile.TemporaryDirectory(dir=".") as scratch:
        folder = Path(scratch).resolve()
        worst = write_spiky_run(folder, steps)
        commands: dict[str, list[object]] = {
            "show": ["show", folder, "--step", steps * 2 // 3],
            "spikes": ["spikes", folder],
            "report": ["report", folder],
        }
        works = {
            name: partial(_run, folder / name, arguments) for name, arguments in commands.items()
        }
        seconds = in_turns(works, 1 if options.quick else 3)
        first = json.loads((folder / "spikes").read_text().partition("\n")[0])
    name = f"{steps:,} steps of {_BATCH} samples, {steps // _SPIKE_EVERY:,} spikes"
    return [
        figure(f"{name}: seconds for show", seconds["show"]),
        figure("seconds for spikes", seconds["spikes"]),
        figure("seconds for report", seconds["report"]),
        figure("the worst spike's document comes first", worst in first["steps"]),
    ]


def _run(output: Path, arguments: list[object]) -> None:
    """Run a command as a user does, so that its time includes Python's start."""
    command = [sys.executable, "-m", "d3ds", *map(str, arguments)]
    output.write_bytes(subprocess.run(command, capture_output=True, check=True).stdout)


def write_spiky_run(folder: Path, steps: int) -> int:
    """Write a run of real text with synthetic losses. Returns the step of the worst spike."""
    write_demo_text(folder / "text")
    data = {"train": f"{escape(str(folder))}/text/*.train.jsonl", "seq_len": _SEQ_LEN}
    data["cache"] = str(folder / "cache")
    write_config(folder, data, steps)
    settings, tokenizer = DataConfig.parse(data), load_tokenizer("bytes")
    corpus = Corpus(open_parts(settings.train, settings, tokenizer, vocab_size=257))
    sources = [[part.name, len(part)] for part in corpus.parts]
    append_event(folder, "start", step=0, ranks=64, date="2000-01-01")
    append_event(folder, "stage", name="", first_step=0, steps=steps, sources=sources)
    with (folder / TIMELINE).open("a") as file:
        for step in range(10, steps + 1, 10):
            clock = {"step": step, "train_seconds": step, "schedule_seconds": 0}
            file.write(json.dumps({"event": "clock", **clock}) + "\n")
    ids = np.random.default_rng(0).integers(len(corpus), size=(_DISTINCT_WINDOWS, _WINDOW, _BATCH))
    write_store(folder / STORE_NAME, steps // _WINDOW, [{"samples": window} for window in ids])
    record_sources(folder / STORE_NAME, corpus.parts, settings, tokenizer)
    worst = steps // 2 // _SPIKE_EVERY * _SPIKE_EVERY + _SPIKE_EVERY // 2
    for start in range(0, steps, _BLOCK):
        numbers = np.arange(start, min(start + _BLOCK, steps)) + 1
        _append_losses(folder, numbers, worst, [part.name for part in corpus.parts])
    return worst


def _append_losses(folder: Path, numbers: np.ndarray, worst: int, sources: list[str]) -> None:
    """Record the steps with these `numbers`. Each spike comes from one random sample."""
    generator = np.random.default_rng(numbers[0])
    losses = 2 + numbers[:, None] ** -0.3 + generator.normal(0, 0.2, (len(numbers), _BATCH))
    spikes = np.flatnonzero(numbers % _SPIKE_EVERY == _SPIKE_EVERY // 2)
    rows = generator.integers(_BATCH, size=len(spikes))
    losses[spikes, rows] += np.where(numbers[spikes] == worst, 200, 12)
    samples, steps = np.zeros(losses.shape, SAMPLE), np.zeros(len(numbers), STEP)
    samples["loss"], samples["targets"] = losses, _SEQ_LEN - 1
    samples["slices"] = pack_slices(losses)[..., None]
    steps["loss"], steps["grad_norm"] = losses.mean(axis=1), generator.lognormal(0, 0.1, len(steps))
    steps["first"], steps["samples"] = (numbers - 1) * _BATCH, _BATCH
    steps["crc"] = list(map(step_checksum, steps[:, None], samples))
    for name, records in [("samples.bin", samples), ("steps.bin", steps)]:
        with (folder / STORE_NAME / LOG / name).open("ab") as file:
            file.write(records.tobytes())
    by_source = json.dumps(dict.fromkeys(sources, 2.5))
    with (folder / "metrics.jsonl").open("a") as file:
        for step, (loss, norm, *_) in zip(numbers.tolist(), steps.tolist(), strict=True):
            counts = f'"step": {step}, "tokens": {step * _BATCH * (_SEQ_LEN - 1)}'
            figures = f'"loss": {loss}, "lr": 3e-4, "grad_norm": {norm}, "train": {by_source}'
            file.write(f"{{{counts}, {figures}}}\n")
