"""The gradient of a few examples, in the space of a run's sketches."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from d3ds.console import log
from d3ds.data.records import ReadOptions
from d3ds.data.samples import IGNORED, Sample, collate, count_targets
from d3ds.data.sources import find_shards
from d3ds.data.tokens.cache import Cache
from d3ds.errors import D3dsError
from d3ds.evaluation.subject import Subject
from d3ds.store.watched import WatchLog
from d3ds.train.model import freeze
from d3ds.train.rules import rules_of
from d3ds.train.start import Start
from d3ds.watch.hooks import Hooks, PassSketches
from d3ds.watch.projection import Projection

Space = tuple[WatchLog, int]
"""A stage's sketches, and the seed of their projection."""


def query_directions(run: Path, query: Path, spaces: list[Space]) -> list[np.ndarray]:
    """A unit vector in each space: the mean of the directions at the last and the first weights.

    What a run has learnt well has little gradient left at its end, and what it has yet to learn has
    another at its start. Fresh weights and fresh adapters know nothing, and so are left out.
    """
    last = _last_weights(run)
    if last.config is None:
        raise D3dsError(f"{run} is no run of `d3ds train`")
    model, samples = last.config.model, _read(query, last)
    found = [_sketches(last, samples, spaces)]
    if model.lora is None and (model.checkpoint or model.name):
        try:
            start = Start.find(model.checkpoint) if model.checkpoint else None
            first = replace(last, name=str(model.checkpoint or model.name), checkpoint=start)
            found.append(_sketches(first, samples, spaces))
        except D3dsError as error:
            log.warning("%s. The ranking does without the run's first weights.", error)
    return [_unit(np.sum(own, axis=0)) for own in zip(*found, strict=True)]


def _last_weights(run: Path) -> Subject:
    last = Subject.find(str(run))
    if last.config is not None and last.config.model.lora is not None:
        return replace(Subject.find(str(run / "checkpoints")), merges_adapters=False)
    return last


def _read(query: Path, subject: Subject) -> list[Sample]:
    """Conversations count by their answers. A text is cut into samples, and none is too short."""
    assert subject.config is not None
    data, rules = subject.config.phases[-1].data, rules_of(subject.run)
    cache, samples = Cache(data.cache, rules), []
    for shard in find_shards(str(query), rules):
        file = cache.tokens(shard, subject.tokenizer, ReadOptions(rules=rules))
        for document, length in enumerate(file.index.lengths[:].tolist()):
            first = file.index.first_token(document)
            ids = file.tokens[first : first + length].astype(np.int64)
            is_target = True if file.mask is None else file.mask[first : first + length]
            labels = np.where(is_target, ids, IGNORED)
            pieces = (slice(at, at + data.seq_len) for at in range(0, length, data.seq_len))
            samples += [Sample(ids[piece], labels[piece]) for piece in pieces]
    if samples := [sample for sample in samples if (sample.labels[1:] != IGNORED).any()]:
        return samples
    raise D3dsError(f"--query: {query} has no token to predict")


def _sketches(subject: Subject, samples: list[Sample], spaces: list[Space]) -> list[np.ndarray]:
    """Hooks take them, so no weight's gradient is ever held."""
    assert subject.config is not None
    network: Any = replace(subject).network  # a copy, so that one model is in memory at a time
    freeze(network, subject.config.model.freeze)
    projections = [Projection(network, kept.dim, seed) for kept, seed in spaces]
    for projection, (kept, _) in zip(projections, spaces, strict=True):
        if projection.fingerprint != kept.settings.get("layers"):
            raise D3dsError(f"{kept.folder} holds sketches of other layers than {subject.name} has")
    network.requires_grad_(False).enable_input_require_grads()
    return [_unit(_sketch(network, projection, samples)) for projection in projections]


def _sketch(network: Any, projection: Projection, samples: list[Sample]) -> np.ndarray:
    hooks = Hooks(projection)
    total = hooks.current = PassSketches(samples=1)
    with hooks.put_on(), torch.enable_grad():
        for sample in samples:
            batch = {key: value.to(network.device) for key, value in collate([sample], 0).items()}
            (network(**batch, use_cache=False).loss * count_targets(batch)).backward()
    return np.asarray(total.sketches()[0].cpu().numpy())


def _unit(vector: np.ndarray) -> np.ndarray:
    if not 0 < (length := np.linalg.norm(vector)) < np.inf:
        raise D3dsError(f"--query: the length of its gradient is {length}, so it points nowhere")
    return np.asarray(vector / length)
