"""Helpers that control how DeepSpeed writes and finds a checkpoint's files."""

import glob
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from deepspeed.checkpoint.utils import torch_load_mmap
from deepspeed.runtime import engine as engine_module
from deepspeed.runtime.checkpoint_engine import TorchCheckpointEngine

from d3ds.backends.base import patched


@contextmanager
def plain_files(engine: Any) -> Iterator[None]:
    """Inside, the engine saves and loads with torch, whichever writer its config names.

    The other writers return before the bytes are written, or spread one file over several ranks.
    """
    plain = TorchCheckpointEngine()
    with (
        patched(engine_module, create_checkpoint_engine=lambda **_: plain),
        patched(engine, checkpoint_engine=plain, save_non_zero_checkpoint=False),
    ):
        engine._configure_checkpointing()  # it asks the writer which ranks save the model
        yield


def files_of(engine: Any, checkpoint: Path, client_state: dict[str, Any]) -> dict[str, Any]:
    """Go through a save, and return what this rank would write, by the file's name.

    DeepSpeed writes between barriers, where a slow disk trips the time-out and a full one leaves
    the other ranks waiting. The result holds the live tensors: use it before the next step.
    """
    files: dict[str, Any] = {}

    def keep(state_dict: Any, path: str) -> None:
        files[Path(path).name] = state_dict

    with (
        plain_files(engine),
        patched(engine.checkpoint_engine, save=keep),
        patched(engine, _copy_recovery_script=lambda *_: None),  # it writes outside the checkpoint
    ):
        engine.save_checkpoint(
            str(checkpoint.parent), checkpoint.name, client_state, save_latest=False
        )
    return files


def find_not_finite(engine: Any) -> str | None:
    """Name the first weight or optimizer state on this rank that has a NaN or an infinity.

    Buffers and frozen parameters are left out: training does not move the latter, and a mask among
    them may be infinite on purpose.
    """
    named = [
        (f"the weight {name}", getattr(parameter, "ds_tensor", parameter))
        for name, parameter in engine.module.named_parameters()
        if parameter.requires_grad
    ]
    optimizer = engine.basic_optimizer
    masters = [p for group in getattr(optimizer, "param_groups", ()) for p in group["params"]]
    masters += getattr(engine.optimizer, "fp32_partitioned_groups_flat", ())
    named += [("the master weights", master) for master in masters]
    for state in getattr(optimizer, "state", {}).values():
        named += [(f"the optimizer's {key}", value) for key, value in state.items()]
    named = [(n, t) for n, t in named if torch.is_tensor(t) and t.is_floating_point() and t.numel()]
    # The extremes carry any NaN or infinity, and need no copy of the tensor.
    checks = [torch.stack(torch.aminmax(t.detach())).isfinite().all() for _, t in named]
    are_finite = torch.stack([c.to(engine.device) for c in checks]).tolist() if checks else []
    return next((name for (name, _), ok in zip(named, are_finite, strict=True) if not ok), None)


def read_model_state(checkpoint: Path) -> Any:
    """Read rank 0's model file. It is a pickle, so verify the checkpoint first."""
    path = min(checkpoint.glob("[!.]*model_states.pt"))
    return torch_load_mmap(str(path), map_location="cpu", weights_only=False)


def saved_shapes(checkpoint: Path) -> dict[str, torch.Size]:
    state = read_model_state(checkpoint)
    shapes = {n: t.shape for n, t in (state["module"] or {}).items() if torch.is_tensor(t)}
    for whole in [*(state.get("param_shapes") or ()), state.get("frozen_param_shapes") or {}]:
        shapes |= whole  # under ZeRO-3, the module holds only placeholders
    return shapes


@contextmanager
def literal_path(folder: Path) -> Iterator[None]:
    """Escape `folder` in DeepSpeed's glob patterns, which would find nothing in `runs/b[1]`."""
    search, prefix = glob.glob, str(folder)

    def search_in_folder(pattern: Any, **keywords: Any) -> list[Any]:
        if isinstance(pattern, str) and pattern.startswith(prefix):
            pattern = glob.escape(prefix) + pattern.removeprefix(prefix)
        return search(pattern, **keywords)

    with patched(glob, glob=search_in_folder):
        yield
