"""A comparison's `compare.json`."""

import json
from pathlib import Path
from typing import Any

from d3ds.files import check_version, write_atomically, writing_to
from d3ds.store.arrays import read_json
from d3ds.store.log import DamageError

FORMAT_VERSION = 2
COMPARISON = "compare"
"""The folder of its runs."""
VERDICTS = f"{COMPARISON}.json"

_PAIRED = {"difference", "interval", "time_ratio", "losses", "runs", "valid_loss"}


def write_comparison(folder: Path, content: dict[str, Any]) -> None:
    with writing_to(folder / VERDICTS):
        versioned = {"format_version": FORMAT_VERSION} | content
        write_atomically(folder / VERDICTS, json.dumps(versioned, indent=2) + "\n")


def read_comparison(folder: Path) -> dict[str, Any]:
    found = read_json(folder / VERDICTS)
    check_version(folder / VERDICTS, found, FORMAT_VERSION)
    try:
        entries = [found["policies"][found["baseline"]], *found["policies"].values()]
        is_whole = all(entry.keys() >= _PAIRED | {"verdict"} for entry in entries)
        is_whole &= all(entry.keys() >= _PAIRED | {"share"} for entry in found["longer"])
        is_whole &= all(len(entry["losses"]) == len(found["seeds"]) for entry in entries)
    except (KeyError, TypeError, AttributeError):
        is_whole = False
    if not is_whole:
        raise DamageError(
            f"{folder / VERDICTS} is damaged. The same `d3ds compare` writes it again."
        )
    return dict(found)
