"""Simulating rank 0 of a job too large for this machine, with fake peers, model, GPU and data.

Everything else is d3ds as it runs on a cluster, so a benchmark measures its work on the host.
"""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from importlib import import_module
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
from torch.testing._internal.distributed.fake_pg import FakeStore

from d3ds.backends.base import GradientAccess, LossFn
from d3ds.backends.ranks import world_size
from d3ds.backends.shards import ParamShard
from d3ds.measure.sketcher import Sketcher

SEQ_LEN = 4096
SAMPLES_PER_RANK = 2
_TOKENS = 10**12
_VOCABULARY, _WIDTH, _INNER = 32_000, 4096, 11_008


def llama_7b(layers: int = 32) -> dict[str, tuple[int, ...]]:
    """Return the shapes of Llama 2 7B's parameters."""
    layer: dict[str, tuple[int, ...]] = {f"{name}_proj": (_WIDTH, _WIDTH) for name in "qkvo"}
    layer |= {f"{name}_proj": (_INNER, _WIDTH) for name in ("gate", "up")}
    layer |= {"down_proj": (_WIDTH, _INNER), "input_norm": (_WIDTH,), "post_norm": (_WIDTH,)}
    shapes = {f"layers.{n}.{name}": shape for n in range(layers) for name, shape in layer.items()}
    table = (_VOCABULARY, _WIDTH)
    return {"embed_tokens": table, **shapes, "norm": (_WIDTH,), "lm_head": table}


class FakeDataset:
    """A dataset of 10^12 tokens, which are generated as they are read."""

    def __len__(self) -> int:
        return _TOKENS // SEQ_LEN

    def __getitem__(self, index: int) -> dict[str, torch.Tensor]:
        tokens = (torch.arange(SEQ_LEN) + index) % _VOCABULARY
        return {"input_ids": tokens, "labels": tokens}


class FakeBackend(GradientAccess):
    """A backend with rank 0's ZeRO-3 shards, whose passes take no time.

    One number stands for each shard's weights, so d3ds makes as many tensor calls as it would on a
    GPU, and none of them has anything to compute.
    """

    def __init__(self, shapes: dict[str, tuple[int, ...]]) -> None:
        self.device, self.steps = torch.device("cpu"), 0
        self.model = self.module = torch.nn.ParameterList(torch.ones(1) for _ in shapes)
        self._optimizer = torch.optim.AdamW(self.module.parameters())
        self.shards = [
            ParamShard(name, parameter, 0, -(-torch.Size(shape).numel() // world_size()))
            for (name, shape), parameter in zip(shapes.items(), self.module, strict=True)
        ]
        # The absent ranks add nothing to a sum, so the totals that d3ds checks are this rank's.
        self.sizes = {shard.name: len(shard) for shard in self.shards}

    @property
    def micro_batch_size(self) -> int:
        return SAMPLES_PER_RANK

    @property
    def batch_size(self) -> int:
        return SAMPLES_PER_RANK * world_size()

    @property
    def optimizer(self) -> torch.optim.Optimizer:
        return self._optimizer

    @property
    def steps_taken(self) -> int:
        return self.steps

    def weights(self) -> list[torch.Tensor]:
        return [shard.parameter.data for shard in self.shards]

    def publish_weights(self, as_before: bool = False) -> None:
        pass

    def backward(self, loss_fn: LossFn, inputs: Iterable[Any], weights: Sequence[float]) -> None:
        list(inputs)

    def losses(self, loss_fn: LossFn, inputs: Iterable[Any], count: int) -> torch.Tensor:
        return 1 + torch.rand(len(list(inputs)))

    def gradients(self) -> list[torch.Tensor]:
        return list(torch.randn(len(self.shards), 1))

    def clear_gradients(self) -> None:
        pass

    def second_moments(self) -> list[torch.Tensor]:
        return list(torch.ones(len(self.shards), 1))


@contextmanager
def rank_zero_of(ranks: int) -> Iterator[None]:
    """Inside, `attach` takes a `FakeBackend`, collectives return at once and sketches are noise."""
    dist.init_process_group("fake", rank=0, world_size=ranks, store=FakeStore())
    kernels = {
        "sketch": lambda self, _: torch.randn(self.dim, dtype=torch.float64),
        "sketch_with_square": lambda self, _: torch.rand(2, self.dim, dtype=torch.float64),
        "signs": lambda self, seed, devices: [torch.ones(1) for _ in devices],
    }
    attaching = import_module("d3ds.integrations.attach")
    try:
        with (
            mock.patch.object(attaching, "backend_for", lambda engine, *_: engine),
            mock.patch.multiple(Sketcher, **kernels),  # type: ignore[call-overload]
        ):
            yield
    finally:
        dist.destroy_process_group()
