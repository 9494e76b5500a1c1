"""The backend for what a user hands to `attach`. Only the framework in use is imported."""

from typing import Any

import torch

from d3ds.backends.base import Backend
from d3ds.errors import D3dsError


def backend_for(
    engine: Any,
    optimizer: Any = None,
    batch_size: int | None = None,
    micro_batch_size: int | None = None,
) -> Backend:
    homes = {kind.__module__ + "." + kind.__name__ for kind in type(engine).__mro__}
    if "deepspeed.runtime.engine.DeepSpeedEngine" in homes:
        from d3ds.backends.deepspeed.stages import engine_backend

        backend = engine_backend(engine)
        for name, given in [("batch_size", batch_size), ("micro_batch_size", micro_batch_size)]:
            if given not in (None, own := getattr(backend, name)):
                raise D3dsError(f"attach: {name} is {given}, but the engine's config says {own}")
        return backend
    if not isinstance(engine, torch.nn.Module):
        raise D3dsError(
            f"attach needs a DeepSpeed engine or a torch.nn.Module, not a {type(engine).__name__}"
        )
    if optimizer is None or batch_size is None:
        raise D3dsError(
            f"attach: a {type(engine).__name__} is not the engine from deepspeed.initialize, "
            "so optimizer and batch_size are needed too"
        )
    if any(home.startswith("megatron.") for home in homes):
        from d3ds.backends.megatron import MegatronBackend

        return MegatronBackend(engine, optimizer, batch_size, micro_batch_size)
    from d3ds.backends.plain import TorchBackend

    return TorchBackend(engine, optimizer, batch_size, micro_batch_size)
