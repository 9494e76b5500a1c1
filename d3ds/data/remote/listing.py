"""The objects that a URL with wildcards stands for: those that the same glob finds on a disk."""

import glob
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from fnmatch import fnmatchcase
from itertools import takewhile
from typing import TypeVar

from d3ds.data.clutter import is_backup_folder, is_visible
from d3ds.data.remote.access import CONNECTIONS
from d3ds.data.remote.url import Url
from d3ds.files import PARTIAL

T = TypeVar("T")


def matching(pattern: Url) -> list[Url]:
    """Files and folders, in the order of their paths. Only folders on the way are listed."""
    spelt = str(pattern).split("/")
    top = spelt[:3] + list(takewhile(lambda part: not glob.has_magic(part), spelt[3:]))
    parts = list(pattern.parts[len(top) :]) + ["*"] * (spelt[-1] == "**")
    found = [Url("/".join(top))] if parts else []
    for depth, part in enumerate(parts, 1):
        if part == "**":
            found = _with_folders_below(found)
            continue
        found = _children(found, lambda name, part=part: _matches(name, part))
        found = [url for url in found if url.is_file() or _is_entered(url)]
        if depth < len(parts):
            found = [url for url in found if url.is_dir()]
    return _in_order(found)


def files_under(folder: Url) -> list[Url]:
    found = _children(_with_folders_below([folder]), is_visible)
    return _in_order(url for url in found if url.is_file())


def side_by_side(ask: Callable[[Url], T], urls: Iterable[Url]) -> list[T]:
    with ThreadPoolExecutor(CONNECTIONS) as threads:
        return list(threads.map(ask, urls))


def _matches(name: str, part: str) -> bool:
    is_hidden = name.startswith(".") and not part.startswith(".")
    return fnmatchcase(name, part) and not is_hidden and not name.endswith(PARTIAL)


def _children(folders: list[Url], is_wanted: Callable[..., bool]) -> list[Url]:
    listings = side_by_side(Url.iterdir, folders)
    wanted = [url for listing in listings for url in listing if is_wanted(url.name)]
    if wanted and str(wanted[0]).startswith("http"):  # its listing has only names
        side_by_side(Url.exists, wanted)
    return wanted


def _with_folders_below(folders: list[Url]) -> list[Url]:
    found, level = list(folders), folders
    while level:
        level = [url for url in _children(level, is_visible) if _is_entered(url)]
        found += level
    return found


def _is_entered(url: Url) -> bool:
    return url.is_dir() and not is_backup_folder(url)


def _in_order(urls: Iterable[Url]) -> list[Url]:
    return sorted(dict.fromkeys(urls), key=lambda url: url.parts)
