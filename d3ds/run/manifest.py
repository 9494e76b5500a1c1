"""Checkpoint folders on the disk: their names, and which are whole.

A checkpoint is written under a temporary name, given a manifest of checksums, and only then
renamed. So a folder named `step-N` was complete once, and its manifest tells if it still is.
"""

import json
import re
import shutil
import zipfile
import zlib
from pathlib import Path
from typing import Any

from d3ds.errors import D3dsError
from d3ds.files import PARTIAL, check_version, partial_name, write_atomically
from d3ds.store.arrays import read_json
from d3ds.store.log import DamageError

FORMAT_VERSION = 3
"""Version 1 listed no shapes, and kept the scheduler's state inside DeepSpeed's files. Version 2
recorded no `choices` in its layout."""
MANIFEST = "manifest.json"
_NAME = re.compile(r"step-(\d+)")


def checkpoint_name(step: int) -> str:
    return f"step-{step:08d}"


def checkpoint_step(checkpoint: Path) -> int:
    return int(checkpoint.name.removeprefix("step-"))


def checkpoints_in(folder: Path) -> list[Path]:
    """List a folder's checkpoints, newest first."""
    found = [path for path in folder.glob("step-*") if _NAME.fullmatch(path.name)]
    return sorted(found, key=checkpoint_step, reverse=True)


def locate(path: Path, key: str) -> Path:
    """Return `path`, reading a missing `step-60` as `step-00000060` of that folder or run."""
    if path.exists() or not _NAME.fullmatch(path.name):
        return path
    saved = checkpoints_in(path.parent) or checkpoints_in(path.parent / "checkpoints")
    by_step = {checkpoint_step(checkpoint): checkpoint for checkpoint in reversed(saved)}
    if saved and checkpoint_step(path) not in by_step:
        raise D3dsError(
            f"{key}: {saved[0].parent} has no checkpoint of step {checkpoint_step(path)}, only of "
            f"{', '.join(map(str, list(by_step)[-20:]))}"
        )
    return by_step.get(checkpoint_step(path), path)


def file_checksum(path: Path) -> int:
    crc = 0
    with path.open("rb") as file:
        while block := file.read(1 << 24):
            crc = zlib.crc32(block, crc)
    return crc


def verify_file(checkpoint: Path, manifest: dict[str, Any], name: str) -> None:
    path = checkpoint / name
    if not path.is_file():
        raise DamageError(f"{path} is missing")
    try:
        checksum = file_checksum(path)
    except OSError as error:  # no damage: the file may well be whole
        raise D3dsError(f"cannot read {path}: {error.strerror}") from error
    if checksum != manifest["files"][name]:
        raise DamageError(f"{path} is truncated or corrupt")


def verify_names(checkpoint: Path, manifest: dict[str, Any]) -> None:
    """DeepSpeed opens whatever matches its patterns, so a stray file would go unverified."""
    for path in checkpoint.glob("[!.]*_states.pt"):
        if path.name not in manifest["files"]:
            raise DamageError(f"{path} does not belong to this checkpoint")


def verify_archive(path: Path) -> None:
    """Check a file that has no manifest, by the CRCs in the zip archive of torch.save."""
    try:
        with zipfile.ZipFile(path) as archive:
            has_checksums = any(record.CRC for record in archive.infolist())  # they are optional
            is_whole = not has_checksums or archive.testzip() is None
    except (zipfile.BadZipFile, EOFError, NotImplementedError, ValueError):
        is_whole = False
    except OSError as error:
        raise D3dsError(f"cannot read {path}: {error.strerror}") from error
    if not is_whole:
        raise DamageError(f"{path} is truncated or corrupt")


def write_manifest(checkpoint: Path, content: dict[str, Any]) -> None:
    """`content` has the `layout`, the parameters' `shapes`, and the CRC-32 of all `files`."""
    manifest = {"format_version": FORMAT_VERSION, **content}
    sealed = {**manifest, "crc32": zlib.crc32(json.dumps(manifest).encode())}
    write_atomically(checkpoint / MANIFEST, json.dumps(sealed, indent=2))


def read_manifest(checkpoint: Path) -> dict[str, Any]:
    manifest = read_json(checkpoint / MANIFEST)
    seal = manifest.pop("crc32", None) if isinstance(manifest, dict) else None
    if seal is not None and isinstance(manifest.get("format_version"), int):
        check_version(checkpoint, manifest, FORMAT_VERSION)
    if seal != zlib.crc32(json.dumps(manifest).encode()):
        raise DamageError(f"{checkpoint / MANIFEST} is damaged")
    return dict(manifest)


def remove(checkpoint: Path) -> None:
    """Renamed first, so that a kill cannot leave half of it under a checkpoint's name."""
    shutil.rmtree(partial_name(checkpoint), ignore_errors=True)
    shutil.rmtree(checkpoint.rename(partial_name(checkpoint)))


def set_aside(checkpoint: Path) -> None:
    """Keep a damaged checkpoint for its owner to look at, under a name that is never loaded."""
    aside = checkpoint.with_name(checkpoint.name + ".damaged")
    shutil.rmtree(aside, ignore_errors=True)
    checkpoint.rename(aside)


def remove_leftovers(folder: Path) -> None:
    for leftover in folder.glob(f"step-*{PARTIAL}"):
        shutil.rmtree(leftover, ignore_errors=True)
