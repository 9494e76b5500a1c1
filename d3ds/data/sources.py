"""From a path, folder, glob or token-file prefix to the files that it stands for."""

import glob
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import takewhile
from pathlib import Path

from d3ds.console import log
from d3ds.data.clutter import DESCRIPTION, is_leftover, is_visible, some_of, without_clutter
from d3ds.data.readers import RECORD_SUFFIXES, suffix_of
from d3ds.data.records import RULES
from d3ds.data.tokens.token_file import SUFFIXES, member
from d3ds.errors import D3dsError
from d3ds.files import PARTIAL


@dataclass(frozen=True)
class InputFiles:
    """What is tokenised as one: a file, all plain text of a folder, or a token file's prefix."""

    name: str
    origin: Path
    files: tuple[Path, ...]
    """Empty for a token file."""

    def size(self) -> int:
        """The bytes that tokenising it reads."""
        return sum(path.stat().st_size for path in self.files)


def find_shards(pattern: str, rules: int = RULES) -> list[InputFiles]:
    """In an order that depends only on the names of the files."""
    files_of = {
        match: _files_under(match, rules) if match.is_dir() else [match]
        for match in _matches(pattern, rules)
    }
    files = [path for found in files_of.values() for path in found]
    if rules > 1:
        files = _each_once(pattern, without_clutter(pattern, files))
    kept, shards = set(files), []
    for match, found in files_of.items():
        own = [_shard(path) for path in found if path in kept]
        shards += _in_folder(match, own, rules) if match.is_dir() else own
    if not shards:
        raise D3dsError(f"{pattern}: the folder is empty")
    if empty := [match for match, found in files_of.items() if not found]:
        log.warning("%s: leaving out empty folders: %s", pattern, some_of(empty))
    if len({bool(shard.files) for shard in shards}) > 1:
        log.warning("%s has token files and other files, and all of them are read", pattern)
    texts = [path for shard in shards if _is_plain_text(shard) for path in shard.files]
    if texts and any(suffix_of(path) in RECORD_SUFFIXES for path in files):
        log.warning("%s: besides its files of records, this reads %s", pattern, some_of(texts))
    return list(dict.fromkeys(shards))


def _matches(pattern: str, rules: int) -> list[Path]:
    path = Path(os.path.expanduser(pattern))  # noqa: PTH111, which raises for an unknown user
    if path.is_dir() and _token_prefix(path) and not pattern.endswith("/"):
        raise D3dsError(
            f"{pattern} is both a folder and a token file's prefix; "
            f"write {pattern}/ or {pattern}.bin"
        )
    if path.exists() or _token_prefix(path):
        return [path]
    found = set(_glob(path, rules)) or set(_glob(member(path, ".idx"), rules))
    matches = sorted(m for m in found if not any(part.endswith(PARTIAL) for part in m.parts))
    if "**" in pattern:  # it has matched the files in its folders as well
        matches = [match for match in matches if not match.is_dir()]
    if rules > 1:
        matches = _without_stray_folders(path, matches)
    if not matches:
        problem = "no file matches" if glob.has_magic(pattern) else "there is no such file"
        raise D3dsError(f"{pattern}: {problem}")
    return matches


def _without_stray_folders(pattern: Path, matches: list[Path]) -> list[Path]:
    """Drop what a wildcard has reached through a backup folder, or a link such as one to `..`."""
    written = len(list(takewhile(lambda part: not glob.has_magic(part), pattern.parts)))
    folders = {folder for match in matches for folder in (match, *match.parents)}
    stray = {f for f in sorted(folders) if len(f.parts) > written and f.is_dir() and _is_stray(f)}
    return [match for match in matches if stray.isdisjoint((match, *match.parents))]


def _glob(pattern: Path, rules: int) -> Iterator[Path]:
    """As `glob.glob`, whose `**` would go round and round a loop of links."""
    if rules == 1 or "**" not in pattern.parts:
        yield from map(Path, glob.glob(str(pattern), recursive=True))  # noqa: PTH207, may be absolute
        return

    def pass_over(error: OSError) -> None:
        log.warning("cannot search %s: %s", error.filename, error.strerror)

    at = pattern.parts.index("**")
    below = pattern.parts[at + 1 :] or ("*",)
    for top in filter(Path.is_dir, _glob(Path(*pattern.parts[:at]), rules)):
        for folder, _ in _walk(top, rules, pass_over):
            yield from _glob(Path(glob.escape(str(folder)), *below), rules)


def _files_under(top: Path, rules: int) -> list[Path]:
    def refuse(error: OSError) -> None:
        raise D3dsError(f"cannot read {error.filename}: {error.strerror}")

    return sorted(folder / name for folder, names in _walk(top, rules, refuse) for name in names)


def _walk(
    top: Path, rules: int, on_error: Callable[[OSError], None]
) -> Iterator[tuple[Path, list[str]]]:
    """Each visible folder with the names of its visible files. Links to folders are followed."""
    walked = [top.resolve()]

    def is_walked(target: Path) -> bool:
        ways = (target.relative_to(root) for root in walked if target.is_relative_to(root))
        return any(all(map(is_visible, way.parts)) for way in ways)

    def enters(folder: Path) -> bool:
        if _is_stray(folder):
            return False
        if folder.is_symlink():
            target = folder.resolve()
            if is_walked(target) or walked[0].is_relative_to(target):
                log.warning("not following the link %s, whose files would be read twice", folder)
                return False
            walked.append(target)
        return True

    for parent, folders, files in os.walk(top, onerror=on_error, followlinks=True):
        visible = sorted(filter(is_visible, folders))
        folders[:] = [name for name in visible if rules == 1 or enters(Path(parent, name))]
        yield Path(parent), list(filter(is_visible, files))


def _is_stray(folder: Path) -> bool:
    """A backup, or a link to a folder above, which would bring in all that lies beside the data."""
    if is_leftover(folder):
        log.warning("leaving out %s, which looks like a backup or unfinished", folder)
        return True
    if folder.is_symlink() and folder.parent.resolve().is_relative_to(folder.resolve()):
        log.warning("not following the link %s, which leads to a folder that it lies in", folder)
        return True
    return False


def _each_once(pattern: str, files: list[Path]) -> list[Path]:
    """Of several paths to one file, keep the file's own name rather than a link's."""
    first: dict[str, Path] = {}
    for path in sorted(files, key=Path.is_symlink):
        first.setdefault(os.path.realpath(path), path)
    kept = set(first.values())
    if repeats := [path for path in files if path not in kept]:
        log.warning("%s: leaving out links to files that are read: %s", pattern, some_of(repeats))
    return [path for path in files if path in kept]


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


def _shard(path: Path) -> InputFiles:
    prefix = _token_prefix(path)
    if prefix is None and not path.is_file():
        raise D3dsError(f"{path}: this is not a regular file")
    return InputFiles(_name_of(path), prefix or path, () if prefix else (path,))


def _name_of(path: Path) -> str:
    return path.name.lstrip(".").partition(".")[0] or "data"


def _in_folder(folder: Path, shards: list[InputFiles], rules: int) -> list[InputFiles]:
    """Join the folder's plain-text files into one shard, which comes last."""
    if rules == 1 and not all(map(_is_plain_text, shards)):
        shards = [shard for shard in shards if not DESCRIPTION.fullmatch(shard.origin.name)]
    texts = tuple(shard.origin for shard in shards if _is_plain_text(shard))
    others = [shard for shard in shards if not _is_plain_text(shard)]
    return [*others, InputFiles(_name_of(folder.resolve()), folder, texts)] if texts else others


def _is_plain_text(shard: InputFiles) -> bool:
    return bool(shard.files) and suffix_of(shard.files[0]) not in RECORD_SUFFIXES
