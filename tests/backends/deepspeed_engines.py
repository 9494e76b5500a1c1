"""DeepSpeed: ZeRO, and pipeline, tensor and expert parallelism."""

from contextlib import contextmanager, nullcontext
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import nn

import d3ds
from tests.backends.loops import Loop
from tests.backends.tasks import TASKS, Experts, Stages, cross_entropy, seeded_by_name
from tests.backends.torch_engines import Engine
from tests.support.engines import VOCABULARY, Setup, weights_of
from tests.support.neighbours import own_globals

FUSED_MLP = {
    "use_default_specs": False,
    "layer_specs": [
        {"patterns": [r".*gate_up_proj\.weight$"], "partition_type": "column", "shape": [2, -1]},
        {"patterns": [r".*down_proj\.weight$"], "partition_type": "row"},
    ],
}


class DeepSpeedLoop(Loop):
    def step(self, batches):
        for batch in batches:
            self.model.backward(self.loss(batch))
            self.model.step()

    def weights(self):
        return weights_of(self.model)

    def save(self, folder, state):
        d3ds.save_checkpoint(self.model, folder / "checkpoints", state, background=True)
        d3ds.wait_for_checkpoint()

    def load(self, folder):
        return d3ds.load_checkpoint(self.model, folder / "checkpoints")


class SplitLoop(DeepSpeedLoop):
    def weights(self):
        own = (getattr(p, "ds_tensor", p) for p in self.model.parameters())
        return [tensor.detach().float().numpy() for tensor in own]

    def share_dropout(self):
        torch.manual_seed(self.model.data_parallel_group.rank())


class PipelineLoop(SplitLoop):
    def step(self, batches):
        self.losses.append(self.model.train_batch(iter(batches)).item())


@dataclass(frozen=True)
class Zero(Engine):
    setup: Setup
    task: str = "awkward"

    def __str__(self):
        return str(self.setup)

    @property
    def precision(self):
        return self.setup.precision

    @property
    def keeps_true_moments(self):
        """On stage 0 DeepSpeed divides by a loss scale that it never multiplied by."""
        return (self.setup.stage, self.precision) != (0, "fp16")

    @contextmanager
    def start(self, dropout):
        task = TASKS[self.task]
        model = task.build(dropout)
        model.recompute = self.setup.recompute
        keywords = {"loss_fn": None} if self.task == "awkward" else {}  # the default must do
        has_own_groups = "zero_hpz_partition_size" in self.setup.zero
        with own_globals() if has_own_groups else nullcontext():
            yield DeepSpeedLoop(self.task, self.setup.engine(model, task.optimizer), **keywords)


@dataclass(frozen=True)
class Split(Engine):
    """The task's model split `ways` ways: as a pipeline, by experts, or else by AutoTP."""

    task: str = "pipeline"
    ways: int = 2
    stage: int = 0
    precision: str = "fp32"

    def __str__(self):
        return f"{self.task}{self.ways}-zero{self.stage}-{self.precision}"

    @contextmanager
    def start(self, dropout):
        with own_globals():
            if self.task == "pipeline":
                yield PipelineLoop(self.task, self.engine(dropout), loss_fn=None)
            else:
                yield SplitLoop(self.task, self.engine(dropout))

    def model(self, dropout):
        from deepspeed.moe.layer import MoE
        from deepspeed.pipe import PipelineModule, TiedLayerSpec

        if self.task == "pipeline":
            tied = ("embed", nn.Embedding, VOCABULARY, 6)
            head = TiedLayerSpec(*tied, forward_fn=lambda embed, hidden: hidden @ embed.weight.T)
            layers = [TiedLayerSpec(*tied), *Stages(dropout).layers, head]
            layout = {"partition_method": "uniform", "seed_layers": self.stage == 0}
            return seeded_by_name(
                PipelineModule(layers, self.ways, loss_fn=cross_entropy, **layout)
            )
        if self.task != "experts":
            return TASKS[self.task].build(dropout)
        roomy = {"capacity_factor": 4, "eval_capacity_factor": 4, "use_rts": False}
        model = Experts(dropout, lambda expert: MoE(6, expert, 4, self.ways, **roomy))
        first = dist.get_rank() % self.ways * 4 // self.ways

        def rename(name):
            before, mark, after = name.partition("deepspeed_experts.")
            return f"{before}{mark}{first + int(after[0])}{after[1:]}" if mark else name

        return seeded_by_name(model, rename)

    def engine(self, dropout):
        import deepspeed
        from deepspeed.moe.utils import split_params_into_different_moe_groups_for_optimizer

        model = self.model(dropout)
        group = {"params": list(model.parameters()), "name": "all"}
        readers = dist.get_world_size() // (1 if self.task == "experts" else self.ways)
        config = {
            "train_micro_batch_size_per_gpu": 2,
            "gradient_accumulation_steps": TASKS[self.task].batch_size // (2 * readers),
            "zero_optimization": {"stage": self.stage, "reduce_bucket_size": 400},
            "optimizer": {"type": "AdamW", "params": {"lr": 0.01, "torch_adam": True}},
            "gradient_clipping": 0.0,
            "bf16": {"enabled": self.precision == "bf16"},
        }
        if self.task in ("llama", "phi3"):
            config["tensor_parallel"] = {"autotp_size": self.ways}
            config["tensor_parallel"] |= (
                {"partition_config": FUSED_MLP} if self.task == "phi3" else {}
            )
        if self.precision == "bf16" and self.task == "pipeline":
            config["data_types"] = {"grad_accum_dtype": "fp32"}
        groups = split_params_into_different_moe_groups_for_optimizer(group)
        return deepspeed.initialize(model=model, model_parameters=list(groups), config=config)[0]
