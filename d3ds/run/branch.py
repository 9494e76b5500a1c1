"""`d3ds branch`: a run of its own, with another run's past up to a checkpoint."""

import shutil
from contextlib import suppress
from pathlib import Path

from d3ds.config.loading import read_values
from d3ds.config.yaml_file import dump_yaml
from d3ds.errors import D3dsError
from d3ds.files import (
    LEASE,
    PARTIAL,
    copy_once,
    link_once,
    partial_name,
    publish,
    sync_tree,
    write_atomically,
    writing_to,
)
from d3ds.run import manifest
from d3ds.run.evaluations import EVALUATIONS
from d3ds.run.folder import RunFolder
from d3ds.run.record import RECORD, read_record, write_record
from d3ds.run.rewind import REWOUND, find_checkpoint, set_aside_after, unfinished_rewinds, verify
from d3ds.run.timeline import TIMELINE, append_event
from d3ds.store.reader import LOG

_MARK = ".branching"
"""Marks a temporary folder as one that this command made, and so may delete."""


def branch(run: Path, step: int, output: Path) -> int:
    """Make `output` a run at the newest checkpoint of `run` not after `step`. Return its step.

    Checkpoints and the store's chunks never change, so they are hard links where the disk has
    those. The parent is only read, and may go on training meanwhile.
    """
    checkpoint, partial = find_checkpoint(run, step), partial_name(output.absolute())
    step = manifest.checkpoint_step(checkpoint)
    _check_places(run, output, partial)
    with writing_to(output):
        shutil.rmtree(partial, ignore_errors=True)
        partial.mkdir(parents=True)
        (partial / _MARK).touch()
        try:
            _copy(RunFolder(run), checkpoint, RunFolder(partial))
            verify(partial / checkpoint.relative_to(run), f"cannot branch from {checkpoint}")
            set_aside_after(partial, step, is_logged=False)
            shutil.rmtree(partial / REWOUND)
            _move_output(partial, output)
            append_event(partial, "branch", step=step, parent=str(run.absolute()))
            sync_tree(partial)
            publish(partial, output.absolute())
        finally:
            shutil.rmtree(partial, ignore_errors=True)
        (output / _MARK).unlink()
    return step


def _check_places(run: Path, output: Path, partial: Path) -> None:
    if unfinished_rewinds(run):
        raise D3dsError(
            f"cannot branch from {run}: a rewind was cut short; run `d3ds rewind` again"
        )
    if output.resolve().is_relative_to(run.resolve()):
        raise D3dsError(f"--output: {output} lies in {run}. A branch needs a folder of its own")
    for path in (output, partial):
        is_empty = path.is_dir() and not any(path.iterdir())
        if path.exists() and not is_empty and not (path is partial and (path / _MARK).exists()):
            raise D3dsError(f"--output: {path} exists. Name a new or empty folder")


def _copy(parent: RunFolder, checkpoint: Path, child: RunFolder) -> None:
    for path in checkpoint.iterdir():
        link_once(path, child.checkpoints / checkpoint.name / path.name)
    for name in (RECORD, parent.config.name, parent.metrics.name, TIMELINE, EVALUATIONS):
        copy_once(parent.path / name, child.path / name)
    # The logs go last, so that they tell of any sketches that the parent prunes meanwhile.
    for path in sorted(parent.store.rglob("*"), key=lambda path: LOG in path.parts[-2:]):
        if path.is_file() and path.name != "lock" and not path.name.endswith((PARTIAL, LEASE)):
            keep = link_once if path.name.startswith("c.") else copy_once
            with suppress(FileNotFoundError):
                keep(path, child.store / path.relative_to(parent.store))


def _move_output(folder: Path, output: Path) -> None:
    """Point the config at `output`, and the earlier configs that a rewind would bring back."""
    config, record = RunFolder(folder).config, read_record(folder)

    def moved(text: str) -> str:
        write_atomically(config, text)
        return dump_yaml(read_values(config, []) | {"output": str(output)})

    current = moved(config.read_text())
    for amendment in record.get("amendments", []):
        amendment["before"]["config"] = moved(amendment["before"]["config"])
    write_atomically(config, current)
    write_record(folder, record)
