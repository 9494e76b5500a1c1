"""`d3ds demo`."""

import json
import os
import shlex
import sys
from pathlib import Path

import click

from d3ds.cli.paths import LocalPath
from d3ds.cli.train import run_training
from d3ds.errors import D3dsError

_RANKS = 2
_CHARACTERS_PER_KIND = 30_000  # about one epoch, so that the junk is trained on


@click.command()
@click.option("--output", type=LocalPath(), default="runs/demo", show_default=True)
def demo(output: Path) -> None:
    """Train a tiny model on 2 CPU ranks, and find the junk in its text. Needs no download."""
    from glob import escape

    from d3ds.data.demo_text import write_demo_text
    from d3ds.data.tokens.cache import default_folder

    os.environ["DS_ACCELERATOR"] = "cpu"
    config, text = _shipped_config(), default_folder() / "demo-corpus"
    write_demo_text(text, _CHARACTERS_PER_KIND, has_junk=True)
    settings = {"output": str(output)}
    for split in ("train", "valid"):
        settings[f"data.{split}"] = f"{escape(str(text))}/*.{split}.jsonl"
    has_begun = (output / "config.yaml").exists()
    try:
        run_training(config, _RANKS, tuple(f"{k}={json.dumps(v)}" for k, v in settings.items()))
    except D3dsError as error:
        if not has_begun:
            raise
        raise D3dsError(
            f"{output} holds a run that this demo cannot go on with. Give another --output, or "
            f"use `d3ds train {output}/config.yaml` for that run. The reason: {error}"
        ) from None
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
  `balance` regrouped its samples, so that the noise of nearby steps cancels.
  For each of {windows.count} windows, the ranks sketched their gradient shards.
  From those, rank 0 solved D3's order, which removed {removed:.0%} of the estimated ordering cost.
  Probes took {probing:.0f} of the {summary["train_seconds"]:.0f} seconds of training.
  One run does not show whether this beat a shuffle; `d3ds compare` does.

What went wrong, from each sample's loss
{_findings(run)}

What to try next
  {d3ds} spikes {folder} > exclude.jsonl  # the documents behind spikes
  {d3ds} rewind {folder} --step 20  # go back, and then go on without them, on one rank:
  {d3ds} train {folder}/config.yaml --amend --set data.exclude=exclude.jsonl --ranks 1
  {d3ds} show {folder} --step 30  # the samples of a step
  Then copy {folder}/config.yaml, and point data.train at your own files.

The report, to open in a browser
  {write_report(run).resolve()}"""


def _findings(run: Path) -> str:
    from d3ds.incident.diagnosis import diagnose
    from d3ds.incident.history import read_history

    blamed = [document.as_json() for document in diagnose(read_history(run)).documents]
    lines = [
        f"  Line {entry['line']} of {Path(entry['file']).name} stood out in {len(entry['steps'])} "
        f"steps. At step {entry['step']}: {entry['text'][:24]!a}"
        for entry in blamed[:3]
    ]
    return "\n".join(lines) or "  No document stood out."
