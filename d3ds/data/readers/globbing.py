"""The paths that a glob or a folder stands for, by the same rules on a disk and on a server.

`glob.glob` and fsspec's `glob` take a folder that they cannot list for an empty one, and the first
goes round a loop of links. Here the former is an error, and each link's target is entered once.
"""

import glob
from collections.abc import Sequence
from fnmatch import fnmatchcase
from itertools import takewhile
from pathlib import Path

from d3ds.console import log
from d3ds.data.readers.ignored_files import is_backup_folder, is_visible
from d3ds.data.remote.url import DataPath, Url, side_by_side


def matching(pattern: DataPath) -> list[DataPath]:
    """Files and folders, in the order of their paths. Only folders on the way are listed."""
    if isinstance(pattern, Path):
        return _below(Path(), pattern.parts)
    spelt = str(pattern).split("/")
    top = spelt[:3] + list(takewhile(lambda part: not glob.has_magic(part), spelt[3:]))
    return _below(Url("/".join(top)), pattern.parts[len(top) :]) if top != spelt else []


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
    """One level at a time, so that a server lists its folders side by side."""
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
    """A wildcard passes over hidden names, and over stray folders."""
    listings = side_by_side(lambda folder: sorted(folder.iterdir(), key=str), folders)
    found = [path for listing in listings for path in listing if fnmatchcase(path.name, part)]
    if found and str(found[0]).startswith(("http://", "https://")):  # an index page has only names
        side_by_side(lambda url: url.exists(), found)
    if not glob.has_magic(part):
        return found
    visible = (path for path in found if is_visible(path.name) or part.startswith("."))
    return [path for path in visible if not (path.is_dir() and _is_stray(path))]


def _is_stray(folder: DataPath) -> bool:
    """A backup, or a link upwards, which would bring in all that lies beside the data."""
    if isinstance(folder, Path) and folder.is_symlink():
        above = (parent.resolve() for parent in folder.absolute().parents)
        if any(parent.is_relative_to(folder.resolve()) for parent in above):
            log.info("not following the link %s, which leads to a folder that it lies in", folder)
            return True
    return is_backup_folder(folder)
