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
from d3ds.evaluation.subject import Subject
from d3ds.run.evaluations import Evaluation, read_evaluations, record_evaluation


def evaluate(subject: Subject, scoring: Scoring, reuse: bool = False) -> Iterator[Evaluation]:
    """A run keeps each result at once. With `reuse`, a kept one is not made again."""
    kept = read_evaluations(subject.run) if subject.run and reuse else []
    model = None
    for task, files in scoring.files().items():
        settings = scoring.settings(task)
        basis = digest_of(task, settings, _content(task, files))
        found = next((e for e in kept if (e.basis, e.step) == (basis, subject.step)), None)
        if found is None:
            log.info("scoring %s on %s", subject.run or subject.name, task)
            if task == PERPLEXITY:
                scores = score_perplexity(subject, files, scoring)
            else:
                from d3ds.evaluation.harness import harness_model, score_task

                tokenizer = subject.tokenizer.for_transformers()
                model = model or harness_model(subject.network, tokenizer, scoring.eval_batch_size)
                scores = score_task(model, task, located(files[0]) if files else None, scoring)
            found = Evaluation(task, subject.step or 0, files, settings, basis, scores)
            if subject.run is not None:
                record_evaluation(subject.run, found)
        yield found


def _content(task: str, files: list[str]) -> list[Any]:
    if task != PERPLEXITY:
        return [read_items(task, located(file)) for file in files]
    shards = [shard for pattern in files for shard in find_shards(pattern)]
    # Token files have no `files`, and count by all of their bytes too.
    return [Cache(None).content_of(replace(s, files=tuple(s.contents))) for s in shards]
