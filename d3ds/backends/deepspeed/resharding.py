"""Loading a ZeRO checkpoint that another number of ranks saved.

ZeRO cuts vectors into one equal partition for each rank: on stages 1 and 2 the flat buffer of each
parameter group, and on stage 3 each parameter. So a rank's new partition is a stretch of a few
neighbouring old ones. Each rank maps those files, assembles the state that it would have saved
itself, and hands that to DeepSpeed's usual load. Nothing is written, and no rank reads more than
its own share. Any optimizer will do whose state is scalars and one value for each weight, and
so will DeepSpeed's Muon.
"""

from collections.abc import Callable, Iterator
from copy import deepcopy
from functools import cache
from pathlib import Path
from typing import Any

import torch
from deepspeed.checkpoint.utils import torch_load_mmap

from d3ds.backends.base import patched
from d3ds.backends.deepspeed.muon import BY_MATRIX, momentum_layout
from d3ds.backends.ranks import on_all_ranks, rank, world_size
from d3ds.errors import D3dsError

_MASTERS = "single_partition_of_fp32_groups"
_FROZEN = "frozen_param_fragments"


def load_resharded(engine: Any, checkpoint: Path, old_ranks: int) -> dict[str, Any]:
    """Load as `engine.load_checkpoint` does, and return the client state."""
    saved = _OldCheckpoint(engine, checkpoint, old_ranks)
    is_stage3 = engine.zero_optimization_stage() == 3
    optimizer_state = on_all_ranks(lambda: (_stage3 if is_stage3 else _stage12)(engine, saved))
    frozen = on_all_ranks(lambda: _frozen(saved)) if is_stage3 else {}
    load_module = engine.load_module_state_dict

    def load_resharded_module(checkpoint: dict[str, Any], **keywords: Any) -> None:
        load_module(checkpoint | {_FROZEN: frozen} if frozen else checkpoint, **keywords)

    def load_resharded_optimizer(*_: Any, **__: Any) -> None:
        engine.optimizer.load_state_dict(
            state_dict_list=[optimizer_state] * world_size(), load_from_fp32_weights=True
        )

    with patched(
        engine,
        _get_all_ckpt_names=lambda *_: [str(saved.model_file(saved.nearest))],
        load_module_state_dict=load_resharded_module,
        _load_zero_checkpoint=load_resharded_optimizer,
    ):
        return dict(engine.load_checkpoint(str(checkpoint.parent), tag=checkpoint.name)[1])


class _OldCheckpoint:
    """Reads the files of the old ranks. Each file is memory-mapped when it is first needed."""

    def __init__(self, engine: Any, checkpoint: Path, ranks: int) -> None:
        self._engine, self.checkpoint, self.ranks = engine, checkpoint, ranks
        self.nearest = rank() * ranks // world_size()
        """The old rank that supplies the unpartitioned state: settings, steps and buffers."""
        self._read = cache(
            lambda path: torch_load_mmap(path, map_location="cpu", weights_only=False)
        )

    def model_file(self, old_rank: int) -> Path:
        folder, tag = self.checkpoint.parent, self.checkpoint.name
        return Path(self._engine._get_ckpt_name(folder, tag, pp_placeholder=old_rank))

    def model(self, old_rank: int) -> Any:
        return self._read(str(self.model_file(old_rank)))

    def optimizer(self, old_rank: int) -> Any:
        folder, tag = self.checkpoint.parent, self.checkpoint.name
        is_bf16 = self._engine.bfloat16_enabled()
        path = self._engine._get_rank_zero_ckpt_name(folder, tag, 0, old_rank, is_bf16)
        return self._read(path)["optimizer_state_dict"]

    def refusal(self, reason: str) -> D3dsError:
        return D3dsError(
            f"cannot load {self.checkpoint} on {world_size()} ranks: {reason}. "
            f"Load it on {self.ranks}, which saved it."
        )

    def vectors_in(self, state: dict[str, Any], length: int) -> list[str]:
        """Return the keys of an optimizer's state that hold one value for each weight."""
        keys = [key for key, value in state.items() if torch.is_tensor(value) and value.dim() > 0]
        for key in keys:
            if state[key].shape != (length,):
                raise self.refusal(f"the optimizer's '{key}' is not one value for each weight")
        return keys


def overlaps(size: int, old_length: int, start: int, length: int) -> Iterator[tuple[int, slice]]:
    """Locate elements `start` to `start + length` of a vector in partitions of `old_length`.

    Yields each old rank with the slice of its partition, in order, and nothing beyond `size`.
    """
    stop = min(start + length, size)
    while start < stop:
        old_rank, first = divmod(start, old_length)
        count = min(old_length - first, stop - start)
        yield old_rank, slice(first, first + count)
        start += count


def _partition(
    old: Callable[[int], torch.Tensor], like: torch.Tensor, size: int, old_length: int, length: int
) -> torch.Tensor:
    """Assemble this rank's `length` elements of a vector from its old partitions, `old(rank)`."""
    result, at = like.new_zeros(length), 0
    for old_rank, span in overlaps(size, old_length, rank() * length, length):
        piece = old(old_rank)[span].detach()
        result[at : at + len(piece)] = piece
        at += span.stop - span.start
    return result


def _scalars(state: dict[str, Any], vectors: list[str]) -> dict[str, Any]:
    """Copy the scalar state. Groups that shared one `step` tensor would each advance it."""
    return deepcopy({key: value for key, value in state.items() if key not in vectors})


def _stage12(engine: Any, saved: _OldCheckpoint) -> dict[str, Any]:
    nearest = saved.optimizer(saved.nearest)
    base = nearest["base_optimizer_state"]
    if not isinstance(base, dict):
        raise saved.refusal("it was saved with elastic_checkpoint")
    _check_parameters(saved, engine._get_zero_param_shapes())
    # BF16_Optimizer saves its master weights with their padding, and the other class without.
    is_padded = "zero_stage" not in nearest  # which only the other class saves

    def vector(group: int, key: str | None) -> torch.Tensor:
        def old(old_rank: int) -> torch.Tensor:
            state = saved.optimizer(old_rank)
            if key is None:
                return state[_MASTERS][group]
            return state["base_optimizer_state"]["state"][group][key]

        length = engine.basic_optimizer.param_groups[group]["params"][0].numel()
        old_length = old_lengths[group]
        return _partition(old, old(saved.nearest), old_length * saved.ranks, old_length, length)

    old_lengths = [
        len(master) + (0 if is_padded else padding)
        for master, padding in zip(nearest[_MASTERS], nearest["group_paddings"], strict=True)
    ]
    states = {}
    for group, state in base["state"].items():
        if momentum_layout(engine) == BY_MATRIX and base["param_groups"][group]["use_muon"]:
            momentum = _whole_momenta(engine.optimizer, saved, group, old_lengths[group])
            states[group] = {"momentum_buffer": momentum}
            continue
        keys = saved.vectors_in(state, old_lengths[group])
        states[group] = _scalars(state, keys) | {key: vector(group, key) for key in keys}
    masters = [vector(group, None) for group in range(len(old_lengths))]
    return dict(nearest, base_optimizer_state=base | {"state": states}, **{_MASTERS: masters})


def _whole_momenta(
    wrapper: Any, saved: _OldCheckpoint, group: int, old_length: int
) -> torch.Tensor:
    """Concatenate Muon's momentum of each matrix that overlaps this rank's partition."""
    origin = wrapper.bit16_groups_flat[group].storage_offset()
    spans = [(p.storage_offset() - origin, p.numel()) for p in wrapper.bit16_groups[group]]
    pieces = [torch.zeros(0)]
    for matrix in wrapper.params_in_partition[group]:
        start = matrix.storage_offset() - origin
        old_rank = start // old_length
        before = sum(n for at, n in spans if at < start and at + n > old_rank * old_length)
        state = saved.optimizer(old_rank)["base_optimizer_state"]["state"][group]
        pieces.append(state["momentum_buffer"][before : before + matrix.numel()])
    return torch.cat(pieces)


def _stage3(engine: Any, saved: _OldCheckpoint) -> dict[str, Any]:
    """Reshard ZeRO-3, whose sub-groups of flattened pieces change with the world size."""
    nearest, sub_groups = saved.optimizer(saved.nearest), engine._get_zero_param_shapes()
    _check_parameters(saved, sub_groups)
    base, offsets = nearest["optimizer_state_dict"], {}
    for index, shapes in enumerate(saved.model(saved.nearest)["param_shapes"]):
        offset = 0
        for name, shape in shapes.items():
            offsets[name] = (index, offset)
            offset += _length(shape, saved.ranks)
        if offset != len(nearest["fp32_flat_groups"][index]):
            raise saved.refusal("its weights are not divided evenly among all ranks")

    def piece(name: str, shape: torch.Size, key: str | None) -> torch.Tensor:
        def old(old_rank: int) -> torch.Tensor:
            state, (index, offset) = saved.optimizer(old_rank), offsets[name]
            if key is None:
                return state["fp32_flat_groups"][index][offset:]
            return state["optimizer_state_dict"]["state"][index][key][offset:]

        return _piece_of(shape, old, saved)

    def vector(index: int, key: str | None) -> torch.Tensor:
        return torch.cat([piece(name, shape, key) for name, shape in sub_groups[index].items()])

    states = {}
    for index, shapes in enumerate(sub_groups):
        old_index, _ = offsets[next(iter(shapes))]
        if state := base["state"].get(old_index):
            keys = saved.vectors_in(state, len(nearest["fp32_flat_groups"][old_index]))
            states[index] = _scalars(state, keys) | {key: vector(index, key) for key in keys}
    group_of = engine.optimizer.sub_group_to_group_id
    groups = [
        settings | {"params": [index for index in group_of if group_of[index] == group]}
        for group, settings in enumerate(base["param_groups"])
    ]
    return dict(
        nearest,
        optimizer_state_dict=base | {"state": states, "param_groups": groups},
        fp32_flat_groups=[vector(index, None) for index in range(len(sub_groups))],
    )


def _frozen(saved: _OldCheckpoint) -> dict[str, torch.Tensor]:
    """Stage 3 keeps the pieces of frozen parameters in each rank's model file."""

    def piece(name: str, shape: torch.Size) -> torch.Tensor:
        return _piece_of(shape, lambda old_rank: saved.model(old_rank)[_FROZEN][name], saved)

    shapes = saved.model(saved.nearest).get("frozen_param_shapes") or {}
    return {name: piece(name, shape) for name, shape in shapes.items()}


def _piece_of(
    shape: torch.Size, old: Callable[[int], torch.Tensor], saved: _OldCheckpoint
) -> torch.Tensor:
    lengths = _length(shape, saved.ranks), _length(shape, world_size())
    return _partition(old, old(saved.nearest), shape.numel(), *lengths)


def _length(shape: torch.Size, ranks: int) -> int:
    return -(-shape.numel() // ranks)


def _check_parameters(saved: _OldCheckpoint, groups: list[dict[str, torch.Size]]) -> None:
    """Slices are found by position, so another model would get wrong values and no error."""
    old = [item for shapes in saved.model(saved.nearest)["param_shapes"] for item in shapes.items()]
    if old != [item for shapes in groups for item in shapes.items()]:
        raise D3dsError(
            f"cannot load {saved.checkpoint}: its optimizer holds other parameters than this one"
        )
