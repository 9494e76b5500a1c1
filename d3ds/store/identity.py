"""Comparing a run's settings with those that a store, a checkpoint or `run.json` recorded."""

from collections.abc import Mapping
from typing import Any

from d3ds import migrations
from d3ds.errors import D3dsError

_NAMES = {"samples": "the number of samples", "data": "the data", "model": "the model"}


def changes(recorded: Mapping[str, Any], current: Mapping[str, Any]) -> dict[str, str]:
    """For each key of `current` whose value differs, say how it has changed."""
    found = {}
    for key, now in current.items():
        if (before := recorded.get(key)) != now and not migrations.is_unrecorded(key, recorded):
            is_hash = isinstance(before, str) or isinstance(now, str)
            values = "" if is_hash else f" (from {before} to {now})"
            found[key] = f"{_NAMES.get(key, key)} has changed{values}"
    return found


def check_identity(refusal: str, recorded: Mapping[str, Any], current: Mapping[str, Any]) -> None:
    """Refuse to go on with `current` where something else was recorded."""
    if found := changes(recorded, current):
        raise D3dsError(f"{refusal}: {'; '.join(found.values())}")
