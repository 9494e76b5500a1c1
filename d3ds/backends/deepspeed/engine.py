"""A DeepSpeed engine as a backend, whatever its ZeRO stage."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from deepspeed.runtime.base_optimizer import ZeROOptimizer
from deepspeed.utils.timer import SynchronizedWallClockTimer

from d3ds.backends.base import LARGEST_PROBE_SCALE, Backend, GradientAccess, LossFn, patched
from d3ds.backends.context import context_of
from d3ds.backends.deepspeed.loggers import write_figures
from d3ds.backends.deepspeed.split import locate
from d3ds.backends.ranks import from_all_ranks
from d3ds.backends.shards import ModelParallelCopies, ParamShard, rank_and_size, whole_sizes

_USUAL_PASSES = "_d3ds_usual_passes"  # on the engine, which several backends may share


class EngineLoop(Backend):
    """Any DeepSpeed engine: its batch sizes, its steps and its loggers."""

    counts_skipped_steps = True

    def __init__(self, engine: Any) -> None:
        self.model = self.engine = engine
        self.module = engine.module
        self.device = engine.device
        self.context = context_of(engine)
        self.data_group = self.context.data_group or engine.data_parallel_group
        self.needs_even_parts |= engine.has_moe_layers  # experts exchange buffers of one size

    @property
    def micro_batch_size(self) -> int:
        return int(self.engine.train_micro_batch_size_per_gpu())

    @property
    def batch_size(self) -> int:
        # `train_batch_size()` counts each copy of a batch, under AutoTP and context parallelism.
        passes = vars(self.engine).get(_USUAL_PASSES) or self.engine.gradient_accumulation_steps()
        return int(self.micro_batch_size * passes * self.data_ranks)

    def set_batch_size(self, batch_size: int, micro_batch_size: int) -> None:
        copies = self.engine.train_batch_size() // self.batch_size
        self.engine.set_train_micro_batch_size(micro_batch_size)
        self.engine._config.train_batch_size = batch_size * copies
        self._set_accumulation(batch_size // (micro_batch_size * self.data_ranks))

    def set_passes(self, passes: int | None) -> None:
        engine = self.engine
        usual = vars(engine).pop(_USUAL_PASSES, engine.gradient_accumulation_steps())
        if passes is not None:
            vars(engine)[_USUAL_PASSES] = usual
        self._set_accumulation(passes or usual)

    def _set_accumulation(self, passes: int) -> None:
        self.engine._config.gradient_accumulation_steps = passes
        self.engine.micro_steps = 0  # the engine finds a step's end by dividing this count

    @property
    def optimizer(self) -> torch.optim.Optimizer:
        return self.engine.basic_optimizer or self.engine.optimizer

    @property
    def steps_taken(self) -> int:
        return int(self.engine.global_steps)

    @property
    def between_steps(self) -> bool:
        engine = self.engine
        if engine._is_gradient_accumulation_boundary is not None:  # the loop decides, as Trainer's
            return bool(engine._is_gradient_accumulation_boundary)
        return bool(engine.micro_steps % engine.gradient_accumulation_steps() == 0)

    @contextmanager
    def probing(self) -> Iterator[None]:
        """So that no probe shows in the loss, the throughput or the timings that are logged."""
        engine = self.engine
        with (
            patched(engine, losses=None, timers=SynchronizedWallClockTimer()),
            patched(engine.tput_timer, **vars(engine.tput_timer)),
        ):
            yield

    def monitor(self, figures: Mapping[str, float]) -> None:
        write_figures(self.engine, figures)


class EngineBackend(EngineLoop, GradientAccess):
    """What all ZeRO stages share: backward passes that leave no trace in the engine."""

    def __init__(self, engine: Any, optimized: list[torch.nn.Parameter]) -> None:
        super().__init__(engine)
        self.wrapper = engine.optimizer
        chosen = {id(parameter) for parameter in optimized if parameter.requires_grad}
        located = [
            locate(engine, ParamShard(name, parameter, 0, full_size(parameter)))
            for name, parameter in self.module.named_parameters()
            if id(parameter) in chosen
        ]
        self._shared = [(held.parameter, group) for held, group in located if group is not None]
        self._copies = ModelParallelCopies()
        self._held = {
            id(held.parameter): held
            for held, copies in located
            if copies is None or rank_and_size(copies)[0] == 0
        }
        """The parameters that this rank's data-parallel group owns."""
        self.sizes = whole_sizes(self._held.values())
        if self.copies > 1 or engine.has_moe_layers:
            self.sizes = {n: s for sizes in from_all_ranks(self.sizes) for n, s in sizes.items()}

    @property
    def _loss_scale(self) -> float:
        """What `engine.backward` multiplies by. On stage 0 it does not, even in fp16."""
        is_zero = isinstance(self.wrapper, ZeROOptimizer)
        return float(getattr(self.wrapper, "loss_scale", 1)) if is_zero else 1.0

    @property
    def gradient_scale(self) -> float:
        return min(self._loss_scale, LARGEST_PROBE_SCALE)

    def publish_weights(self, as_before: bool = False) -> None:
        self._gather_weights()
        self._copies.update([(p.data, group) for p, group in self._shared], as_before)

    def _gather_weights(self) -> None:
        """Gather the updated weights within each data-parallel group."""
        raise NotImplementedError

    @contextmanager
    def probing(self) -> Iterator[None]:
        boundary = self.engine._is_gradient_accumulation_boundary
        try:
            with super().probing():
                yield
        finally:
            self.clear_gradients()
            self.engine.set_gradient_accumulation_boundary(boundary)

    def backward(self, loss_fn: LossFn, inputs: Iterable[Any], weights: Sequence[float]) -> None:
        scale = self.gradient_scale / self._loss_scale
        for number, (part, weight) in enumerate(zip(inputs, weights, strict=True), 1):
            loss = loss_fn(self.model, part) * weight
            self.engine.set_gradient_accumulation_boundary(number == len(weights))
            self.engine.backward(loss * scale, scale_wrt_gas=False)

    def clear_gradients(self) -> None:
        self.engine.zero_grad()
        self.wrapper.zero_grad()


def full_shape(parameter: torch.nn.Parameter) -> torch.Size:
    return getattr(parameter, "ds_shape", parameter.shape)


def full_size(parameter: torch.nn.Parameter) -> int:
    return full_shape(parameter).numel()
