"""Storing a scheduler's state once in a checkpoint, however many ranks pass it.

ZeRO-3 writes `client_state` on every rank, and a scheduler's state holds every rank's random
generators and the cursors, so the bytes would grow with the square of the ranks. The state goes
into a JSON file that is named by its content. All else in `client_state` stays each rank's own.
"""

import hashlib
import json
from pathlib import Path
from typing import Any

from torch.utils._pytree import tree_map

_STATE_KEYS = {"format_version", "identity", "position", "random"}
_REFERENCE = "d3ds_file"


def split(client_state: dict[str, Any]) -> tuple[dict[str, Any], dict[str, bytes]]:
    """Replace each scheduler's state by a file's name. Also return those files by name."""
    files: dict[str, bytes] = {}

    def refer(value: Any) -> Any:
        if not _is_scheduler_state(value):
            return value
        content = json.dumps(value).encode()
        name = f"scheduler-{hashlib.sha256(content).hexdigest()[:16]}.json"
        files[name] = content
        return {_REFERENCE: name}

    return tree_map(refer, client_state, is_leaf=_is_scheduler_state), files


def join(stored: dict[str, Any], checkpoint: Path) -> dict[str, Any]:
    """Undo `split`."""

    def follow(value: Any) -> Any:
        if not _is_reference(value):
            return value
        content = (checkpoint / value.pop(_REFERENCE)).read_bytes()
        return value | json.loads(content)

    return dict(tree_map(follow, stored, is_leaf=_is_reference))


def _is_scheduler_state(value: Any) -> bool:
    return isinstance(value, dict) and value.keys() >= _STATE_KEYS


def _is_reference(value: Any) -> bool:
    return isinstance(value, dict) and _REFERENCE in value
