"""Short names for content, which stay the same on any machine."""

import hashlib
import json
from typing import Any


def digest_of(*values: Any) -> str:
    """128 bits of the SHA-256 of JSON values, in hex."""
    return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()[:32]
