"""`d3ds demo`."""

import json
import os
import shlex
import sys
from pathlib import Path

import click

from d3ds.cli.train import run_training

_RANKS = 2


@click.command()
@click.option("--output", type=click.Path(path_type=Path), default="runs/demo", show_default=True)
def demo(output: Path) -> None:
    """Train a tiny model with D3 on 2 CPU ranks, on built-in text. Needs no download."""
    from glob import escape

    from d3ds.data.demo_text import write_demo_text
    from d3ds.data.tokens.cache import default_folder

    text = default_folder() / "demo-text"
    write_demo_text(text)
    paths = {
        f"data.{split}": f"{escape(str(text))}/*.{split}.jsonl" for split in ("train", "valid")
    }
    overrides = [
        f"{key}={json.dumps(path)}" for key, path in (paths | {"output": str(output)}).items()
    ]
    os.environ["DS_ACCELERATOR"] = "cpu"
    run_training(_shipped_config(), _RANKS, tuple(overrides))
    click.echo(_what_happened(output))


def _shipped_config() -> Path:
    package = Path(__file__).resolve().parents[1]
    in_wheel = package / "configs" / "demo.yaml"
    return in_wheel if in_wheel.exists() else package.parent / "configs" / "demo.yaml"


def _what_happened(run: Path) -> str:
    import numpy as np

    from d3ds.report.page import write_report
    from d3ds.report.windows import read_windows
    from d3ds.run.timeline import read_timeline

    summary = json.loads((run / "summary.json").read_text())
    first_loss = json.loads((run / "metrics.jsonl").read_text().partition("\n")[0])["loss"]
    windows = read_windows(run, read_timeline(run))
    removed = np.mean([window.figures["violation_removed"] for window in windows.ordered])
    probing = windows.seconds["probe"]
    by_source = ", ".join(f"{name} {v['loss']:.2f}" for name, v in summary["valid"].items())
    program = sys.argv[0] if Path(sys.argv[0]).name == "d3ds" else "d3ds"
    d3ds, folder = shlex.quote(program), shlex.quote(str(run))
    return f"""
What happened
  A tiny Llama trained for {summary["steps"]} steps on {_RANKS} ranks under ZeRO-3.
  Its loss fell from {first_loss:.2f} to {summary["valid_loss"]:.2f} on held-out text ({by_source}).
  For each of {windows.count} windows, the ranks sketched their gradient shards and rank 0 solved
  an order. That removed {removed:.0%} of the shuffle's estimated ordering cost.
  Probes took {probing:.0f} of the {summary["train_seconds"]:.0f} seconds of training.
  One run does not show whether the order beat a shuffle.

What to try next
  {d3ds} ledger {folder}  # the samples of each step
  {d3ds} solve {folder} --window 1 --solver greedy_insertion  # a stored window, solved again
  {d3ds} train {folder}/config.yaml --ranks 1 --set train.steps=180  # go on, on one rank
  Then copy {folder}/config.yaml, and point data.train at your own files.

The report, to open in a browser
  {write_report(run).resolve()}"""
