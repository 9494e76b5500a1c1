"""Checkpoint folders on the disk: which are whole, and which to delete.

A checkpoint is written under a temporary name, given a manifest of checksums, and only then
renamed. So a folder named `step-N` was complete once, and its manifest tells if it still is.
"""

import json
import re
import shutil
import zlib
from pathlib import Path
from typing import Any

from d3ds.files import PARTIAL, check_version, partial_name, write_atomically
from d3ds.store.arrays import read_json
from d3ds.store.log import DamageError

FORMAT_VERSION = 1
MANIFEST = "manifest.json"
_NAME = re.compile(r"step-(\d+)")


def checkpoint_name(step: int) -> str:
    return f"step-{step:08d}"


def checkpoint_step(checkpoint: Path) -> int:
    return int(checkpoint.name.removeprefix("step-"))


def checkpoints_in(folder: Path) -> list[Path]:
    """Newest first."""
    found = [path for path in folder.glob("step-*") if _NAME.fullmatch(path.name)]
    return sorted(found, key=checkpoint_step, reverse=True)


def file_checksum(path: Path) -> int:
    crc = 0
    with path.open("rb") as file:
        while block := file.read(1 << 24):
            crc = zlib.crc32(block, crc)
    return crc


def write_manifest(checkpoint: Path, layout: dict[str, Any], files: dict[str, int]) -> None:
    manifest = {"format_version": FORMAT_VERSION, "layout": layout, "files": files}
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
