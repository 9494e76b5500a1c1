"""Chooses the backend for an engine or a model. Only the framework in use is imported."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from d3ds.backends.base import Backend, Unsupported
from d3ds.backends.ranks import launched_ranks, world_size
from d3ds.backends.shards import Group
from d3ds.errors import D3dsError


def backend_for(
    engine: Any,
    optimizer: Any = None,
    batch_size: int | None = None,
    micro_batch_size: int | None = None,
    data_group: Group = None,
) -> Backend:
    """Return a backend that reads the engine's gradients if possible, else a forward-only one."""
    classes = {kind.__module__ + "." + kind.__name__ for kind in type(engine).__mro__}
    if "deepspeed.runtime.engine.DeepSpeedEngine" in classes:
        from d3ds.backends.deepspeed.zero import engine_backend, engine_loop

        backend = _either(partial(engine_backend, engine), partial(engine_loop, engine))
        for name, given in [("batch_size", batch_size), ("micro_batch_size", micro_batch_size)]:
            if given not in (None, configured := getattr(backend, name)):
                raise D3dsError(
                    f"attach: {name} is {given}, but the engine's config says {configured}"
                )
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
    if launched_ranks() > world_size():
        raise D3dsError(
            f"attach: {launched_ranks()} ranks were launched, but they share no process group, so "
            "each would train alone on the same samples. Call "
            "torch.distributed.init_process_group first, and wrap the model, as in DDP."
        )
    loop = (engine, optimizer, batch_size, micro_batch_size)
    if any(name.startswith("megatron.") for name in classes):
        from d3ds.backends.megatron import MegatronBackend, MegatronLoop

        return _either(partial(MegatronBackend, *loop), partial(MegatronLoop, *loop))
    from d3ds.backends.plain import TorchBackend, TorchLoop, fsdp_modules

    forward_only = partial(TorchLoop, *loop, data_group)
    if fsdp_modules(engine):
        from d3ds.backends.fsdp import FsdpBackend

        return _either(partial(FsdpBackend, *loop, data_group), forward_only)
    return _either(partial(TorchBackend, *loop, data_group), forward_only)


def _either(with_gradients: Callable[[], Backend], forward_only: Callable[[], Backend]) -> Backend:
    try:
        return with_gradients()
    except Unsupported as refusal:
        backend = forward_only()
        backend.why_no_gradients = str(refusal)
        return backend
