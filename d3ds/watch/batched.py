"""Probes that sketch every sample of a batch in one pass, with the hooks that watch training.

Each rank takes its own samples, so more ranks are faster. The hooks need only the gradients of
activations, so the weights' gradients, which are half of a backward pass, are not computed.
"""

import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from types import MappingProxyType
from typing import Any

import torch

from d3ds.backends.ranks import from_all_ranks
from d3ds.errors import D3dsError
from d3ds.loading.batches import Batch, MicroBatch
from d3ds.measure.gradients import TargetGradient, target_batch
from d3ds.measure.prober import Prober, Tensors
from d3ds.watch.hooks import Hooks, PassSketches
from d3ds.watch.projection import Projection, why_not_watched_on
from d3ds.window import SKETCH, ArraySpec, Window, WindowShape

_WITHOUT_WEIGHT_GRADIENTS = 2 / 3  # of a forward and backward pass


class BatchedSketcher:
    """Sketches each sample of a batch. Use it on all ranks, inside a prober's session.

    Args:
        dim: The most numbers in a sketch. Default: as for `watch`.
    """

    def __init__(self, prober: Prober, dim: int | None) -> None:
        if reason := why_not_watched_on(prober.backend):
            raise D3dsError(f"batched sketches cannot work here: {reason}")
        self._prober = prober
        self.projection = Projection(prober.backend.module, dim, prober.seed)

    def _local_sketches(self, batch: Batch) -> tuple[list[int], torch.Tensor]:
        """Return the batch indices of this rank's samples, and their sketches as in `watch`.

        Under context parallelism, these are parts that add up over the ranks.
        """
        hooks, context = Hooks(self.projection), self._prober.backend.context
        passes = [PassSketches.of(part, context) for part in batch.parts]
        unfinished, factors = iter(passes), list[torch.Tensor]()

        def loss_of(model: Any, part: MicroBatch) -> torch.Tensor:
            hooks.current = next(unfinished)
            loss = self._prober.loss_of(model, part)
            loss.register_hook(factors.append)  # engines scale a loss in their own ways
            return loss

        access = self._prober.gradients
        access.clear_gradients()
        with hooks.install(), _without_weight_gradients(self.projection, access.module):
            access.backward(loss_of, batch.parts, [1.0] * len(passes))
        problems = (p.why_no_sketches() for p in passes if p.samples)
        if problem := next(filter(None, from_all_ranks(next(filter(None, problems), ""))), ""):
            raise D3dsError(f"batched sketches cannot work here: {problem}")
        rows = [
            p.sketches() * (part.share * batch.size / context.ranks / factor.float())
            for p, part, factor in zip(passes, batch.parts, factors, strict=True)
            if p.samples
        ]
        none = torch.zeros(0, self.projection.dim, device=access.device)
        return [int(n) for part in batch.parts for n in part.places], torch.cat([none, *rows])

    def sketches(self, batch: Batch) -> torch.Tensor:
        """Return [samples, dim] sketches, with zeros for the samples of other ranks."""
        return _scatter(*self._local_sketches(batch), batch.size)

    def scores(self, batch: Batch, direction: torch.Tensor) -> torch.Tensor:
        """Return each sketch's product with `direction`, with zeros for other ranks' samples."""
        places, sketches = self._local_sketches(batch)
        return _scatter(places, (sketches * direction).sum(1), batch.size)


class CandidateScores(TargetGradient):
    """Measures <g, P t> for each candidate's gradient g and a target batch's t: [L, B]."""

    arrays = MappingProxyType({"candidate_score": ArraySpec(("steps", "drawn"))})

    def passes(self, shape: WindowShape) -> float:
        candidates = shape.drawn / shape.batch_size * _WITHOUT_WEIGHT_GRADIENTS
        return candidates + super().passes(shape)

    def run(self, prober: Prober, window: Window) -> Tensors:
        sketcher = BatchedSketcher(prober, None)
        with prober.keep_weights_gathered():
            batch = target_batch(prober, window.batch_size // window.pieces, window.seed)
            direction = sketcher.projection.direction(prober, batch)
            scores = [sketcher.scores(row, direction) for row in prober.load(window.samples)]
        return {"candidate_score": torch.stack(scores)}


class CandidateSketches(CandidateScores):
    """Sketches sqrt(c) g for each candidate, [L, B, k], and P t / sqrt(c) for the target.

    Hooks cannot apply Adam's P to a sample. So between two candidates the number c stands for it,
    which is <t, P t> / <t, t>.
    """

    arrays = MappingProxyType(
        {
            "candidate_gradient": ArraySpec(("steps", "drawn", "sketch_dim"), prunable=True),
            "target_gradient": SKETCH,
        }
    )

    def run(self, prober: Prober, window: Window) -> Tensors:
        sketcher = BatchedSketcher(prober, prober.sketch_dim)
        with prober.keep_weights_gathered():
            batch = target_batch(prober, window.batch_size // window.pieces, window.seed)
            gradient = prober.scaled_gradient(batch)
            pairs = zip(gradient, prober.preconditioned(gradient), strict=True)
            along = prober.total((plain * scaled).sum() for plain, scaled in pairs)
            square = prober.total(piece.float().square().sum() for piece in gradient)
            root = math.sqrt(along / square) if square > 0 else 1.0
            target = sketcher.projection.of_shards(prober, prober.preconditioned(gradient))
            sketches = torch.stack([sketcher.sketches(row) for row in prober.load(window.samples)])
        spare = prober.sketch_dim - sketcher.projection.dim
        widened = partial(torch.nn.functional.pad, pad=(0, spare))
        return {
            "candidate_gradient": widened(sketches * root),
            "target_gradient": widened(target / (root * prober.scale)),
        }


def _scatter(places: list[int], rows: torch.Tensor, samples: int) -> torch.Tensor:
    """A conversation's branches have one place, and add up."""
    indices = torch.tensor(places, dtype=torch.long, device=rows.device)
    return rows.new_zeros(samples, *rows.shape[1:]).index_add_(0, indices, rows)


@contextmanager
def _without_weight_gradients(projection: Projection, model: torch.nn.Module) -> Iterator[None]:
    """Freeze the watched weights, if a trained embedding keeps the backward pass whole."""
    embeddings = [m for m in model.modules() if isinstance(m, torch.nn.Embedding)]
    with ExitStack() as stack:
        if embeddings and all(embedding.weight.requires_grad for embedding in embeddings):
            for layer in projection.layers:
                weight: Any = layer.module.weight
                stack.callback(weight.requires_grad_(False).requires_grad_, True)
        yield
