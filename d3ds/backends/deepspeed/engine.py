"""What all ZeRO stages share: passes through the engine that leave no trace in it."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import deepspeed
import torch
from deepspeed.runtime.base_optimizer import ZeROOptimizer

from d3ds.backends.base import Backend
from d3ds.backends.ranks import on_all_ranks, rank

# Training keeps its loss scale near overflow and skips the steps that overflow. One overflow
# would spoil a whole window's probe, so probes stay well below.
_LARGEST_PROBE_SCALE = 1024.0


class EngineBackend(Backend):
    def __init__(self, engine: Any, optimized: list[torch.nn.Parameter]) -> None:
        self.model = self.engine = engine
        self.module = engine.module
        self.device = engine.device
        self.wrapper = engine.optimizer
        chosen = {id(parameter) for parameter in optimized if parameter.requires_grad}
        self.named = {n: p for n, p in self.module.named_parameters() if id(p) in chosen}
        self.sizes = {name: full_size(parameter) for name, parameter in self.named.items()}

    @property
    def micro_batch_size(self) -> int:
        return int(self.engine.train_micro_batch_size_per_gpu())

    @property
    def batch_size(self) -> int:
        return int(self.engine.train_batch_size())

    @property
    def optimizer(self) -> torch.optim.Optimizer:
        return self.engine.basic_optimizer

    @property
    def steps_taken(self) -> int:
        return int(self.engine.global_steps)

    @property
    def between_steps(self) -> bool:
        return bool(self.engine.micro_steps % self.engine.gradient_accumulation_steps() == 0)

    @property
    def _loss_scale(self) -> float:
        """What `engine.backward` multiplies by. On stage 0 it does not, even in fp16."""
        is_zero = isinstance(self.wrapper, ZeROOptimizer)
        return float(getattr(self.wrapper, "loss_scale", 1)) if is_zero else 1.0

    @property
    def gradient_scale(self) -> float:
        return min(self._loss_scale, _LARGEST_PROBE_SCALE)

    def weights(self) -> list[torch.Tensor]:
        return [shard.of(shard.parameter.data) for shard in self.shards]

    @contextmanager
    def probing(self) -> Iterator[None]:
        engine = self.engine
        boundary, monitored_loss = engine._is_gradient_accumulation_boundary, engine.losses
        throughput_timer = vars(engine.tput_timer).copy()
        try:
            yield
        finally:
            self.clear_gradients()
            engine.set_gradient_accumulation_boundary(boundary)
            engine.losses = monitored_loss
            vars(engine.tput_timer).update(throughput_timer)

    def backward(self, loss: torch.Tensor, last: bool) -> None:
        self.engine.set_gradient_accumulation_boundary(last)
        self.engine.backward(loss * (self.gradient_scale / self._loss_scale), scale_wrt_gas=False)

    def clear_gradients(self) -> None:
        self.engine.zero_grad()
        self.wrapper.zero_grad()

    def _moment(self, master: torch.Tensor, offset: int, length: int) -> torch.Tensor:
        """Part of the second moment that hangs on one of the optimizer's own tensors."""
        moment = self.optimizer.state.get(master, {}).get("exp_avg_sq")
        if moment is None:
            return torch.zeros(1, device=master.device).expand(length)
        return moment.reshape(-1)[offset : offset + length]


def full_shape(parameter: torch.nn.Parameter) -> torch.Size:
    return getattr(parameter, "ds_shape", parameter.shape)


def full_size(parameter: torch.nn.Parameter) -> int:
    return full_shape(parameter).numel()


def init_distributed() -> None:
    # On a CPU this op compiles for a minute, and leaves its buffers in /dev/shm.
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    deepspeed.init_distributed(verbose=False)


def whole_state_dict(engine: Any) -> dict[str, torch.Tensor]:
    """The model's state in rank 0's host memory, gathered one parameter at a time."""
    copies: dict[int, torch.Tensor] = {}  # tied weights stay one tensor
    state = engine.module.state_dict(keep_vars=True)
    for tensor in {id(tensor): tensor for tensor in state.values()}.values():
        with deepspeed.zero.GatheredParameters([tensor]):
            if rank() == 0:
                copies[id(tensor)] = tensor.detach().to("cpu", copy=True)
    return {name: copies[id(tensor)] for name, tensor in state.items()} if copies else {}


def load_whole_state_dict(
    model: torch.nn.Module, read: Callable[[], dict[str, torch.Tensor]]
) -> None:
    """Rank 0 reads. Other ranks get the weights here if partitioned, and else from the engine."""
    saved = on_all_ranks(lambda: read() if rank() == 0 else {})
    for name, tensor in model.state_dict(keep_vars=True).items():
        with deepspeed.zero.GatheredParameters([tensor], modifier_rank=0), torch.no_grad():
            if name in saved:
                tensor.copy_(saved[name])


@contextmanager
def as_a_new_run(engine: Any) -> Iterator[None]:
    """A checkpoint loaded inside leaves the engine its own settings, schedule and step count."""
    groups, schedule = engine.basic_optimizer.param_groups, engine.lr_scheduler
    settings = [{k: v for k, v in group.items() if k not in ("params", "step")} for group in groups]
    engine.lr_scheduler = None
    yield
    engine.lr_scheduler = schedule
    for group, own in zip(engine.basic_optimizer.param_groups, settings, strict=True):
        group.update(own)
    engine.global_steps = engine.global_samples = engine.skipped_steps = 0


def set_batch_size(engine: Any, batch_size: int, micro_batch_size: int) -> None:
    """Change the batch between two optimizer steps."""
    engine.set_train_micro_batch_size(micro_batch_size)
    engine.set_train_batch_size(batch_size)
    engine.micro_steps = 0  # the engine finds a step's end by dividing this count


def layout_of(engine: Any) -> dict[str, Any]:
    """What decides how a checkpoint's files are laid out."""
    stage = int(engine.zero_optimization_stage())
    precision = "fp16" if engine.fp16_enabled() else "bf16" if engine.bfloat16_enabled() else "fp32"
    return {
        "world_size": engine.dp_world_size,
        "zero_stage": stage,
        "precision": precision,
        "round_robin_gradients": stage in (1, 2) and bool(engine.zero_round_robin_gradients()),
    }


@contextmanager
def saving_without_raising(engine: Any) -> Iterator[list[Exception]]:
    """Collect the errors of a save's writes. Raising one would leave other ranks at a barrier."""
    failures: list[Exception] = []
    save = engine.checkpoint_engine.save

    def attempt(*arguments: Any, **keywords: Any) -> None:
        try:
            save(*arguments, **keywords)
        except (OSError, RuntimeError) as error:
            failures.append(error)

    engine.checkpoint_engine.save = attempt
    engine._copy_recovery_script = lambda *_: None  # it writes outside the checkpoint's folder
    try:
        yield failures
    finally:
        del engine.checkpoint_engine.save, engine._copy_recovery_script
