"""Megatron-Core's GPT on gloo, against the same GPT unsplit; and its `consumed_samples`."""

from dataclasses import dataclass

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import d3ds
from d3ds.order.shuffle import Shuffle
from tests.support.engines import error_of, token_dataset
from tests.support.neighbours import (
    assert_same_measurements,
    isolated,
    megatron_without_cuda,
    relative_error,
    stored,
    true_sketch,
)

DIM = 300


def loss_fn(model, batch):
    tokens, labels = batch["tokens"][:, :-1], batch["tokens"][:, 1:]
    positions = torch.arange(tokens.shape[1]).expand_as(tokens)
    causal = torch.ones(1, 1, 8, 8, dtype=torch.bool).triu(1)
    return model(tokens, positions, causal, labels=labels).mean()


@dataclass(frozen=True)
class Layout:
    tensor: int = 1
    distributed: bool = False
    overlap: bool = False
    per_token: bool = False
    bf16: bool = False

    def build(self, dropout=0.0):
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


@isolated
def megatron_run(layout, dropout=0.0, **keywords):
    from megatron.core.distributed import finalize_model_grads

    with megatron_without_cuda():
        model, optimizer = layout.wrap(layout.build(dropout))
        torch.manual_seed(torch.distributed.get_rank())  # so that shared weights drift apart
        settings = {"window": 2, "steps": 4, "sketch_dim": DIM, "step_size": 0.3} | keywords
        sizes = {"batch_size": 8, "micro_batch_size": 2}
        scheduler = d3ds.attach(
            model, token_dataset(), optimizer=optimizer, loss_fn=loss_fn, **sizes, **settings
        )
        passes = 4 if layout.per_token else 4 // model.dp_group.size()
        for batches in scheduler.by_step():
            model.zero_grad_buffer()
            optimizer.zero_grad()
            with model.no_sync():
                for batch in batches[:-1]:
                    (loss_fn(model, batch) / passes).backward()
            (loss_fn(model, batches[-1]) / passes).backward()
            finalize_model_grads([model])
            optimizer.step()
        if layout.distributed:
            model.start_param_sync(force_sync=True)
        return [parameter.detach().float().numpy() for parameter in model.parameters()]


@isolated
def first_sketch_by_autograd():
    samples = [token_dataset()[i] for i in Shuffle(60, 8, seed=0).batches(0, 1)[0]]
    with megatron_without_cuda():
        gpt = Layout().build()
        return true_sketch(gpt, loss_fn(gpt, torch.utils.data.default_collate(samples)), DIM)


@pytest.fixture(scope="module")
def unsplit(ranks, tmp_path_factory):
    store = tmp_path_factory.mktemp("unsplit")
    ranks[1].run(megatron_run, Layout(), store=store, shadow=True)
    return store, ranks[1].first(first_sketch_by_autograd)


LAYOUTS = [
    (2, Layout(tensor=2)),
    (2, Layout(tensor=2, bf16=True)),
    (2, Layout(distributed=True, bf16=True)),
    (2, Layout(overlap=True, per_token=True)),
    (4, Layout(tensor=2, distributed=True)),
    (4, Layout(tensor=2, distributed=True, overlap=True)),
]


@pytest.mark.parametrize(("size", "layout"), LAYOUTS, ids=str)
def test_sketches_equal_those_of_the_unsplit_model(ranks, tmp_path, unsplit, size, layout):
    ranks[size].run(megatron_run, layout, store=tmp_path, shadow=True)
    error = relative_error(stored(tmp_path, "gradient")[0, 0], unsplit[1])
    assert error < (4e-2 if layout.bf16 else 1e-4)
    if layout.bf16:
        assert_same_measurements(tmp_path, unsplit[0], "moment_root", tolerance=0.1)
        return
    names = ("gradient", "gradient_squared", "curvature", "moment_root", "advantage")
    assert_same_measurements(tmp_path, unsplit[0], *names)


@pytest.mark.parametrize(("size", "layout"), LAYOUTS, ids=str)
def test_a_shadow_run_leaves_no_trace(ranks, size, layout):
    shuffled = ranks[size].run(megatron_run, layout, 0.2, policy="shuffle")
    shadow = ranks[size].run(megatron_run, layout, 0.2, shadow=True, estimator="secant")
    np.testing.assert_equal(shadow, shuffled)


@isolated
def refusals():
    with megatron_without_cuda():
        model, optimizer = Layout().wrap(Layout().build())
        keywords = {"optimizer": optimizer, "batch_size": 8}
        bare = error_of(d3ds.attach, model.module, token_dataset(), **keywords)
        model.config.context_parallel_size = 2
        return bare, error_of(d3ds.attach, model, token_dataset(), **keywords)


def test_what_is_not_supported_is_refused_by_name(ranks):
    bare, context = ranks[1].first(refusals)
    assert "not a bare GPTModel" in bare
    assert context == "d3ds does not support Megatron's context parallelism"


def sequence(consumed, micro, ranks, **keywords):
    """What all ranks read, pass by pass."""
    data = token_dataset(53)
    samplers = [
        d3ds.MegatronBatchSampler(data, consumed, micro, rank, ranks, **keywords)
        for rank in range(ranks)
    ]
    return [index for passes in zip(*samplers, strict=True) for ids in passes for index in ids]


@given(st.integers(0, 52), st.sampled_from([(1, 1), (3, 2), (1, 3)]))
def test_the_sampler_depends_on_consumed_samples_alone(consumed, split):
    """As Megatron's: it goes on from any count, and drops what does not fill a pass."""
    settings = {"global_batch_size": 6, "window": 3}
    whole = sequence(0, 1, 1, **settings)
    assert whole != sorted(whole) == list(range(53))
    assert all(place // 18 == index // 18 for place, index in enumerate(whole))
    left = whole[consumed:]
    assert sequence(consumed, *split, **settings) == left[: len(left) - len(left) % np.prod(split)]


def test_the_sampler_follows_an_exported_order():
    order = np.random.default_rng(0).integers(53, size=(20, 6))
    assert sequence(12, 3, 2, global_batch_size=6, order=order) == order[2:].ravel().tolist()
    assert "ids from 1 to 53" in error_of(sequence, 0, 3, 2, global_batch_size=6, order=[1, 53])
    assert "no samples are left" in error_of(sequence, 53, 3, 2, global_batch_size=6)
