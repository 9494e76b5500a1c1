"""Hashes that name content, and are the same on any machine. Runs store them."""

import hashlib
import json
from collections import Counter
from collections.abc import Iterable
from typing import Any

from d3ds.data.remote.url import DataPath, Url


def digest_of(*values: Any) -> str:
    """Return the first 128 bits of the SHA-256 of these JSON values, in hex."""
    return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()[:32]


def sampled_hash(path: DataPath) -> str:
    """Hash 256 evenly spaced blocks of a file, or a URL's size and version.

    That is quick for weights of any size, but misses an edit between the blocks.
    """
    if isinstance(path, Url):
        return digest_of(str(path), path.entry.identity)
    state, size = hashlib.blake2b(digest_size=16), path.stat().st_size
    with path.open("rb") as file:
        for start in range(0, size, max(size // 256, 4096)):
            file.seek(start)
            state.update(file.read(4096))
    return state.hexdigest()


def keys_of(fingerprints: Iterable[str]) -> list[str]:
    """Make fingerprints unique: each gets a slash, and its number among equal ones."""
    copies: Counter[str] = Counter()
    keys = []
    for fingerprint in fingerprints:
        copies[fingerprint] += 1
        keys.append(f"{fingerprint}/{copies[fingerprint]}")
    return keys
