"""Which rules for reading files apply to a run.

A correction of the readers or of the masks changes tokens, and with them the order of samples. So a
run keeps the rules that it began under, and `run.json` records them.
"""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import msgspec

from d3ds.config.run import RunConfig, StageConfig
from d3ds.console import no_warnings
from d3ds.data.parts import Part
from d3ds.data.records import RULES
from d3ds.errors import D3dsError
from d3ds.files import PARTIAL, check_version, write_atomically
from d3ds.plan.schedule import Schedule
from d3ds.run.comparison import COMPARISON
from d3ds.store.arrays import read_json
from d3ds.store.log import DamageError

RECORD = "run.json"
RECORD_VERSION = 2
MIXING = "mix"

_MOST_BYTES_TO_COMPARE = 2**28
_ADVICE = (
    "For the corrected data, start a run with another `output`; `model.checkpoint` can give it "
    "the weights trained so far"
)


def read_record(run: Path) -> dict[str, Any]:
    record = read_json(run / RECORD)
    check_version(run / RECORD, record, RECORD_VERSION)
    if record["format_version"] == 1:
        record["rules"] = 1
    if not isinstance(record.get("rules"), int) or not isinstance(record.get("identity"), dict):
        raise DamageError(f"{run / RECORD} is damaged")
    if record["rules"] > RULES:
        raise D3dsError(f"{run} reads its data as only a newer d3ds can. Upgrade d3ds.")
    return dict(record)


def write_record(run: Path, record: dict[str, Any]) -> None:
    """With msgspec: a long `data.exclude` makes it large, and `json` indents slowly."""
    write_atomically(run / RECORD, msgspec.json.format(json.dumps(record)))


def has_saved_weights(run: Path) -> bool:
    """Without them there is nothing to resume: the next start trains from the first step."""
    checkpoints = (path for path in run.glob("checkpoints/*") if not path.name.endswith(PARTIAL))
    return any(checkpoints) or (run / "model").exists() or (run / "summary.json").exists()


def rules_of(run: Path | None) -> int:
    """Those that the run in this folder has trained under. The newest, if there is no run."""
    return read_record(run)["rules"] if run and (run / RECORD).is_file() else RULES


def rules_for(config: RunConfig) -> int:
    """Those that training as `config` says must use."""
    # Proxies and the runs of a comparison are named after the data of the run that they lie in.
    hosts = [path.parent for path in config.output.parents if path.name in (MIXING, COMPARISON)]
    for run in [config.output, *hosts]:
        if (run / RECORD).is_file() and has_saved_weights(run):
            return rules_of(run)
    replayed = Schedule(config.schedule).follows
    if replayed is not None:
        near = [replayed, *replayed.resolve().parents[:2]]  # a run, its store, or a stage's store
        return rules_of(next((run for run in near if (run / RECORD).is_file()), None))
    return RULES


def with_version(phase: StageConfig, run: Path) -> StageConfig:
    """Unless it names one, its schedule gets the version that the run in this folder began with."""
    schedule = phase.schedule
    if schedule.version or schedule.pool > 1 or not (run / RECORD).is_file():
        return phase
    try:
        parts = read_record(run)["identity"]
    except D3dsError:  # whoever uses the folder says so
        return phase
    stages = [
        parts.get(f"stage {phase.name}"),
        *(own for key, own in parts.items() if key != "run"),
    ]
    recorded: dict[str, Any] = next(filter(None, stages), {})
    version = recorded.get("schedule.version") or 1
    return phase.model_copy(update={"schedule": schedule.model_copy(update={"version": version})})


def begun_as(config: RunConfig, run: Path | None) -> RunConfig:
    """With the versions of another run that has the same stages."""
    if run is None:
        return config
    phases = [with_version(phase, run) for phase in config.phases]
    update = {"stages": phases} if config.stages else {"schedule": phases[0].schedule}
    return config.model_copy(update=update)


def old_rules_warning(key: str, used: list[Part], open_new: Callable[[], list[Part]]) -> str | None:
    """How the parts that a run uses for the config's `key` differ from those of a new run."""
    kept = f"{key}: this run keeps the files and tokens that an earlier d3ds gave it"
    files = {path for part in used for segment in part.segments for path in segment.shard.files}
    if sum(path.stat().st_size for path in files) > _MOST_BYTES_TO_COMPARE:
        return f"{kept}. A new run may get others; they are too large to compare. {_ADVICE}"
    try:
        with no_warnings():  # they would be about data that this run does not use
            new = {(part.name, part.fingerprint) for part in open_new()}
    except D3dsError as error:
        return f"{kept}. A new run would refuse them: {error}"
    differing = new ^ {(part.name, part.fingerprint) for part in used}
    names = ", ".join(sorted({repr(name) for name, _ in differing}))
    return f"{kept}. A new run would differ in {names}. {_ADVICE}" if differing else None
