"""Computes the gradient of a few examples, in the space of a run's sketches."""

import re
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from d3ds.backends.shapes import check_shapes
from d3ds.console import log
from d3ds.data.readers.records import ReadOptions
from d3ds.data.readers.sources import InputFiles, find_shards
from d3ds.data.samples.sample import IGNORED, Sample, collate, count_targets
from d3ds.data.tokens.cache import Cache
from d3ds.data.tokens.forks import forks_by_document, unfolded
from d3ds.data.tokens.token_file import TokenFile
from d3ds.errors import D3dsError
from d3ds.evaluation.scored_model import ScoredModel
from d3ds.model.build import freeze
from d3ds.model.checkpoint import SourceCheckpoint
from d3ds.store.watched import WatchLog
from d3ds.watch.projection import Projection

_POINTS = 4
_ADVICE_FOR_TRAINING = re.compile(r"\. (Name the text with|To skip such records).*")

Space = tuple[WatchLog, int]
"""A stage's watch files, and the seed of their projection."""


def query_directions(run: Path, query: str | Path, spaces: list[Space]) -> list[np.ndarray]:
    """Return the query's unit vector in each space.

    It sketches the signs of the query's gradient, as in Adam's first step, so that no few large
    layers decide. A sample was sketched at the weights of its own step, which are gone. Points on
    the line from the last weights to the first approximate those.
    """
    last = _last_weights(run)
    if last.config is None:
        raise D3dsError(f"{run} is no run of `d3ds train`")
    samples, network = _read(query, last), last.network
    freeze(network, last.config.model.freeze)
    projections = [Projection(network, watched.dim, seed) for watched, seed in spaces]
    for projection, (watched, _) in zip(projections, spaces, strict=True):
        if projection.fingerprint != watched.settings.get("layers"):
            raise D3dsError(f"{watched.folder} holds sketches of other layers than {last.name} has")
    found = [_sketches(network, projections, samples)]
    first = _first_weights(last)
    for remaining in range(_POINTS - 1, 0, -1) if first else ():
        for name, parameter in network.named_parameters():
            parameter.data.lerp_(first[name].to(parameter), 1 / remaining)
        found.append(_sketches(network, projections, samples))
    return [_unit(np.sum(sketches, axis=0)) for sketches in zip(*found, strict=True)]


def _first_weights(last: ScoredModel) -> dict[str, torch.Tensor]:
    """Load the run's first weights to the host, unless they are random and so tell nothing."""
    assert last.config is not None
    model = last.config.model
    if model.lora is not None or not (model.checkpoint or model.name):
        return {}
    try:
        start = SourceCheckpoint.find(model.checkpoint) if model.checkpoint else None
        first = replace(last, name=str(model.checkpoint or model.name), checkpoint=start).network
        weights = {name: tensor.cpu() for name, tensor in first.state_dict().items()}
        check_shapes("the first weights", {n: t.shape for n, t in weights.items()}, last.network)
    except D3dsError as error:
        log.warning("%s. The ranking does without the run's first weights.", error)
        return {}
    return weights


def _last_weights(run: Path) -> ScoredModel:
    last = ScoredModel.find(str(run))
    if last.config is not None and last.config.model.lora is not None:
        return replace(ScoredModel.find(str(run / "checkpoints")), merges_adapters=False)
    return last


def _read(query: str | Path, subject: ScoredModel) -> list[Sample]:
    """Cut the query into samples of at most `seq_len`. Only a conversation's answers count."""
    assert subject.config is not None
    data = subject.config.phases[-1].data
    cache, samples = Cache(data.cache), []
    for shard in find_shards(str(query)):
        file = _tokens(shard, cache, subject)
        forks = forks_by_document(file.index, 0, len(file.index.lengths))
        for document, length in enumerate(file.index.lengths[:].tolist()):
            first = file.index.first_token(document)
            stored = file.tokens[first : first + length].astype(np.int64)
            mask = np.ones(length, bool) if file.mask is None else file.mask[first : first + length]
            for ids, is_target in unfolded(stored, mask, forks.get(document, ())):
                labels = np.where(is_target, ids, IGNORED)
                pieces = (slice(at, at + data.seq_len) for at in range(0, len(ids), data.seq_len))
                samples += [Sample(ids[piece], labels[piece]) for piece in pieces]
    if samples := [sample for sample in samples if (sample.labels[1:] != IGNORED).any()]:
        return samples
    raise D3dsError(f"--query: {query} has no token to predict")


def _tokens(shard: InputFiles, cache: Cache, subject: ScoredModel) -> TokenFile:
    """Tokenise a query file, whose text may be in any field that the run's own data uses."""
    assert subject.config is not None
    fields = (source.text_field for phase in subject.config.phases for source in phase.data.train)
    problems = []
    for field in dict.fromkeys([None, *fields]):
        try:
            return cache.tokens(shard, subject.tokenizer, ReadOptions(field))
        except D3dsError as error:
            problems.append(_ADVICE_FOR_TRAINING.sub("", str(error)).rstrip("."))
    raise D3dsError(
        f'--query: {problems[0]}. Write each example as {{"text": ...}}, or as a conversation.'
    )


def _sketches(
    network: Any, projections: list[Projection], samples: list[Sample]
) -> list[np.ndarray]:
    """Sketch the signs of the gradient at the current weights, as unit vectors."""
    network.zero_grad()
    for sample in samples:
        batch = {key: value.to(network.device) for key, value in collate([sample], 0).items()}
        (network(**batch, use_cache=False).loss * count_targets(batch)).backward()
    sketches = []
    for projection in projections:
        total = torch.zeros(projection.side, projection.side, device=network.device)
        for layer in projection.layers:
            if torch.is_tensor(gradient := layer.module.weight.grad):
                total += layer.project(0, gradient.sign().float().ravel())
        sketches.append(_unit(total.ravel().cpu().numpy()))
    return sketches


def _unit(vector: np.ndarray) -> np.ndarray:
    if not 0 < (length := np.linalg.norm(vector)) < np.inf:
        raise D3dsError(f"--query: the length of its gradient is {length}, so it points nowhere")
    return np.asarray(vector / length)
