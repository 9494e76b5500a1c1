"""`d3ds show` and `d3ds spikes`."""

import atexit
import gc
import json
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import click

from d3ds.cli.paths import LocalPath
from d3ds.console import counted, log, one_line

_MOST_SPIKES_LOGGED = 20
_FIGURES = (
    *("step", "sample", "piece", "source", "index", "loss", "score"),
    *("query_file", "query_line", "overlap"),
)
_run_argument = click.argument("run", type=LocalPath())


@click.command()
@_run_argument
@click.option("--step", required=True, type=click.IntRange(min=1), help="Counted from 1.")
def show(run: Path, step: int) -> None:
    """Print each sample of a step of RUN, with its loss, text and documents.

    Into a pipe or a file, each is one line of JSON.
    """
    from d3ds.incident.history import samples_of_step

    atexit.register(gc.freeze)  # a last collection of the imports would take a fifth of its time
    print_entries(samples_of_step(run, step))


@click.command()
@_run_argument
def spikes(run: Path) -> None:
    """Find the spikes of RUN, and print the documents behind them, worst first.

    Into a pipe or a file, each is one line of JSON, and that file is a valid data.exclude.
    """
    from d3ds.incident.diagnosis import diagnose
    from d3ds.incident.history import read_history
    from d3ds.run.aside import SetAside

    aside = SetAside.holding(run)
    found = diagnose(read_history(run), since=aside.step if aside else 0)
    for note in found.notes:
        log.warning("%s", note)
    log.info("%s in %s", counted(len(found.spikes), "spike"), counted(found.steps, "step"))
    for spike in found.highest(_MOST_SPIKES_LOGGED):
        log.info("%s", spike.describe())
    if rest := found.spikes[_MOST_SPIKES_LOGGED:]:
        log.info("and %s", counted(len(rest), "lower one"))
    print_entries(document.as_json() for document in found.documents)


def print_entries(entries: Iterable[dict[str, Any]]) -> None:
    for entry in entries:
        click.echo(_for_people(entry) if sys.stdout.isatty() else json.dumps(entry))


def _for_people(entry: dict[str, Any]) -> str:
    """Format an entry for a terminal: a line of figures, then its documents and text, indented."""
    known = {key: entry[key] for key in _FIGURES if entry.get(key) is not None}
    figures = (f"{k} {v:.4g}" if isinstance(v, float) else f"{k} {v}" for k, v in known.items())
    lines = [one_line("  ".join(figures))]
    for document in [entry] if "file" in entry else entry.get("documents", []):
        lines.append(f"  {_place(document)}")
    if "same_as" in entry:
        lines.append(f"  the same as {_place(entry['same_as'])}")
    if "overlap" in entry and "steps" in entry:
        steps = ", ".join(map(str, entry["steps"]))
        lines.append(f"  trained in steps: {steps}" if steps else "  not trained")
    if entry["text"] is not None:
        lines += [f"  | {line}" for line in entry["text"].split("\n")]
    return "\n".join(lines) + "\n"


def _place(document: dict[str, Any]) -> str:
    item = f", item {document['item']}" if "item" in document else ""
    return f"{one_line(document['file'])}:{document['line']}{item}"
