"""Checks that saved weights fit a model."""

from collections.abc import Mapping, Sequence

import torch

from d3ds.errors import D3dsError


def shapes_of(model: torch.nn.Module) -> dict[str, list[int]]:
    """Return each parameter's full shape, even if ZeRO-3 has partitioned it."""
    return {name: list(getattr(p, "ds_shape", p.shape)) for name, p in model.named_parameters()}


def check_shapes(what: str, saved: Mapping[str, Sequence[int]], model: torch.nn.Module) -> None:
    for name, shape in shapes_of(model).items():
        found = tuple(saved[name]) if name in saved else None
        if found != tuple(shape):
            raise D3dsError(
                f"{what} is of another model: {name} should have the shape {tuple(shape)}, "
                f"and has {found}"
            )
