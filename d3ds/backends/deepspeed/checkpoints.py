"""DeepSpeed checkpoints that survive a kill, a full disk, damage and another world size."""

import os
import time
from functools import partial
from pathlib import Path
from typing import Any

from d3ds.backends.deepspeed import client_state as shared
from d3ds.backends.deepspeed import writing
from d3ds.backends.deepspeed.resharding import load_resharded
from d3ds.backends.deepspeed.saving import (
    files_of,
    find_not_finite,
    literal_path,
    plain_files,
    saved_shapes,
)
from d3ds.backends.deepspeed.state import as_a_new_run, layout_of
from d3ds.backends.ranks import (
    background_gather,
    from_all_ranks,
    on_all_ranks,
    on_rank_zero,
    rank,
    world_size,
)
from d3ds.backends.shapes import check_shapes, shapes_of
from d3ds.backends.waiting import BackgroundGather, uninterrupted
from d3ds.config.section import local_path
from d3ds.console import log
from d3ds.errors import D3dsError, DivergedError
from d3ds.files import partial_name, publish, writing_to
from d3ds.run import manifest, retention
from d3ds.store.log import DamageError

_CLIENT_KEY = "d3ds_client_state"
_SECONDS_TO_APPEAR = 90  # NFS may remember for a minute that a folder was missing


def save_checkpoint(
    engine: Any,
    folder: str | os.PathLike[str],
    client_state: dict[str, Any],
    *,
    keep: int | None = None,
    background: bool = False,
) -> None:
    """Save the engine and `client_state` as `folder/step-N`, then delete old checkpoints.

    Call it on every rank, between optimizer steps. All ranks must see the same `folder`.

    Args:
        keep: How many of the latest stay. By default the latest two do, and four older ones at
            doubling distances, which go first when the disk is short of room.
        background: Return once the state is copied to host memory, and write it in a thread.
            The next save, a load and `wait_for_checkpoint` wait for that, and raise its error.

    Raises:
        D3dsError: On every rank, with the latest checkpoints as they were, if the disk is full or
            if the weights or the optimizer's state are not finite.
    """
    if keep is not None and keep < 1:
        raise D3dsError(f"save_checkpoint: keep should be at least 1, not {keep}")
    if engine.zero_nvme_offload_optimizer():  # DeepSpeed copies those files past the checksums
        raise D3dsError("save_checkpoint: under NVMe offload, use engine.save_checkpoint")
    final = local_path(folder, "save_checkpoint") / manifest.checkpoint_name(engine.global_steps)
    writing.wait_for_checkpoint()
    with uninterrupted():
        on_all_ranks(partial(_check_finite, engine, final))
        on_rank_zero(partial(_begin, final, keep))
        on_all_ranks(partial(_wait_to_see, partial_name(final)))
        files = _own_files(engine, partial_name(final), client_state)
        content = {"layout": layout_of(engine), "shapes": shapes_of(engine.module)}
        finish = partial(_finish, background_gather(), final.absolute(), content, keep)
        if background and (copy := writing.copy_to_host(engine, files)) is not None:
            writing.start_write(partial(finish, copy))
        else:
            writing.free_host_copy(engine)
            on_all_ranks(partial(finish, files))


def load_checkpoint(engine: Any, folder: str | os.PathLike[str]) -> dict[str, Any] | None:
    """Load the newest whole checkpoint in `folder`, and return its `client_state`.

    Returns None where there is none yet. The world size may differ from the one that saved it.
    Call it on every rank.
    """
    folder = local_path(folder, "load_checkpoint")
    writing.wait_for_checkpoint()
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


def _own_files(engine: Any, draft: Path, client_state: dict[str, Any]) -> dict[str, Any]:
    """Return what this rank writes. A file that several ranks have is left to the lowest."""
    own, shared_files = shared.split(client_state)
    files = files_of(engine, draft, {_CLIENT_KEY: own}) | shared_files
    written_by_others = set().union(*from_all_ranks(set(files))[: rank()])
    return {name: content for name, content in files.items() if name not in written_by_others}


def _finish(
    ranks: BackgroundGather,
    final: Path,
    content: dict[str, Any],
    keep: int | None,
    files: dict[str, Any],
) -> None:
    """Write this rank's files. Rank 0 then publishes those of all, or raises the first error."""
    shares = ranks.gather(partial(_write, partial_name(final), files))
    if not shares:
        return
    try:
        if errors := [share for share in shares if isinstance(share, D3dsError)]:
            raise errors[0]
        checksums = {name: crc for share in shares for name, crc in share.items()}
        _publish(final, content | {"files": checksums}, keep)
    finally:
        manifest.remove_leftovers(final.parent)


def _write(draft: Path, files: dict[str, Any]) -> dict[str, int] | D3dsError:
    """Return the files' checksums, or else the error: rank 0 must learn of either."""
    try:
        with writing_to(draft.parent):
            return {name: writing.write_file(draft / name, files[name]) for name in files}
    except D3dsError as error:
        return D3dsError(str(error))
    except Exception as error:  # such as a `client_state` that cannot be pickled
        return D3dsError(f"cannot write {draft}: {error!r}")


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
