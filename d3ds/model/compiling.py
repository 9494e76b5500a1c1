"""`model.compile`: one graph that serves every block, and rows of any number and length."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from transformers.modeling_layers import GradientCheckpointingLayer

from d3ds.errors import D3dsError


def blocks_of(network: torch.nn.Module) -> list[Any]:
    blocks = [m for m in network.modules() if isinstance(m, GradientCheckpointingLayer)]
    if not blocks:
        raise D3dsError("model.compile: transformers marks no blocks in this model; leave it out")
    return blocks


def compile_blocks(network: torch.nn.Module) -> None:
    """Compile each block's `forward`, which leaves its hooks and its parameters' names alone.

    Call it before `deepspeed.initialize`. ZeRO-3 then gathers a block's weights at once, as its
    hooks on the layers inside would each break the graph.
    """
    from deepspeed.utils import set_z3_leaf_module

    for block in blocks_of(network):
        set_z3_leaf_module(block, True)
        block.forward = _compiled_forward(block)


def _compiled_forward(block: Any) -> Callable[..., Any]:
    """Checkpointing stays outside the graph: inside, any side effect would leave it uncompiled."""
    plain = type(block).forward.__wrapped__  # transformers wraps it in its checkpointing
    graph = torch.compile(plain, dynamic=True)

    def forward(*arguments: Any, **keywords: Any) -> Any:
        if not torch.is_grad_enabled():  # validation is too short to repay a graph of its own
            return plain(block, *arguments, **keywords)
        run = partial(_run, graph, block, **keywords)
        if block.gradient_checkpointing and block.training:
            return block._gradient_checkpointing_func(run, *arguments)
        return run(*arguments)

    return forward


def _run(graph: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Any:
    from torch._dynamo import config as dynamo
    from torch._functorch import config as autograd
    from torch.fx.experimental import _config as shapes

    with (
        # Two sizes that happen to be equal in the first pass must not be tied.
        shapes.patch(use_duck_shape=False),  # type: ignore[attr-defined]
        # Each kind of block has a graph for training, and others for probes.
        dynamo.patch(recompile_limit=64, specialize_float=True),
        # A saved view of a weight would keep it in memory after ZeRO-3 has let it go.
        autograd.patch(recompute_views=True),
    ):
        return graph(*arguments, **keywords)
