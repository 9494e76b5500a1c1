"""Backends for a PipelineEngine. They run its own schedules, without the optimizer's step."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from deepspeed.runtime.pipe import schedule

from d3ds.backends.base import LossFn, patched
from d3ds.backends.deepspeed.engine import EngineBackend, EngineLoop
from d3ds.window import Measurement


class PipelinePasses(EngineLoop):
    """Runs forward passes. The loss is the PipelineModule's, so `loss_fn` is not used."""

    needs_even_parts = needs_whole_steps = True  # a stage is told the activations' shape once

    def why_not_measured(self, measurement: Measurement) -> str:
        if "sample_loss" in measurement.arrays:
            return "a pipeline's loss function gives one loss for each micro-batch, not each sample"
        return super().why_not_measured(measurement)

    @property
    def between_steps(self) -> bool:
        return True

    @contextmanager
    def probing(self) -> Iterator[None]:
        engine = self.engine
        kept = ("data_iterator", "total_loss", "total_additional_losses", "loss")
        with (
            super().probing(),
            patched(engine, **{name: getattr(engine, name) for name in kept}),
            patched(self.module, micro_offset=self.module.micro_offset),  # it seeds the layers
        ):
            try:
                yield
            finally:
                engine.reset_activation_shape()

    def losses(self, loss_fn: LossFn, inputs: Iterable[Any], count: int) -> torch.Tensor:
        engine = self.engine
        self._run(schedule.InferenceSchedule, inputs, count)
        losses = torch.zeros(count, device=self.device)
        if engine.is_last_stage():
            losses.copy_(torch.stack(engine.fwd_outputs).reshape(-1))
        dist.broadcast(
            losses, engine._loss_stage_global_rank(), engine.grid.get_pipe_parallel_group()
        )
        return losses

    def _run(self, kind: Any, inputs: Iterable[Any], count: int) -> None:
        engine = self.engine
        engine.reset_activation_shape()
        engine.data_iterator, engine._compute_loss = iter(inputs), True
        engine.total_loss = engine.total_additional_losses = None
        engine._exec_schedule(kind(count, engine.num_stages, engine.stage_id))


class PipelineGradients(PipelinePasses, EngineBackend):
    """Adds backward passes. It is mixed in before the class of a ZeRO stage."""

    def backward(self, loss_fn: LossFn, inputs: Iterable[Any], weights: Sequence[float]) -> None:
        # The engine divides by its own number of micro-batches, and applies its own loss scale.
        scale = self.engine.gradient_accumulation_steps() * self.gradient_scale / self._loss_scale
        module_loss: Any = self.module.loss_fn or (lambda outputs, labels: outputs)
        remaining = iter(weights)

        def weighted(outputs: Any, labels: Any) -> Any:
            return module_loss(outputs, labels) * (next(remaining) * scale)

        with patched(self.module, loss_fn=weighted):
            self._run(_WithoutStep, inputs, len(weights))


class _WithoutStep(schedule.TrainSchedule):
    """The schedule of a training step, less the optimizer's update."""

    def steps(self) -> Iterator[list[Any]]:
        for commands in super().steps():
            yield [cmd for cmd in commands if not isinstance(cmd, schedule.OptimizerStep)]
