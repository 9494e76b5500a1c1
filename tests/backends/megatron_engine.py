"""Megatron-Core's GPT on gloo."""

from contextlib import contextmanager
from dataclasses import dataclass

import torch

from tests.backends.loops import Loop
from tests.backends.torch_engines import Engine
from tests.support.neighbours import megatron_without_cuda, own_globals


class MegatronLoop(Loop):
    def step(self, batches):
        from megatron.core.distributed import finalize_model_grads

        model = self.model
        passes = len(batches)
        if model.config.calculate_per_token_loss:  # the ranks' gradients are summed, not averaged
            passes *= model.dp_group.size()
        model.zero_grad_buffer()
        self.optimizer.zero_grad()
        with model.no_sync():
            for batch in batches[:-1]:
                (self.loss(batch) / passes).backward()
        (self.loss(batches[-1]) / passes).backward()
        finalize_model_grads([model])
        self.optimizer.step()

    def whole_model(self):
        return self.model.module

    def weights(self):
        if self.model.ddp_config.use_distributed_optimizer:
            self.model.start_param_sync(force_sync=True)
        return super().weights()


@dataclass(frozen=True)
class Megatron(Engine):
    tensor: int = 1
    distributed: bool = False
    overlap: bool = False
    per_token: bool = False
    bf16: bool = False

    task = "megatron"

    def __str__(self):
        options = [name for name, value in vars(self).items() if value is True]
        return "-".join([f"megatron-tensor{self.tensor}", *options])

    @property
    def precision(self):
        return "bf16" if self.bf16 else "fp32"

    def unsplit(self):
        return 1, Megatron()

    @contextmanager
    def start(self, dropout):
        with own_globals(), megatron_without_cuda():
            yield MegatronLoop(self.task, *self.wrap(self.build(dropout)), micro_batch_size=2)

    def build(self, dropout):
        """Made on the CPU, each weight is drawn whole and then cut, so all layouts share them."""
        from megatron.core import parallel_state
        from megatron.core.models.gpt import GPTModel
        from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
        from megatron.core.transformer import TransformerConfig

        parallel_state.initialize_model_parallel(self.tensor)
        torch.manual_seed(0)
        config = TransformerConfig(
            num_layers=1,
            hidden_size=8,
            ffn_hidden_size=12,
            num_attention_heads=2,
            gated_linear_unit=True,  # which gives a weight a stride of 2
            activation_func=torch.nn.functional.silu,
            add_bias_linear=True,
            init_method_std=0.3,
            hidden_dropout=dropout,
            attention_dropout=0.0,
            use_cpu_initialization=True,
            tensor_model_parallel_size=self.tensor,
            calculate_per_token_loss=self.per_token,
            bf16=self.bf16,
            params_dtype=torch.bfloat16 if self.bf16 else torch.float32,
        )
        spec = get_gpt_layer_local_spec()
        return GPTModel(config, spec, 24, 8, share_embeddings_and_output_weights=True)

    def wrap(self, gpt):
        from megatron.core import distributed
        from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
        from megatron.core.transformer.module import Float16Module

        shared = {"use_distributed_optimizer": self.distributed}
        shared["overlap_param_gather"] = self.distributed and self.overlap
        settings = distributed.DistributedDataParallelConfig(
            overlap_grad_reduce=self.overlap, bucket_size=300, grad_reduce_in_fp32=True, **shared
        )
        module = Float16Module(gpt.config, gpt) if self.bf16 else gpt
        model = distributed.DistributedDataParallel(gpt.config, settings, module)
        # Epsilon is large, or Adam would blow up the rounding in the keys' bias, which is idle.
        rates = OptimizerConfig(lr=0.01, adam_eps=1e-4, clip_grad=0.0, bf16=self.bf16, **shared)
        return model, get_megatron_optimizer(rates, [model])
