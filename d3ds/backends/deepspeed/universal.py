"""Loading a ZeRO checkpoint on another number of ranks, through DeepSpeed's universal format."""

import contextlib
import io
from argparse import Namespace
from pathlib import Path
from typing import Any

import torch
from deepspeed.checkpoint import ds_to_universal
from deepspeed.checkpoint.constants import FROZEN_PARAM_FRAGMENTS

from d3ds.backends.deepspeed.engine import full_size
from d3ds.backends.ranks import rank


def convert(checkpoint: Path, universal: Path) -> None:
    """Runs in one process. Workers would be forks of a process that has threads and a GPU."""
    arguments = Namespace(
        input_folder=str(checkpoint),
        output_folder=str(universal),
        num_extract_workers=1,
        num_merge_workers=1,
        keep_temp_folder=False,
        strict=True,
        inject_missing_state=False,
    )
    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
        ds_to_universal.main(arguments)


def load(engine: Any, checkpoint: Path, universal: Path) -> dict[str, Any]:
    """Load `universal`, and mend what that load gets wrong from the original `checkpoint`."""
    _load_frozen(engine, checkpoint)
    engine._config.load_universal_checkpoint = True
    try:
        _, client_state = engine.load_checkpoint(str(universal.parent), tag=universal.name)
    finally:
        engine._config.load_universal_checkpoint = False
    # Groups that share one `step` tensor would each advance it, and so misjudge Adam's bias.
    for state in engine.basic_optimizer.state.values():
        if torch.is_tensor(state.get("step")):
            state["step"] = state["step"].clone()
    if engine.zero_optimization_stage() == 3:  # every group was given the first one's settings
        saved = _read(next(checkpoint.glob("*zero_pp_rank_0_*optim_states.pt")))
        groups = saved["optimizer_state_dict"]["optimizer_state_dict"]["param_groups"]
        for group, saved_group in zip(engine.basic_optimizer.param_groups, groups, strict=True):
            group.update({key: value for key, value in saved_group.items() if key != "params"})
    return dict(client_state)


@torch.no_grad()
def _load_frozen(engine: Any, checkpoint: Path) -> None:
    """The universal format holds only what the optimizer holds."""
    parameters = dict(engine.module.named_parameters())
    files = list(checkpoint.glob("*model_states.pt"))
    if engine.zero_optimization_stage() < 3:
        saved = _read(files[0])["module"]
        for name in parameters.keys() & saved.keys():
            parameters[name].copy_(saved[name])
        return
    by_rank = [
        _read(checkpoint / f"zero_pp_rank_{old_rank}_mp_rank_00_model_states.pt")
        for old_rank in range(len(files))
    ]
    engine.optimizer.checkpoint_event_prologue()  # no gathered copy may outlive the change
    for name in by_rank[0].get(FROZEN_PARAM_FRAGMENTS) or ():
        pieces = [state[FROZEN_PARAM_FRAGMENTS][name].reshape(-1) for state in by_rank]
        whole = torch.cat(pieces)[: full_size(parameters[name])]
        own = parameters[name].ds_tensor
        piece = whole[rank() * own.ds_numel :][: own.ds_numel]
        own.data[: len(piece)].copy_(piece)


def _read(path: Path) -> Any:
    return torch.load(path, map_location="cpu", weights_only=False, mmap=True)
