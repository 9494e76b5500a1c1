"""A run's `eval.json`: the scores that `d3ds eval` found for it."""

import json
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from d3ds.files import check_version, lock, write_atomically, writing_to
from d3ds.store.arrays import read_json
from d3ds.store.log import DamageError

FORMAT_VERSION = 1
EVALUATIONS = "eval.json"
_OWN_NAMES = ("exact_match", "pass@1")  # of the metrics that `acc` repeats


@dataclass(frozen=True)
class Evaluation:
    task: str
    step: int
    files: list[str]
    """It is empty for data from the hub."""
    settings: dict[str, Any]
    basis: str
    """A hash of the task, the settings and the data."""
    scores: dict[str, Any]

    def metrics(self) -> Iterator[tuple[str, float, float | None]]:
        """List each distinct score's name, value and standard error."""
        scores = self.scores
        skipped = ("loss", "acc") if any(name in scores for name in _OWN_NAMES) else ("loss",)
        for name in scores:
            if f"{name}_stderr" in scores and name not in skipped:
                yield name, scores[name], scores[f"{name}_stderr"]
        domains = scores.get("domains", {})
        for name, own in domains.items() if len(domains) > 1 else ():
            yield f"perplexity of {name}", own["perplexity"], own["perplexity_stderr"]


def read_evaluations(run: Path) -> list[Evaluation]:
    path = run / EVALUATIONS
    if not path.exists():
        return []
    stored = read_json(path)
    check_version(path, stored, FORMAT_VERSION)
    try:
        return [Evaluation(**fields) for fields in stored["evaluations"]]
    except (KeyError, TypeError):
        raise DamageError(f"{path} is damaged") from None


def record_evaluation(run: Path, new: Evaluation) -> None:
    """Record an evaluation, in place of any of the same weights, task, data and settings."""
    with writing_to(run), lock(run / f".{EVALUATIONS}.lock", wait=True):
        others = [e for e in read_evaluations(run) if (e.basis, e.step) != (new.basis, new.step)]
        _write(run, [*others, new])


def forget_evaluations(run: Path, after: int) -> None:
    """Drop the evaluations of steps that will be trained again."""
    stored = read_evaluations(run)
    if any(each.step > after for each in stored):
        with writing_to(run):
            _write(run, [each for each in stored if each.step <= after])


def _write(run: Path, evaluations: list[Evaluation]) -> None:
    content = {"format_version": FORMAT_VERSION, "evaluations": list(map(asdict, evaluations))}
    write_atomically(run / EVALUATIONS, json.dumps(content, indent=2) + "\n")
