"""DeepSpeed checkpoints that survive a kill, a full disk, damage and another world size."""

import errno
import os
import shutil
from functools import partial
from pathlib import Path
from typing import Any

from d3ds.backends.deepspeed import universal
from d3ds.backends.deepspeed.state import as_a_new_run, layout_of, saving_without_raising
from d3ds.backends.ranks import from_all_ranks, on_rank_zero, rank, world_size
from d3ds.console import log
from d3ds.errors import D3dsError
from d3ds.files import partial_name, publish, sync, writing_to
from d3ds.store import manifest
from d3ds.store.log import DamageError

_CLIENT_KEY = "d3ds_client_state"
_NEARLY_FULL = 1 << 20


def save_checkpoint(
    engine: Any, folder: str | os.PathLike[str], client_state: dict[str, Any], *, keep: int = 2
) -> None:
    """Save the engine and `client_state` as `folder/step-N`, then delete all but `keep` of them.

    Call it on every rank, between optimizer steps. All ranks must see the same `folder`.
    """
    if keep < 1:
        raise D3dsError(f"save_checkpoint: keep should be at least 1, not {keep}")
    final = Path(folder) / manifest.checkpoint_name(engine.global_steps)
    draft = partial_name(final)
    on_rank_zero(partial(_begin, draft))
    with saving_without_raising(engine) as failures:
        engine.save_checkpoint(
            str(draft.parent), draft.name, {_CLIENT_KEY: client_state}, save_latest=False
        )
    checksums: dict[str, int] = {}
    try:
        for path in sorted(draft.iterdir())[rank() :: world_size()] if not failures else ():
            sync(path)
            checksums[path.name] = manifest.file_checksum(path)
    except OSError as error:
        failures.append(error)
    results = from_all_ranks((checksums, [_as_os_error(error, draft) for error in failures]))
    on_rank_zero(partial(_finish, final, layout_of(engine), results, keep))


def load_checkpoint(engine: Any, folder: str | os.PathLike[str]) -> dict[str, Any] | None:
    """Load the newest whole checkpoint in `folder`, and return its `client_state`.

    Returns None where there is none yet. The world size may differ from the one that saved it.
    Call it on every rank.
    """
    damaged: list[tuple[Path, str]] = []
    for checkpoint in on_rank_zero(lambda: manifest.checkpoints_in(Path(folder))):
        layout, damage = _verify(checkpoint)
        if damage is None:
            client_state = _load(engine, checkpoint, layout, checkpoint.parent)
            on_rank_zero(partial(_fall_back, damaged, checkpoint))
            return dict(client_state[_CLIENT_KEY])
        damaged.append((checkpoint, damage))
    if damaged:
        raise D3dsError(
            f"no checkpoint in {folder} is whole: {damaged[0][1]}. "
            "Bring one back, or remove them to start over."
        )
    return None


def start_from(engine: Any, checkpoint: Path, scratch: Path) -> None:
    """Take the weights and optimizer state of another run, without writing into its folder."""
    layout, damage = _verify(checkpoint)
    if damage is not None:
        raise D3dsError(damage)
    with as_a_new_run(engine):
        _load(engine, checkpoint, layout, scratch)


def check_layout(checkpoint: Path, saved: dict[str, Any], current: dict[str, Any]) -> None:
    """Refuse the changes that no conversion covers."""
    for key in ("zero_stage", "precision", "model_parallelism"):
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


def _begin(draft: Path) -> None:
    with writing_to(draft.parent):
        manifest.remove_leftovers(draft.parent)
        draft.mkdir(parents=True)


def _as_os_error(error: Exception, draft: Path) -> OSError:
    """torch.save reports a full disk as a RuntimeError that does not say so."""
    if isinstance(error, OSError):
        return error
    if shutil.disk_usage(draft).free < _NEARLY_FULL:
        return OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
    return OSError(errno.EIO, f"{str(error).splitlines()[0]} (is the disk or a quota full?)")


def _finish(
    final: Path, layout: dict[str, Any], results: list[tuple[Any, list[OSError]]], keep: int
) -> None:
    draft = partial_name(final)
    try:
        with writing_to(final.parent):
            for _, failures in results:
                if failures:
                    raise failures[0]
            files = {name: crc for checksums, _ in results for name, crc in checksums.items()}
            manifest.write_manifest(draft, layout, files)
            replaced = partial_name(final.with_name(f"{final.name}.old"))
            if final.exists():
                final.rename(replaced)
            publish(draft, final)
            # Counted back from this one, which is known to be whole.
            older = [c for c in manifest.checkpoints_in(final.parent) if c.name <= final.name]
            for checkpoint in older[keep:]:
                manifest.remove(checkpoint)
    finally:
        manifest.remove_leftovers(final.parent)


def _verify(checkpoint: Path) -> tuple[dict[str, Any], str | None]:
    """The layout, and the first damage that any rank finds in its share of the files."""
    try:
        listed = manifest.read_manifest(checkpoint)
        for name, crc in sorted(listed["files"].items())[rank() :: world_size()]:
            if not (checkpoint / name).is_file():
                raise DamageError(f"{checkpoint / name} is missing")
            if manifest.file_checksum(checkpoint / name) != crc:
                raise DamageError(f"{checkpoint / name} is truncated or corrupt")
        layout, damage = listed["layout"], None
    except DamageError as error:
        layout, damage = {}, str(error)
    return layout, next((found for found in from_all_ranks(damage) if found), None)


def _load(engine: Any, checkpoint: Path, saved: dict[str, Any], scratch: Path) -> dict[str, Any]:
    check_layout(checkpoint, saved, layout_of(engine))
    if saved["world_size"] == world_size() or saved["zero_stage"] == 0:
        return dict(engine.load_checkpoint(str(checkpoint.parent), tag=checkpoint.name)[1])
    converted = partial_name(scratch / checkpoint.name) / "universal"

    def convert() -> None:
        log.info("converting %s from %d to %d ranks", checkpoint, saved["world_size"], world_size())
        _begin(converted.parent)
        with writing_to(converted):
            try:
                universal.convert(checkpoint, converted)
            except RuntimeError as error:
                raise _as_os_error(error, converted.parent) from error

    on_rank_zero(convert)
    client_state = universal.load(engine, checkpoint, converted)
    from_all_ranks(None)  # every rank has read it
    on_rank_zero(lambda: manifest.remove_leftovers(scratch))
    return client_state


def _fall_back(damaged: list[tuple[Path, str]], loaded: Path) -> None:
    for checkpoint, damage in damaged:
        log.warning("%s is damaged (%s); falling back to %s", checkpoint.name, damage, loaded.name)
        manifest.set_aside(checkpoint)
