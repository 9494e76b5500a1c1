"""Writing compare.json, and printing it as a table."""

from itertools import product
from typing import Any

import numpy as np

from d3ds.compare.scores import paired_scores
from d3ds.compare.statistics import Curve, interval, seeds_needed, verdict
from d3ds.compare.trials import Trial, Trials
from d3ds.console import table
from d3ds.errors import D3dsError
from d3ds.report.page import refresh_report
from d3ds.report.words import token_gain
from d3ds.run.comparison import write_comparison


def write_report(trials: Trials) -> dict[str, Any]:
    """Pair each entry's runs with the baseline's, and write compare.json and the HTML report."""
    base = trials.entries[trials.baseline]
    stretched = sorted([base, *trials.longer], key=lambda runs: _column(runs, "tokens").sum())
    curve = Curve(
        np.array(
            [np.mean(_column(runs, "tokens") / _column(base, "tokens")) for runs in stretched]
        ),
        np.array([_column(runs, "valid_loss") for runs in stretched]),
    )
    scores = paired_scores(trials.entries)
    report = {
        "baseline": trials.baseline,
        "seeds": trials.seeds,
        "tuning": _tuning(trials),
        "policies": {
            name: _entry(runs, base, curve) | {"scores": scores[name]}
            for name, runs in trials.entries.items()
        },
        "longer": [
            {"share": length - 1, **_paired(runs, base)}
            for length, runs in zip(curve.lengths[1:], stretched[1:], strict=True)
        ],
    }
    write_comparison(trials.output, report)
    refresh_report(trials.output)
    return report


def _tuning(trials: Trials) -> dict[str, Any] | None:
    if not trials.loss_by_rate:
        return None
    tried = sorted(trials.loss_by_rate.items())
    losses = [[rate, loss if np.isfinite(loss) else None] for rate, loss in tried]
    return {"lr": trials.tuned_rate(), "losses": losses}


def _column(runs: list[Trial], key: str) -> np.ndarray:
    """Read one value from the summary of each run."""
    values = [(run.summary() or {}).get(key) for run in runs]
    if None in values:
        raise D3dsError(f"{runs[values.index(None)].config.output}: its summary has no {key}")
    return np.array(values, dtype=np.float64)


def _time_ratios(runs: list[Trial], base: list[Trial]) -> np.ndarray:
    return np.asarray(_column(runs, "train_seconds") / _column(base, "train_seconds"))


def _paired(runs: list[Trial], base: list[Trial]) -> dict[str, Any]:
    losses = _column(runs, "valid_loss")
    differences = losses - _column(base, "valid_loss")
    ratios = _time_ratios(runs, base)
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
        "seeds_needed": seeds_needed(losses - curve.losses[0]),
        "verdict": {
            "per_token": verdict(losses - curve.losses[0]),
            "per_second": curve.verdict_at(losses, _time_ratios(runs, base)),
        },
    }


def describe(report: dict[str, Any]) -> str:
    baseline, entries = report["baseline"], report["policies"]
    rows = [[baseline, f"{entries[baseline]['valid_loss']:.4f}"]]
    for name, entry in list(entries.items())[1:]:
        rows.append([name, *_cells(entry), token_gain(entry), *entry["verdict"].values()])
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
    if tuning := report["tuning"]:
        tried = (f"{r:g}: {'diverged' if x is None else f'{x:.4f}'}" for r, x in tuning["losses"])
        notes.append(f"The baseline's best train.lr is {tuning['lr']:g} ({', '.join(tried)}).")
    for name, entry in list(entries.items())[1:]:
        if entry["verdict"]["per_token"] == "no evidence":
            seeds = entry["seeds_needed"]
            count = f"about {seeds}" if seeds else "over 1,000"
            notes.append(f"If its difference is real, a verdict on {name} needs {count} seeds.")
    if any(entry["token_gain_is_extrapolated"] for entry in entries.values()):
        notes.append(
            "* Beyond the longest baseline that was trained. Raise --longer to measure it."
        )
    if report["longer"] and entries[baseline]["token_gain"] is None:
        notes.append("Longer baselines did not end lower, so no gain is priced in tokens.")
    return "\n".join([table(titles, rows), *notes, *_score_table(entries)])


def _score_table(entries: dict[str, Any]) -> list[str]:
    rows = []
    baseline = next(iter(entries))
    for task, metrics in entries[baseline]["scores"].items():
        for metric, name in product(metrics, entries):
            found = entries[name]["scores"][task][metric]
            error = "" if found["stderr"] is None else f" ± {found['stderr']:.2g}"
            difference = "{:+.3g} ({:+.3g} to {:+.3g})".format(
                found["difference"], *found["interval"]
            )
            score = f"{found['mean']:.4g}{error}"
            rows.append([f"{task}: {metric}", name, score, difference * (name != baseline)])
    titles = ["score", "policy", "mean ± one run's error", "difference (95%)"]
    return ["", table(titles, rows)] if rows else []


def _cells(entry: dict[str, Any]) -> list[str]:
    low, high = entry["interval"]
    difference = f"{entry['difference']:+.4f} ({low:+.4f} to {high:+.4f})"
    return [f"{entry['valid_loss']:.4f}", difference, f"{entry['time_ratio']:.2f}x"]
