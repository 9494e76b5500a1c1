"""Expands a glob or a folder, by the same rules on a disk and on a server.

`glob.glob` and fsspec's `glob` take a folder that they cannot list for an empty one, which loses
data in silence. Here that is an error. Each link's target is entered once, so a loop of links ends.
"""

import glob
from collections.abc import Sequence
from fnmatch import fnmatchcase
from itertools import takewhile
from pathlib import Path

from d3ds.console import log
from d3ds.data.readers.ignored_files import is_backup_folder, is_visible
from d3ds.data.remote.url import DataPath, Url, map_concurrently


def matching(pattern: DataPath) -> list[DataPath]:
    """Return the matching files and folders, sorted. Only the folders on the way are listed."""
    if isinstance(pattern, Path):
        return _below(Path(), pattern.parts)
    written = str(pattern).split("/")
    top = written[:3] + list(takewhile(lambda part: not glob.has_magic(part), written[3:]))
    return _below(Url("/".join(top)), pattern.parts[len(top) :]) if top != written else []


def files_under(folder: DataPath) -> list[DataPath]:
    return [path for path in _below(folder, ["**"]) if not path.is_dir()]


def _below(top: DataPath, parts: Sequence[str]) -> list[DataPath]:
    found = [top]
    for part in [*parts, "*"] if parts[-1] == "**" else parts:
        folders = [path for path in found if path is top or path.is_dir()]
        if part == "**":
            found = _with_folders_below(folders)
        elif isinstance(top, Url) or glob.has_magic(part):
            found = _children(folders, part)
        else:
            named = (folder / part for folder in folders)
            found = [path for path in named if path.exists() or path.is_symlink()]
    return sorted(set(found), key=lambda path: path.parts)


def _with_folders_below(level: list[DataPath]) -> list[DataPath]:
    """Walk the tree breadth first, so that a server lists the folders of a level concurrently."""
    found: list[DataPath] = []
    first_link_to: dict[DataPath, DataPath] = {}
    while level:
        found += level
        level = [
            path
            for path in _children(level, "*")
            if path.is_dir()
            and (not path.is_symlink() or first_link_to.setdefault(path.resolve(), path) is path)
        ]
    return found


def _children(folders: list[DataPath], part: str) -> list[DataPath]:
    """Return the entries that match `part`. A wildcard skips hidden names and ignored folders."""
    listings = map_concurrently(lambda folder: sorted(folder.iterdir(), key=str), folders)
    found = [path for listing in listings for path in listing if fnmatchcase(path.name, part)]
    if found and str(found[0]).startswith(("http://", "https://")):  # an index page has only names
        map_concurrently(lambda url: url.exists(), found)
    if not glob.has_magic(part):
        return found
    visible = (path for path in found if is_visible(path.name) or part.startswith("."))
    return [path for path in visible if not (path.is_dir() and _is_ignored(path))]


def _is_ignored(folder: DataPath) -> bool:
    """Whether the folder is a backup, or a link upwards that would add all beside the data."""
    if isinstance(folder, Path) and folder.is_symlink():
        above = (parent.resolve() for parent in folder.absolute().parents)
        if any(parent.is_relative_to(folder.resolve()) for parent in above):
            log.info("not following the link %s, which leads to a folder that it lies in", folder)
            return True
    return is_backup_folder(folder)
