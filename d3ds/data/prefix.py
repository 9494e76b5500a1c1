"""A token file is several files that share one prefix, such as `web.bin` and `web.idx`."""

from typing import TypeVar, cast

from d3ds.data.remote.url import DataPath

SUFFIXES = (".bin", ".mask", ".manifest", ".idx")
"""The files are published in this order, and a prefix counts as written once it has its index."""

P = TypeVar("P", bound=DataPath)


def member(prefix: P, suffix: str) -> P:
    """Append the suffix. `with_suffix` would cut a prefix that holds a dot, such as `web.v1`."""
    return cast(P, prefix.with_name(prefix.name + suffix))
