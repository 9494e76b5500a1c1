"""DoReMi: a proxy model moves weight to the domains where it lags furthest behind a reference."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from transformers import AutoModelForCausalLM

from d3ds.backends.ranks import on_all_ranks, on_rank_zero, sum_over_ranks, world_size
from d3ds.config.run import RunConfig
from d3ds.data.samples import IGNORED
from d3ds.experimental.proxies import proxy_config, source_names, train_proxy
from d3ds.loading.batches import MicroBatch
from d3ds.loading.losses import token_losses
from d3ds.order.weights import write_weights
from d3ds.train.job import Job
from d3ds.train.objectives import Objective
from d3ds.train.stages import Stage
from d3ds.train.stopping import StopRequest

_STEP_SIZE = 1.0
_SMOOTHING = 1e-4


def run(config: RunConfig, stop: StopRequest, output: str) -> None:
    job = on_all_ranks(lambda: Job(config, world_size()))
    names = source_names(job)
    reference = proxy_config(config, job, "doremi-reference", None)
    seconds = train_proxy(reference, stop)["train_seconds"]
    objective = DoReMi(AutoModelForCausalLM.from_pretrained(reference.output / "model"), len(names))
    proxy = proxy_config(config, job, "doremi-proxy", dict.fromkeys(names, 1.0))
    summary = train_proxy(proxy, stop, objective)
    weights = dict(
        zip(names, np.divide(summary["objective"]["sum"], summary["steps"]), strict=True)
    )
    seconds += summary["train_seconds"]
    on_rank_zero(
        lambda: write_weights(Path(output), weights, method="doremi", proxy_seconds=seconds)
    )


class DoReMi(Objective):
    """A step trains on the weights that the step before left, so accumulation changes nothing."""

    def __init__(self, reference: torch.nn.Module, domains: int) -> None:
        self._reference = reference.eval().requires_grad_(False)
        self.state = {
            "weights": [1 / domains] * domains,
            "excess": [0.0] * domains,
            "sum": [0.0] * domains,
        }

    def loss(
        self, engine: Any, stage: Stage, step: int, parts: Sequence[MicroBatch], index: int
    ) -> tuple[torch.Tensor, torch.Tensor]:
        size = len(stage.corpus.parts)
        domains = [[stage.corpus.part_of(sample) for sample in part.ids] for part in parts]
        if index == 0:
            counts = torch.cat([(p.inputs["labels"][:, 1:] != IGNORED).sum(dim=1) for p in parts])
            own = np.bincount(np.concatenate(domains), counts.cpu().numpy(), size)
            self._targets, self._excess = sum_over_ranks(own, engine.device), np.zeros(size)
        losses, _ = token_losses(engine, parts[index].inputs)
        with torch.no_grad():
            lag = losses - token_losses(self._reference.to(engine.device), parts[index].inputs)[0]
            self._excess += np.bincount(
                domains[index], lag.clamp(min=0).sum(dim=1).cpu().numpy(), size
            )
        per_token = np.array(self.state["weights"]) / np.maximum(self._targets, 1)
        sums = losses.sum(dim=1) * len(parts) * world_size()
        if index == len(parts) - 1:
            self.update(sum_over_ranks(self._excess, engine.device), self._targets)
        return sums @ torch.from_numpy(per_token[domains[index]]).to(
            sums
        ), sums.sum() / self._targets.sum()

    def update(self, excess_sums: np.ndarray, targets: np.ndarray) -> None:
        """A domain that the batch lacks keeps its last excess loss."""
        excess = np.where(targets > 0, excess_sums / np.maximum(targets, 1), self.state["excess"])
        raised = self.state["weights"] * np.exp(_STEP_SIZE * (excess - excess.max()))
        weights = (1 - _SMOOTHING) * raised / raised.sum() + _SMOOTHING / len(raised)
        state = {"weights": weights, "excess": excess, "sum": weights + self.state["sum"]}
        self.state = {name: values.tolist() for name, values in state.items()}
