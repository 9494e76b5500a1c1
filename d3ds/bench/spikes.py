"""How long `d3ds show`, `spikes` and `report` take on a synthetic run of a million steps.

The report is also opened in a browser.
"""

import json
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from glob import escape
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np

from d3ds.bench.browser import NO_CHROMIUM, chromium, find_chromium
from d3ds.bench.figures import Figure, Options, figure, seconds_of
from d3ds.config.data import DataConfig
from d3ds.console import log
from d3ds.data.demo_text import write_demo_text
from d3ds.data.samples.corpus import Corpus, open_parts
from d3ds.data.tokens.tokenizer import load_tokenizer
from d3ds.incident.samples import record_sources
from d3ds.run.folder import REPORT
from d3ds.run.timeline import TIMELINE, append_event
from d3ds.store.log import Commit, line_of
from d3ds.store.losses import SAMPLE, STEP, pack_slices, step_checksum
from d3ds.store.reader import LOG, STORE_NAME
from d3ds.store.writer import StoreWriter
from d3ds.window import Arrays

_WINDOW, _BATCH, _SEQ_LEN = 50, 32, 128
_DISTINCT_WINDOWS = 8
_BLOCK = 10_000  # steps
_SPIKE_EVERY = 500
# Waits for a frame to be painted. The browser's clock starts as it begins to load a page.
_SECONDS_TO_DRAW = """async () => {
    await new Promise((done) => requestAnimationFrame(() => setTimeout(done)));
    if (!document.querySelector(".chart canvas")) throw new Error("no chart was drawn");
    return performance.now() / 1000;
}"""


def spikes(
    options: Options, names: Sequence[str] = ("show", "spikes", "report")
) -> Iterator[Figure]:
    """Run each command as a user does, so that its time includes Python's start."""
    steps = 1000 if options.quick else 1_000_000
    with tempfile.TemporaryDirectory(dir=".") as scratch:
        write_spiky_run(folder := Path(scratch).resolve(), steps)
        for name in names:
            command = [sys.executable, "-m", "d3ds", name, str(folder)]
            command += [f"--step={steps * 2 // 3}"] if name == "show" else []
            work = partial(subprocess.run, command, capture_output=True, check=True)
            seconds = [seconds_of(work) for _ in range(1 if options.quick else 3)]
            yield figure(f"{steps:,} steps of {_BATCH} samples: seconds for {name}", seconds)
        if "report" in names:
            yield from _opening(folder / REPORT, 1 if options.quick else 5)


def report(options: Options) -> Iterator[Figure]:
    return spikes(options, ["report"])


def _opening(report: Path, rounds: int) -> Iterator[Figure]:
    """Load the page in a running browser, each time with nothing cached, until it is drawn."""
    yield figure("the report's MB", report.stat().st_size / 1e6)
    if find_chromium() is None or find_spec("playwright") is None:
        reason = "it needs the package playwright" if find_chromium() else NO_CHROMIUM
        log.warning("leaving out the time to open the report: %s", reason)
        return
    seconds = []
    with chromium() as browser:
        for _ in range(rounds):
            with browser.new_page(offline=True) as page:
                page.goto(report.as_uri())
                seconds.append(page.evaluate(_SECONDS_TO_DRAW))
    yield figure("seconds to open the report in Chromium", seconds)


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
