"""From a path, folder, glob or token-file prefix to the files that it stands for."""

import glob
import os
import re
from dataclasses import dataclass
from pathlib import Path

from d3ds.console import log
from d3ds.data.readers import RECORD_SUFFIXES, suffix_of
from d3ds.data.token_file import SUFFIXES, member
from d3ds.errors import D3dsError
from d3ds.files import PARTIAL

_DESCRIPTION = re.compile(r"(readme|licen[cs]e)(\.\w+)?|dataset_infos?\.json|_success", re.I)


@dataclass(frozen=True)
class Shard:
    """What is tokenised as one: a file, all plain text of a folder, or a token file's prefix."""

    name: str
    origin: Path
    files: tuple[Path, ...]
    """Empty for a token file."""


def find_shards(pattern: str) -> list[Shard]:
    """In an order that depends only on the names of the files."""
    groups = (_in_folder(path) if path.is_dir() else [_shard(path)] for path in _matches(pattern))
    shards = list(dict.fromkeys(shard for group in groups for shard in group))
    if len({bool(shard.files) for shard in shards}) > 1:
        log.warning("%s has token files and other files, and all of them are read", pattern)
    return shards


def _matches(pattern: str) -> list[Path]:
    path = Path(pattern).expanduser()
    if path.is_dir() and _token_prefix(path) and not pattern.endswith("/"):
        raise D3dsError(
            f"{pattern} is both a folder and a token file's prefix; "
            f"write {pattern}/ or {pattern}.bin"
        )
    if path.exists() or _token_prefix(path):
        return [path]
    matches = _glob(str(path)) or _glob(f"{path}.idx")
    if "**" in pattern:  # it has matched the files in its folders as well
        matches = [match for match in matches if not match.is_dir()]
    if not matches:
        problem = "no file matches" if glob.has_magic(pattern) else "there is no such file"
        raise D3dsError(f"{pattern}: {problem}")
    return matches


def _glob(pattern: str) -> list[Path]:
    paths = map(Path, glob.glob(pattern, recursive=True))  # noqa: PTH207, it may be absolute
    return sorted(path for path in paths if not any(p.endswith(PARTIAL) for p in path.parts))


def _token_prefix(path: Path) -> Path | None:
    """The prefix that `path` is, or is one of the files of."""
    if not path.name:
        return None
    if not path.is_file() and any(member(path, s).is_file() for s in (".bin", ".idx")):
        return path
    prefix = path.with_suffix("")
    if path.suffix in (".bin", ".idx") and path.is_file():
        return prefix
    return prefix if path.suffix in SUFFIXES and member(prefix, ".bin").is_file() else None


def _shard(path: Path) -> Shard:
    prefix = _token_prefix(path)
    if prefix is None and not path.is_file():
        raise D3dsError(f"{path}: this is not a regular file")
    return Shard(_name_of(path), prefix or path, () if prefix else (path,))


def _name_of(path: Path) -> str:
    return path.name.lstrip(".").partition(".")[0] or "data"


def _in_folder(folder: Path) -> list[Shard]:
    shards = list(dict.fromkeys(map(_shard, _files_under(folder))))
    if not all(map(_is_plain_text, shards)):
        for shard in [s for s in shards if _DESCRIPTION.fullmatch(s.origin.name)]:
            log.info("%s describes the data set, and is not read", shard.origin)
            shards.remove(shard)
    if not shards:
        raise D3dsError(f"{folder}: the folder is empty")
    texts = tuple(shard.origin for shard in shards if _is_plain_text(shard))
    others = [shard for shard in shards if not _is_plain_text(shard)]
    return [*others, Shard(_name_of(folder.resolve()), folder, texts)] if texts else others


def _is_plain_text(shard: Shard) -> bool:
    return bool(shard.files) and suffix_of(shard.origin) not in RECORD_SUFFIXES


def _files_under(folder: Path) -> list[Path]:
    def refuse(error: OSError) -> None:
        raise D3dsError(f"cannot read {error.filename}: {error.strerror}")

    found = []
    for parent, folders, files in os.walk(folder, onerror=refuse, followlinks=True):
        folders[:] = filter(_is_visible, folders)
        found += [Path(parent, name) for name in filter(_is_visible, files)]
    return sorted(found)


def _is_visible(name: str) -> bool:
    litter = ("__MACOSX", "__pycache__", "Thumbs.db", "desktop.ini")
    return not (name.startswith(".") or name.endswith(PARTIAL) or name in litter)
