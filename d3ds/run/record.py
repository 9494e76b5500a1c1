"""`run.json`, which holds what a resumed run must share with its start."""

import json
from pathlib import Path
from typing import Any

import msgspec

from d3ds import migrations
from d3ds.config.run import RunConfig
from d3ds.data.samples.parts import Part
from d3ds.files import PARTIAL, check_version, write_atomically
from d3ds.plan.schedule import Schedule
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
    """With msgspec: a long `data.exclude` makes it large, and `json` indents slowly."""
    write_atomically(run / RECORD, msgspec.json.format(json.dumps(record)))


def has_saved_weights(run: Path) -> bool:
    """Without them there is nothing to resume: the next start trains from the first step."""
    checkpoints = (path for path in run.glob("checkpoints/*") if not path.name.endswith(PARTIAL))
    return any(checkpoints) or (run / "model").exists() or (run / "summary.json").exists()


def named_as_recorded(parts: list[Part], config: RunConfig) -> list[Part]:
    """With the fingerprints that the config's run, or the run that it replays, knows them by.

    A fingerprint seeds the source's shuffles, so a run must keep it.
    """
    runs = [config.output] if has_saved_weights(config.output) else []
    if (replayed := Schedule(config.schedule).follows) is not None:
        runs += [replayed, *replayed.resolve().parents[:2]]  # it may name a store
    run = next((run for run in runs if (run / RECORD).is_file()), None)
    if run is not None and read_record(run).get("sampled_fingerprints"):
        for part in parts:
            part.fingerprint = migrations.sampled_fingerprint(part)
    return parts
