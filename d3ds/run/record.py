"""`run.json`, which holds what a resumed run must share with its start."""

import json
from pathlib import Path
from typing import Any

import msgspec

from d3ds import migrations
from d3ds.files import PARTIAL, check_version, write_atomically
from d3ds.store.arrays import read_json
from d3ds.store.log import DamageError

RECORD = "run.json"
RECORD_VERSION = 3
MIXING = "mix"


def read_record(run: Path) -> dict[str, Any]:
    record = read_json(run / RECORD)
    check_version(run / RECORD, record, RECORD_VERSION)
    if not isinstance(record.get("identity"), dict):
        raise DamageError(f"{run / RECORD} is damaged")
    return migrations.run_record(record) | {"format_version": RECORD_VERSION}


def write_record(run: Path, record: dict[str, Any]) -> None:
    # A long `data.exclude` makes the record large, and `json` indents slowly.
    write_atomically(run / RECORD, msgspec.json.format(json.dumps(record)))


def has_saved_weights(run: Path) -> bool:
    """Tell whether there is anything to resume. If not, the next start trains from step 1."""
    checkpoints = (path for path in run.glob("checkpoints/*") if not path.name.endswith(PARTIAL))
    return any(checkpoints) or (run / "model").exists() or (run / "summary.json").exists()
