"""DoReMi: a proxy model moves weight to the sources where it lags furthest behind a reference."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from transformers import AutoModelForCausalLM

from d3ds.backends.ranks import on_rank_zero, sum_over_ranks, world_size
from d3ds.config.run import RunConfig
from d3ds.data.samples.sample import IGNORED
from d3ds.experimental.proxies import proxy_config, source_names, train_proxy
from d3ds.job.stages import Stage
from d3ds.loading.batches import MicroBatch
from d3ds.loading.losses import token_losses
from d3ds.order.weights import write_weights
from d3ds.train.objectives import Objective
from d3ds.train.opening import open_job
from d3ds.train.stopping import StopRequest

_STEP_SIZE = 1.0
_SMOOTHING = 1e-4


def run(config: RunConfig, stop: StopRequest, output: Path) -> None:
    """Train the reference and then the proxy, and write the proxy's mean weights."""
    job = open_job(config)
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
    on_rank_zero(lambda: write_weights(output, weights, method="doremi", proxy_seconds=seconds))


class DoReMi(Objective):
    """Weights each source's loss, and raises the weights of sources with the most excess loss.

    A step trains on the weights that the previous step left, so accumulation changes nothing.
    """

    def __init__(self, reference: torch.nn.Module, sources: int) -> None:
        self._reference = reference.eval().requires_grad_(False)
        self.state = {
            "weights": [1 / sources] * sources,
            "excess": [0.0] * sources,
            "sum": [0.0] * sources,
        }

    def loss(
        self, engine: Any, stage: Stage, step: int, parts: Sequence[MicroBatch], index: int
    ) -> tuple[torch.Tensor, torch.Tensor]:
        size = len(stage.corpus.parts)
        sources = [np.array([stage.corpus.part_of(n) for n in p.ids], np.int64) for p in parts]
        part, part_sources = parts[index], sources[index]
        if index == 0:
            counts = torch.cat(
                [p.sum_by_sample(p.inputs["labels"][:, 1:] != IGNORED) for p in parts]
            )
            local = np.bincount(np.concatenate(sources), counts.cpu().numpy(), size).astype(float)
            self._targets, self._excess = sum_over_ranks(local, engine.device), np.zeros(size)
        losses, _ = token_losses(engine, part.inputs)
        with torch.no_grad():
            lag = losses - token_losses(self._reference.to(engine.device), part.inputs)[0]
            excess = part.sum_by_sample(lag.clamp(min=0)).cpu().numpy()
            self._excess += np.bincount(part_sources, excess, size)
        per_token = np.array(self.state["weights"]) / np.maximum(self._targets, 1)
        sums = part.sum_by_sample(losses) * len(parts) * world_size()
        if index == len(parts) - 1:
            self.update(sum_over_ranks(self._excess, engine.device), self._targets)
        weighted = sums @ torch.from_numpy(per_token[part_sources]).to(sums)
        return weighted, sums.sum() / self._targets.sum()

    def update(self, excess_sums: np.ndarray, targets: np.ndarray) -> None:
        """Take an exponentiated gradient step.

        A source absent from the batch keeps its last excess.
        """
        excess = np.where(targets > 0, excess_sums / np.maximum(targets, 1), self.state["excess"])
        raised = self.state["weights"] * np.exp(_STEP_SIZE * (excess - excess.max()))
        weights = (1 - _SMOOTHING) * raised / raised.sum() + _SMOOTHING / len(raised)
        state = {"weights": weights, "excess": excess, "sum": weights + self.state["sum"]}
        self.state = {name: values.tolist() for name, values in state.items()}
