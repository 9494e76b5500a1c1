"""`train.reweight`: Dynamic Loss, which weights a batch's samples by their loss."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import torch

from d3ds.backends.ranks import sum_over_ranks, world_size
from d3ds.config.train import TrainConfig
from d3ds.data.samples.sample import IGNORED
from d3ds.job.rates import warmup_steps
from d3ds.job.stages import Stage
from d3ds.loading.batches import MicroBatch
from d3ds.loading.losses import token_losses, with_token_losses
from d3ds.model.loss import forward, router_loss
from d3ds.train.objectives import Objective


class DynamicLoss(Objective):
    """Weights samples by their next-token loss, relative to the rest of the global batch."""

    def loss(
        self, engine: Any, stage: Stage, step: int, parts: Sequence[MicroBatch], index: int
    ) -> tuple[torch.Tensor, torch.Tensor]:
        settings, part = stage.config.train, parts[index]
        if step <= warmup_steps(settings, stage.steps):
            return super().loss(engine, stage, step, parts, index)
        if len(parts) > 1 and index == 0:  # the weights need losses that training has yet to see
            with torch.no_grad():
                self._weigh(
                    engine, settings, parts, [token_losses(engine, p.inputs) for p in parts]
                )
        unlabelled = partial(forward, engine, part.inputs | {"labels": None})
        output, losses = with_token_losses(engine, unlabelled, part.inputs)
        if len(parts) == 1:
            counted = part.inputs["labels"][:, 1:] != IGNORED
            self._weigh(engine, settings, parts, [(losses.detach(), counted)])
        passes = len(parts) * world_size()
        sums, balancing = part.sum_by_sample(losses) * passes, router_loss(engine, output)
        weighted = sums @ self._per_token[index] + balancing * (part.share * passes)
        return weighted, sums.sum() / self._targets

    def _weigh(
        self,
        engine: Any,
        settings: TrainConfig,
        parts: Sequence[MicroBatch],
        measured: list[tuple[torch.Tensor, torch.Tensor]],
    ) -> None:
        """Find the weight on each sample's tokens, for all of the step's micro-batches at once."""
        by_part = zip(parts, measured, strict=True)
        local = torch.cat(
            [torch.stack([p.sum_by_sample(t.float()) for t in pair]) for p, pair in by_part], 1
        )
        rows = np.concatenate([part.places for part in parts])
        totals = np.zeros((2, settings.batch_size * parts[0].pieces))
        np.add.at(totals.T, rows, local.T.cpu().numpy())  # a conversation's branches add up
        sums, counts = sum_over_ranks(totals, engine.device)
        weights, counted = np.zeros(len(counts)), counts > 0  # a mask can leave a sample no target
        if counted.any():
            weights[counted] = dynamic_weights(sums[counted] / counts[counted], settings)
            weights /= weights @ counts
        per_token = torch.from_numpy(weights[rows]).to(local)
        self._per_token = per_token.split([len(part.places) for part in parts])
        self._targets = max(counts.sum(), 1)


def dynamic_weights(losses: np.ndarray, settings: TrainConfig) -> np.ndarray:
    """Rescale the losses to [-1, 1], apply the chosen shape, and take a softmax."""
    scaled = 2 * (losses - losses.min()) / max(np.ptp(losses), 1e-12) - 1
    shapes = {
        "linupper": np.minimum(scaled + 1, 1),
        "quadratic": 1 - scaled**2,
        "extremes": abs(scaled),
    }
    weights = np.exp((shapes[str(settings.reweight)] - 1) / settings.reweight_temperature)
    return np.asarray(weights / weights.sum())
