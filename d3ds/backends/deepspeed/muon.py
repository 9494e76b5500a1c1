"""Support for DeepSpeed's Muon: which parameters it trains, and how its momentum is laid out."""

import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import deepspeed
import torch
from deepspeed.runtime.zero.stage_1_and_2 import DeepSpeedZeroOptimizer

from d3ds.backends.base import patched

BY_WEIGHT, BY_MATRIX = "momentum by weight", "momentum by whole matrix"


def momentum_layout(engine: Any) -> str | None:
    """Return how Muon's momentum is sharded, or None if the engine has no Muon.

    ZeRO 1 and 2 give a rank the whole momentum of each matrix that reaches into its partition,
    unless they offload it. Elsewhere it is laid out as the weights are.
    """
    groups = getattr(engine.basic_optimizer, "param_groups", ())
    if not any(group.get("use_muon") for group in groups):
        return None
    wrapper = engine.optimizer
    is_whole = isinstance(wrapper, DeepSpeedZeroOptimizer) and not wrapper.cpu_offload
    return BY_MATRIX if is_whole else BY_WEIGHT


@contextmanager
def left_to_adam(model: Any, names: list[str]) -> Iterator[None]:
    """Make an engine that is built inside use Adam for `names`, the embeddings and the head.

    DeepSpeed would give Muon every matrix that is not named `embed` or `lm_head`.
    """
    tag = deepspeed.set_optimizer_flags

    def tag_and_correct(*arguments: Any) -> None:
        tag(*arguments)
        embeddings = [
            module for module in model.modules() if isinstance(module, torch.nn.Embedding)
        ]
        excluded = torch.nn.ModuleList([*embeddings, model.get_output_embeddings()])
        for parameter in [*excluded.parameters(), *map(model.get_parameter, names)]:
            vars(parameter)["use_muon"] = False

    with patched(deepspeed, set_optimizer_flags=tag_and_correct):
        yield


def run_uncompiled() -> None:
    """Take `torch.compile` off the update, in this process.

    It would need a compiler, and a process's first step would run other kernels than later ones,
    so that a resumed run could round differently.
    """
    from deepspeed.runtime.zero.muon import muon_optimizer, original_muon

    for name in ("muon_update", "zeropower_via_gram_newtonschulz", "zeropower_via_newtonschulz5"):
        setattr(original_muon, name, inspect.unwrap(getattr(original_muon, name)))
    muon_optimizer.muon_update = original_muon.muon_update
