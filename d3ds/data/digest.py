"""Short names for content, which stay the same on any machine."""

import hashlib
import json
from typing import Any

from d3ds.data.remote.url import DataPath, Url


def digest_of(*values: Any) -> str:
    """128 bits of the SHA-256 of JSON values, in hex."""
    return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()[:32]


def sampled_hash(path: DataPath) -> str:
    """Of 256 evenly spaced blocks, which is quick for a file of weights of any size."""
    if isinstance(path, Url):
        return digest_of(str(path), path.entry)
    state, size = hashlib.blake2b(digest_size=16), path.stat().st_size
    with path.open("rb") as file:
        for start in range(0, size, max(size // 256, 4096)):
            file.seek(start)
            state.update(file.read(4096))
    return state.hexdigest()
