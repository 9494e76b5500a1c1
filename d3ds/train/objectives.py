"""The training objective. Methods that weight samples subclass it."""

from collections.abc import Sequence
from typing import Any

import torch

from d3ds.backends.ranks import world_size
from d3ds.job.stages import Stage
from d3ds.loading.batches import MicroBatch
from d3ds.model.loss import router_loss, run_model


class Objective:
    """The mean loss over the global batch's target tokens."""

    state: dict[str, Any]
    """Plain values that checkpoints save and restore."""

    def __init__(self) -> None:
        self.state = {}

    def loss(
        self, engine: Any, stage: Stage, step: int, parts: Sequence[MicroBatch], index: int
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Return the loss to minimise and the loss to log, for this rank's micro-batch `index`.

        The second is the plain next-token loss. Each is scaled so that its mean over all the step's
        micro-batches is the global batch's loss.
        """
        part, data_ranks = parts[index], world_size() // stage.config.train.context_parallel
        output, scale = run_model(engine, part.inputs), part.share * len(parts) * data_ranks
        return output.loss * scale, (output.loss - router_loss(engine, output)) * scale
