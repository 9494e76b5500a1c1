"""DeepSpeed checkpoints that survive a kill, a full disk, damage and another world size."""

import errno
import os
import shutil
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from d3ds.backends.deepspeed import client_state as shared
from d3ds.backends.deepspeed.resharding import load_resharded
from d3ds.backends.deepspeed.saving import (
    find_not_finite,
    literal_path,
    plain_files,
    saved_shapes,
    writes_of,
)
from d3ds.backends.deepspeed.state import as_a_new_run, layout_of
from d3ds.backends.ranks import from_all_ranks, on_all_ranks, on_rank_zero, rank, world_size
from d3ds.backends.shapes import check_shapes, shapes_of
from d3ds.backends.waiting import uninterrupted
from d3ds.config.section import local_path
from d3ds.console import log
from d3ds.errors import D3dsError, DivergedError
from d3ds.files import partial_name, publish, sync, writing_to
from d3ds.run import manifest, retention
from d3ds.store.log import DamageError

_CLIENT_KEY = "d3ds_client_state"
_NEARLY_FULL = 1 << 20
_SECONDS_TO_APPEAR = 90  # NFS may remember for a minute that a folder was missing


def save_checkpoint(
    engine: Any,
    folder: str | os.PathLike[str],
    client_state: dict[str, Any],
    *,
    keep: int | None = None,
) -> None:
    """Save the engine and `client_state` as `folder/step-N`, then delete old checkpoints.

    The latest `keep` stay. By default the latest two do, and four older ones at doubling distances,
    which go first when the disk is short of room.

    Call it on every rank, between optimizer steps. All ranks must see the same `folder`.

    Raises:
        D3dsError: On every rank, with the latest checkpoints as they were, if the disk is full or
            if the weights or the optimizer's state are not finite.
    """
    if keep is not None and keep < 1:
        raise D3dsError(f"save_checkpoint: keep should be at least 1, not {keep}")
    final = local_path(folder, "save_checkpoint") / manifest.checkpoint_name(engine.global_steps)
    draft = partial_name(final)
    with uninterrupted():
        on_all_ranks(partial(_check_finite, engine, final))
        on_rank_zero(partial(_begin, final, keep))
        on_all_ranks(partial(_wait_to_see, draft))
        own, files = shared.split(client_state)
        with plain_files(engine):
            writes = writes_of(engine, draft, {_CLIENT_KEY: own})
        written_by_others = set().union(*from_all_ranks(set(files))[: rank()])
        for name in files.keys() - written_by_others:
            writes.append(partial((draft / name).write_bytes, files[name]))
        try:
            on_all_ranks(partial(_write, writes, draft))
            checksums = from_all_ranks(on_all_ranks(partial(_flush, draft)))
            content = {
                "layout": layout_of(engine),
                "shapes": shapes_of(engine.module),
                "files": {name: crc for share in checksums for name, crc in share.items()},
            }
            on_rank_zero(partial(_publish, final, content, keep))
        except D3dsError:  # all ranks have it
            on_rank_zero(partial(manifest.remove_leftovers, final.parent))
            raise


def load_checkpoint(engine: Any, folder: str | os.PathLike[str]) -> dict[str, Any] | None:
    """Load the newest whole checkpoint in `folder`, and return its `client_state`.

    Returns None where there is none yet. The world size may differ from the one that saved it.
    Call it on every rank.
    """
    folder = local_path(folder, "load_checkpoint")
    damaged: list[tuple[Path, str]] = []
    for checkpoint in on_rank_zero(lambda: manifest.checkpoints_in(folder)):
        layout, damage = _verify(checkpoint)
        if damage is None:
            stored = _load(engine, checkpoint, layout)[_CLIENT_KEY]
            on_rank_zero(partial(_fall_back, damaged, checkpoint))
            return shared.join(stored, checkpoint)
        damaged.append((checkpoint, damage))
    if damaged:
        raise D3dsError(
            f"no checkpoint in {folder} is whole: {damaged[0][1]}. "
            "Bring one back, or remove them to start over."
        )
    return None


def start_from(engine: Any, checkpoint: Path) -> None:
    """Take the weights and optimizer state of another run, without writing into its folder."""
    layout, damage = _verify(checkpoint)
    if damage is not None:
        raise D3dsError(f"model.checkpoint: {checkpoint} is damaged: {damage}")
    what = f"model.checkpoint: {checkpoint}"
    on_rank_zero(lambda: check_shapes(what, saved_shapes(checkpoint), engine.module))
    with as_a_new_run(engine):
        _load(engine, checkpoint, layout)


def check_layout(checkpoint: Path, saved: dict[str, Any], current: dict[str, Any]) -> None:
    """Refuse the changes that resharding does not cover."""
    saved = {"muon": current["muon"]} | saved  # d3ds 0.1.0 did not record it
    for key in ("zero_stage", "precision", "model_parallelism", "muon"):
        if saved.get(key) != current[key]:
            raise D3dsError(
                f"cannot resume from {checkpoint}: {key} has changed "
                f"(from {saved.get(key)} to {current[key]})"
            )
    is_resharded = saved["world_size"] != current["world_size"]
    if is_resharded and current["model_parallelism"]:
        raise D3dsError(
            f"cannot resume from {checkpoint}: under model parallelism the number of ranks must "
            f"stay {saved['world_size']}"
        )
    if saved["round_robin_gradients"] != current["round_robin_gradients"] or (
        saved["round_robin_gradients"] and is_resharded
    ):
        raise D3dsError(
            f"cannot resume from {checkpoint}: DeepSpeed misplaces weights where "
            "round_robin_gradients is changed, or is on and the world size changes"
        )


def _check_finite(engine: Any, final: Path) -> None:
    if (where := find_not_finite(engine)) is not None:
        raise DivergedError(
            f"{final} is not saved: some values of {where} are not finite. The earlier "
            "checkpoints are kept. Lower the learning rate, and resume from the last of them."
        )


def _begin(final: Path, keep: int | None) -> None:
    with writing_to(final.parent):
        manifest.remove_leftovers(final.parent)
        if keep is None:
            retention.make_room(final.parent, manifest.checkpoint_step(final))
        partial_name(final).mkdir(parents=True)


def _wait_to_see(draft: Path) -> None:
    """On a disk of its own, this rank would write files that no resume finds."""
    deadline = time.monotonic() + _SECONDS_TO_APPEAR
    while not draft.is_dir():
        if time.monotonic() > deadline:
            raise D3dsError(
                f"rank {rank()} does not see the checkpoints of rank 0 in {draft.parent}. "
                "Put that folder on a disk that all nodes share."
            )
        time.sleep(0.5)


def _write(writes: list[Callable[[], Any]], draft: Path) -> None:
    with writing_to(draft.parent):
        try:
            for write in writes:
                write()
        except RuntimeError as error:  # how torch.save reports a full disk, without saying so
            if shutil.disk_usage(draft).free < _NEARLY_FULL:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC)) from error
            problem = f"{str(error).splitlines()[0]} (is the disk or a quota full?)"
            raise OSError(errno.EIO, problem) from error


def _flush(draft: Path) -> dict[str, int]:
    """Flush this rank's share of the files to the disk, and return their checksums."""
    checksums = {}
    with writing_to(draft.parent):
        for path in sorted(draft.iterdir())[rank() :: world_size()]:
            sync(path)
            checksums[path.name] = manifest.file_checksum(path)
    return checksums


def _publish(final: Path, content: dict[str, Any], keep: int | None) -> None:
    draft = partial_name(final)
    with writing_to(final.parent):
        manifest.write_manifest(draft, content)
        if final.exists():
            final.rename(partial_name(final.with_name(f"{final.name}.old")))
        publish(draft, final)
        manifest.remove_leftovers(final.parent)
        retention.prune(final.parent, manifest.checkpoint_step(final), keep)


def _verify(checkpoint: Path) -> tuple[dict[str, Any], str | None]:
    """Return the layout, and the first damage that any rank finds in its share of files."""

    def verify_share() -> tuple[dict[str, Any], str | None]:
        try:
            listed = manifest.read_manifest(checkpoint)
            if rank() == 0:
                manifest.verify_names(checkpoint, listed)
            for name in sorted(listed["files"])[rank() :: world_size()]:
                manifest.verify_file(checkpoint, listed, name)
        except DamageError as error:
            return {}, str(error)
        return listed["layout"], None

    layout, damage = on_all_ranks(verify_share)
    return layout, next((found for found in from_all_ranks(damage) if found), None)


def _load(engine: Any, checkpoint: Path, saved: dict[str, Any]) -> dict[str, Any]:
    check_layout(checkpoint, saved, layout_of(engine))
    checkpoint = checkpoint.absolute()
    with plain_files(engine):
        if saved["world_size"] != world_size() and saved["zero_stage"] > 0:
            if rank() == 0:
                log.info("resharding %s from %d ranks", checkpoint, saved["world_size"])
            return load_resharded(engine, checkpoint, saved["world_size"])
        with literal_path(checkpoint):
            return dict(engine.load_checkpoint(str(checkpoint.parent), tag=checkpoint.name)[1])


def _fall_back(damaged: list[tuple[Path, str]], loaded: Path) -> None:
    for checkpoint, damage in damaged:
        log.warning("%s is damaged (%s); falling back to %s", checkpoint.name, damage, loaded.name)
        manifest.set_aside(checkpoint)
