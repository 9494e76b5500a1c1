"""compare.json, and the table that says the same."""

import json
from typing import Any

import numpy as np

from d3ds.compare.statistics import Curve, interval, verdict
from d3ds.compare.trials import Trial, Trials
from d3ds.console import table
from d3ds.errors import D3dsError
from d3ds.files import write_atomically, writing_to
from d3ds.train.folder import COMPARISON

FORMAT_VERSION = 1


def write_report(trials: Trials) -> dict[str, Any]:
    base = trials.entries[trials.baseline]
    stretched = sorted([base, *trials.longer], key=lambda runs: _column(runs, "tokens").sum())
    curve = Curve(
        np.array(
            [np.mean(_column(runs, "tokens") / _column(base, "tokens")) for runs in stretched]
        ),
        np.array([_column(runs, "valid_loss") for runs in stretched]),
    )
    report = {
        "format_version": FORMAT_VERSION,
        "baseline": trials.baseline,
        "seeds": trials.seeds,
        "policies": {name: _entry(runs, base, curve) for name, runs in trials.entries.items()},
        "longer": [
            {"share": length - 1, **_paired(runs, base)}
            for length, runs in zip(curve.lengths[1:], stretched[1:], strict=True)
        ],
    }
    path = trials.output / f"{COMPARISON}.json"
    with writing_to(path):
        write_atomically(path, json.dumps(report, indent=2) + "\n")
    return report


def _column(runs: list[Trial], key: str) -> np.ndarray:
    values = [(run.summary() or {}).get(key) for run in runs]
    if None in values:
        raise D3dsError(f"{runs[values.index(None)].config.output}: its summary has no {key}")
    return np.array(values, dtype=np.float64)


def _paired(runs: list[Trial], base: list[Trial]) -> dict[str, Any]:
    losses = _column(runs, "valid_loss")
    differences = losses - _column(base, "valid_loss")
    ratios = _column(runs, "train_seconds") / _column(base, "train_seconds")
    return {
        "valid_loss": losses.mean(),
        "difference": differences.mean(),
        "interval": interval(differences).tolist(),
        "time_ratio": np.median(ratios),  # the first run of a launch also pays for warming up
        "losses": losses.tolist(),
        "runs": [str(run.config.output) for run in runs],
    }


def _entry(runs: list[Trial], base: list[Trial], curve: Curve) -> dict[str, Any]:
    entry, losses = _paired(runs, base), _column(runs, "valid_loss")
    gain, bounds = curve.gain(losses) or (None, None)
    waiting = _column(runs, "schedule_seconds") / _column(runs, "train_seconds")
    return entry | {
        "schedule_share": np.median(waiting),
        "token_gain": gain,
        "token_gain_interval": bounds,
        "token_gain_is_extrapolated": gain is not None and bool(gain > curve.lengths[-1] - 1),
        "verdict": {
            "per_token": verdict(losses - curve.losses[0]),
            "per_second": curve.verdict_at(losses, entry["time_ratio"]),
        },
    }


def describe(report: dict[str, Any]) -> str:
    baseline, entries = report["baseline"], report["policies"]
    rows = [[baseline, f"{entries[baseline]['valid_loss']:.4f}"]]
    for name, entry in list(entries.items())[1:]:
        rows.append([name, *_cells(entry), _tokens(entry), *entry["verdict"].values()])
    rows += [[f"{baseline}, {run['share']:.0%} longer", *_cells(run)] for run in report["longer"]]
    titles = [
        "policy",
        "loss",
        "difference (95%)",
        "time",
        "worth in tokens",
        "per token",
        "per second",
    ]
    notes = [f"{len(report['seeds'])} paired seeds. A negative difference is better."]
    if any(entry["token_gain_is_extrapolated"] for entry in entries.values()):
        notes.append(
            "* Beyond the longest baseline that was trained. Raise --longer to measure it."
        )
    if report["longer"] and entries[baseline]["token_gain"] is None:
        notes.append("Longer baselines did not end lower, so no gain is priced in tokens.")
    return "\n".join([table(titles, rows), *notes])


def _cells(entry: dict[str, Any]) -> list[str]:
    low, high = entry["interval"]
    difference = f"{entry['difference']:+.4f} ({low:+.4f} to {high:+.4f})"
    return [f"{entry['valid_loss']:.4f}", difference, f"{entry['time_ratio']:.2f}x"]


def _tokens(entry: dict[str, Any]) -> str:
    if entry["token_gain"] is None:
        return ""
    low, high = ("?" if end is None else f"{end:+.1%}" for end in entry["token_gain_interval"])
    return (
        f"{entry['token_gain']:+.1%}{'*' * entry['token_gain_is_extrapolated']} ({low} to {high})"
    )
