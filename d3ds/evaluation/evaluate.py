"""Scoring one model on the tasks that were asked for."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from d3ds.console import log
from d3ds.data.digest import digest_of
from d3ds.data.readers.sources import find_shards
from d3ds.data.remote.url import located
from d3ds.data.tokens.cache import Cache
from d3ds.evaluation.items import read_items
from d3ds.evaluation.perplexity import score_perplexity
from d3ds.evaluation.request import PERPLEXITY, Scoring
from d3ds.evaluation.scored_model import ScoredModel
from d3ds.run.evaluations import Evaluation, read_evaluations, record_evaluation


def evaluate(scored: ScoredModel, scoring: Scoring, reuse: bool = False) -> Iterator[Evaluation]:
    """Score each task, and record it at once in the model's run, if it has one.

    With `reuse`, a task that the run has already recorded with the same settings and data is
    skipped.
    """
    kept = read_evaluations(scored.run) if scored.run and reuse else []
    model = None
    for task, files in scoring.files().items():
        settings = scoring.settings(task)
        key = digest_of(task, settings, _content(task, files))
        found = next((e for e in kept if (e.basis, e.step) == (key, scored.step)), None)
        if found is None:
            log.info("scoring %s on %s", scored.run or scored.name, task)
            if task == PERPLEXITY:
                scores = score_perplexity(scored, files, scoring)
            else:
                from d3ds.evaluation.harness import harness_model, score_task

                tokenizer = scored.tokenizer.for_transformers()
                model = model or harness_model(scored.network, tokenizer, scoring.eval_batch_size)
                scores = score_task(model, task, located(files[0]) if files else None, scoring)
            found = Evaluation(task, scored.step or 0, files, settings, key, scores)
            if scored.run is not None:
                record_evaluation(scored.run, found)
        yield found


def _content(task: str, files: list[str]) -> list[Any]:
    """Identify a task's data by its content, so that a moved file is not scored again."""
    if task != PERPLEXITY:
        return [read_items(task, located(file)) for file in files]
    shards = [shard for pattern in files for shard in find_shards(pattern)]
    # Token files have no `files`, and count by all of their bytes too.
    return [Cache(None).content_of(replace(s, files=tuple(s.contents))) for s in shards]
