"""PyTorch's FSDP2."""

from contextlib import contextmanager
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch.distributed import fsdp
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.tensor import Shard

from tests.backends.loops import Loop
from tests.backends.tasks import TASKS
from tests.backends.torch_engines import Engine
from tests.support.neighbours import own_globals


class FsdpLoop(Loop):
    def weights(self):
        own = (p.to_local() if hasattr(p, "to_local") else p for p in self.model.parameters())
        return [tensor.detach().numpy().copy() for tensor in own]


class LateSyncLoop(FsdpLoop):
    """It sums the gradients over the ranks, once a step, and leaves the switches off."""

    def step(self, batches):
        self.optimizer.zero_grad()
        for batch in batches:
            self.switch(batch is batches[-1])
            (self.loss(batch) / (len(batches) * dist.get_world_size())).backward()
        self.optimizer.step()
        self.switch(False)

    def switch(self, on):
        self.model.set_requires_gradient_sync(on)
        self.model.set_reshard_after_backward(on)
        self.model.set_is_last_backward(on)


def average(parameter):
    dist.all_reduce(parameter.grad.div_(dist.get_world_size()))


@dataclass(frozen=True)
class Fsdp(Engine):
    """No size of the awkward model divides by 2 or 3, and its temperature has empty shards."""

    task: str = "awkward"
    replicas: int = 1
    precision: str = "fp32"
    variant: str = "plain"

    def __str__(self):
        return f"fsdp2-{self.task}-{self.replicas}x-{self.precision}-{self.variant}"

    @contextmanager
    def start(self, dropout):
        with own_globals():
            model = self.sharded(TASKS[self.task].build(dropout))
            loop = LateSyncLoop if self.variant == "late sync" else FsdpLoop
            yield loop(self.task, model, self.optimizer(model), micro_batch_size=1)

    def optimizer(self, model):
        return TASKS[self.task].optimizer(model)

    def sharded(self, model):
        shape, names = (self.replicas, dist.get_world_size() // self.replicas), ("copy", "shard")
        first = 0 if self.replicas > 1 else 1
        mesh = dist.init_device_mesh("cpu", shape[first:], mesh_dim_names=names[first:])
        dtype = {"fp32": None, "bf16": torch.bfloat16}[self.precision]
        options = {"mesh": mesh, "mp_policy": fsdp.MixedPrecisionPolicy(dtype, torch.float32)}
        if self.variant == "columns":
            options["shard_placement_fn"] = lambda p: Shard(p.ndim - 1 if p.shape[-1] == 8 else 0)
        if self.variant == "offload":
            options["offload_policy"] = fsdp.CPUOffloadPolicy(pin_memory=False)
        if self.variant == "whole norm":  # as Trainer keeps adapters beside a sharded model
            options["ignored_params"] = set(model.norm.parameters())
            for parameter in model.norm.parameters():
                parameter.register_post_accumulate_grad_hook(average)
        if self.task == "awkward":
            blocks = [model.frozen, model.block]
        elif self.task == "pipeline":
            blocks = [model.layers[0], model.layers[3]]
        else:
            blocks = model.model.layers
            blocks[0] = checkpoint_wrapper(blocks[0])
        for module in [*blocks, model]:
            fsdp.fully_shard(module, **options)
            if self.variant == "late sync":
                module.set_gradient_divide_factor(1.0)
                module.set_force_sum_reduction_for_comms(True)
        return model
