"""Limits the size of a settings file, so that a wrong or hostile one is refused at once."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from d3ds.errors import D3dsError
from d3ds.files import read_text

MAX_DEPTH = 32


@dataclass(frozen=True)
class Limits:
    """A file may hold this much. The target of a YAML alias counts at each use."""

    megabytes: int
    values: int

    def read(self, path: Path) -> str:
        if path.is_file():
            self.check(str(path), size=path.stat().st_size)
        return read_text(path)

    def check(self, origin: str, *, size: int = 0, values: int = 0, depth: int = 0) -> None:
        if size > self.megabytes * 1e6:
            raise D3dsError(
                f"{origin}: larger than the limit of {self.megabytes} MB. Is it the right file?"
            )
        if values > self.values:
            raise D3dsError(
                f"{origin}: more than the limit of {self.values:,} keys and values, with any "
                "aliases written out. A folder or a glob can stand for a long list of files."
            )
        if depth > MAX_DEPTH:
            raise too_deep(origin)


CONFIG = Limits(megabytes=2, values=100_000)
RECORD = Limits(megabytes=64, values=5_000_000)
"""d3ds itself writes larger files: a run's config.yaml with every default, and weights."""


def too_deep(origin: str) -> D3dsError:
    return D3dsError(f"{origin}: nested deeper than the limit of {MAX_DEPTH} levels")


def is_deeper_than(value: Any, levels: int) -> bool:
    """Whether lists and dicts are nested more than `levels` deep. It needs no recursion."""
    level = [value] if isinstance(value, dict | list) else []
    for _ in range(levels):
        children = (item.values() if isinstance(item, dict) else item for item in level)
        level = [child for items in children for child in items if isinstance(child, (dict, list))]
        if not level:
            return False
    return True
