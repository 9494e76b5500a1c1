"""The tasks of `d3ds eval` on a comparison's runs, paired by seed."""

from typing import Any

import numpy as np

from d3ds.compare.statistics import interval
from d3ds.compare.trials import Trial
from d3ds.evaluation.request import Scoring
from d3ds.run.evaluations import Evaluation, read_evaluations


def score_runs(entries: dict[str, list[Trial]], scoring: Scoring) -> None:
    """Score every run. Each keeps its scores, so none is computed twice."""
    from d3ds.evaluation.evaluate import evaluate
    from d3ds.evaluation.scored_model import ScoredModel

    for run in (run for runs in entries.values() for run in runs):
        list(evaluate(ScoredModel.find(str(run.config.output)), scoring, reuse=True))


def paired_scores(entries: dict[str, list[Trial]]) -> dict[str, dict[str, Any]]:
    """Pair the scores by entry, task and metric, for the tasks that all runs have in common."""
    found = {name: [_final_evaluations(run) for run in runs] for name, runs in entries.items()}
    every = [evaluations for runs in found.values() for evaluations in runs]
    scores: dict[str, dict[str, Any]] = {name: {} for name in entries}
    for key, first in every[0].items():  # of two for one task, the later counts
        if not all(key in evaluations for evaluations in every):
            continue
        # [seeds, metrics, 2]: each value and its standard error
        tables = {
            name: np.array(
                [[row[1:] for row in evaluations[key].metrics()] for evaluations in runs], float
            )
            for name, runs in found.items()
        }
        base = next(iter(tables.values()))
        for name, table in tables.items():
            scores[name][first.task] = {
                metric: _paired(table[:, column], base[:, column, 0])
                for column, (metric, _, _) in enumerate(first.metrics())
            }
    return scores


def _final_evaluations(run: Trial) -> dict[str, Evaluation]:
    """Return the evaluations of a run's last step, by their cache keys."""
    steps = (run.summary() or {}).get("steps")
    return {e.basis: e for e in read_evaluations(run.config.output) if e.step == steps}


def _paired(readings: np.ndarray, base: np.ndarray) -> dict[str, Any]:
    values, errors = readings.T
    return {
        "mean": values.mean(),
        "stderr": None if np.isnan(errors).any() else errors.mean(),
        "difference": (values - base).mean(),
        "interval": interval(values - base).tolist(),
        "values": values.tolist(),
    }
