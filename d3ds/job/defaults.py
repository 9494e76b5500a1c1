"""Values for the keys that a config leaves out, where the default is no constant.

Such a key takes the value that the run in `output` recorded, stage by stage, so that a run keeps
its settings whatever becomes of its data or of the defaults. A new run gets today's default.
Any other key has its constant default, so removing it from a config turns it off.
"""

from pathlib import Path
from typing import Any

from d3ds.config.deepspeed import lookup
from d3ds.config.loading import read_values
from d3ds.config.run import RunConfig, StageConfig
from d3ds.config.schedule import ScheduleConfig
from d3ds.config.section import Section
from d3ds.config.train import WHOLE_RUN_KEYS, ModelConfig
from d3ds.errors import D3dsError
from d3ds.job.deepspeed_json import fixed_by, read_settings
from d3ds.policies import choosing
from d3ds.run.comparison import COMPARISON
from d3ds.run.record import MIXING, has_saved_weights
from d3ds.run.timeline import read_timeline

_FINE_TUNING_LR, _LORA_LR = 2e-5, 2e-4
# Muon's update has a root mean square of about lr / sqrt(width), and AdamW's of about 0.2 * lr.
# So at widths of a few thousand, this moves the weights as far as AdamW does at 2e-5.
_FINE_TUNING_MUON_LR = 2e-4
_KEPT = {
    "data": ("seq_len",),
    "train": ("lr", "muon_lr", "checkpoint_every", "keep_checkpoints"),
    "schedule": ("policy", "window", "estimator"),
}

Settings = dict[str, dict[str, Any]]
"""Values by section and key."""


def with_defaults(config: RunConfig) -> RunConfig:
    """Fill in all that needs no data. A new run's `seq_len` does, and stays unset."""
    recorded, phases = _recorded_settings(config), []
    is_resumed = _recording_run(config) == (config.output, tuple(_KEPT))
    own = _by_stage(_read_recorded(config.output)) if is_resumed else {}
    rates = _default_rates(config.model, _decided_elsewhere(config))
    for phase in config.phases:
        new = {"train": rates, "schedule": _default_policy(phase)}
        sections = {
            name: _filled(getattr(phase, name), new.get(name, {}) | kept, f"{name}.")
            for name, kept in recorded[phase.name].items()
        }
        # A copy, as parsing anew would lose what `data` knows of `order.score_field`.
        lengths = sections["data"].model_dump(include=set(recorded[phase.name]["data"]))
        sections["data"] = phase.data.model_copy(update=lengths)
        sections["train"] = _with_recorded_ramp(sections["train"], own.get(phase.name))
        phases.append(phase.model_copy(update=sections))
    return config.with_phases(phases)


def describe_recorded(config: RunConfig) -> str | None:
    """List the values taken from the run, for a user who expects a removed key's default."""
    kept = dict.fromkeys(
        f"{section}.{key} = {value}"
        for settings in _recorded_settings(config).values()
        for section, values in settings.items()
        for key, value in values.items()
    )
    return f"left out, so as the run recorded: {', '.join(kept)}" if kept else None


def _recorded_settings(config: RunConfig) -> dict[str, Settings]:
    """Return, by stage, what the config leaves out and takes from a stored run."""
    run, sections = _recording_run(config)
    whole = _read_recorded(run) if sections else {}
    stages = _by_stage(whole)
    decided, by_stage = _decided_elsewhere(config), {}
    for phase in config.phases:
        kept: Settings = {section: {} for section in _KEPT}
        before, now = stages.get(phase.name), phase.model_dump(mode="json", exclude={"schedule"})
        for section in sections:
            for key in _KEPT[section]:
                value = lookup(whole if key in WHOLE_RUN_KEYS else before, f"{section}.{key}")
                is_given = key in getattr(phase, section).model_fields_set | decided
                if value is not None and not is_given:
                    kept[section][key] = value
        has_other_files = phase.name and _paths(now) != _paths(before)
        if has_other_files and kept["data"] and phase.name not in read_timeline(run).stages:
            kept["data"] = {}  # the stage has not begun, so its length may follow its files
        is_newly_ordered = _is_ordered(now) and not _is_ordered(before)
        if is_newly_ordered and kept["schedule"].get("policy") == "balance":
            del kept["schedule"]["policy"]
        by_stage[phase.name] = kept | {"schedule": _kept_schedule(phase.schedule, kept["schedule"])}
    return by_stage


def _recording_run(config: RunConfig) -> tuple[Path, tuple[str, ...]]:
    """Return the stored run that the config takes values from, and the sections that it takes."""
    output = config.output
    choices = [(output, tuple(_KEPT))]
    # A run of `d3ds compare` or `d3ds mix` lies in its host's folder, and has its own schedule.
    hosts = (path.parent for path in output.parents if path.name in (MIXING, COMPARISON))
    choices += [(host, ("data", "train")) for host in hosts]
    if config.schedule.policy == "replay":  # its samples must be cut as that run's were
        replayed = Path(dict(config.schedule)["replay_from"]).resolve()  # perhaps a store in it
        choices += [(run, ("data",)) for run in (replayed, *replayed.parents[:2])]
    for run, sections in choices:
        if (run / "config.yaml").is_file() and has_saved_weights(run):
            return run, sections
    return output, ()


def _read_recorded(run: Path) -> dict[str, Any]:
    try:
        return read_values(run / "config.yaml", [])
    except D3dsError as error:
        raise D3dsError(
            f"{error}. That file records the run's settings. Bring it back, or delete it and "
            "write out the learning rate, seq_len and the schedule in your config"
        ) from None


def _by_stage(values: dict[str, Any]) -> dict[str, Any]:
    return {lookup(stage, "name"): stage for stage in values.get("stages") or ()} or {"": values}


def _with_recorded_ramp(train: Any, recorded: Any) -> Any:
    """Give a context ramp the values that it leaves out as the run recorded them."""
    ramp, before = train.context_ramp, lookup(recorded, "train.context_ramp")
    if ramp is None or not before:
        return train
    keys = ["start"] if ramp.steps or ramp.tokens else ["start", "steps", "tokens"]
    kept = {
        key: before.get(key) for key in keys if key == "steps" or key not in ramp.model_fields_set
    }
    return train.model_copy(update={"context_ramp": ramp.model_copy(update=kept)})


def _paths(stage: Any) -> list[Any]:
    return [lookup(source, "path") for source in lookup(stage, "data.train") or ()]


def _is_ordered(stage: Any) -> bool:
    """Whether a stage's values say which samples each step holds, which `balance` would undo."""
    keys = ("data.unmixed_batches", "blend_steps", "mix.at")
    is_sorted = lookup(stage, "order.method") not in (None, "shuffle")
    return is_sorted or any(lookup(stage, key) for key in keys)


def _kept_schedule(schedule: ScheduleConfig, recorded: dict[str, Any]) -> dict[str, Any]:
    """Return the part of a recorded schedule that goes with what the config says now."""
    kept, names = dict(recorded), recorded.get("policy", [])
    names = names if isinstance(names, list) else [names]
    # A replay or a user's policy needs keys of its own, so removing those must end it.
    stands_alone = names and all(choosing.is_built_in(name) and name != "replay" for name in names)
    is_implied = schedule.policy != ScheduleConfig().policy  # as d3 is, by one of its keys
    if not stands_alone or (is_implied and schedule.policy not in names):
        kept.pop("policy", None)
        names = schedule.policies
    if "estimator" not in choosing.defaults(names):
        kept.pop("estimator", None)
    return kept


def _default_policy(phase: StageConfig) -> dict[str, Any]:
    is_ordered = _is_ordered(phase.model_dump(exclude={"schedule"}))
    return {"policy": "shuffle"} if is_ordered and phase.schedule.has_default_policy else {}


def _default_rates(model: ModelConfig, decided: set[str]) -> dict[str, Any]:
    """Fresh weights keep the schema's rates, which would wipe out what trained ones know."""
    if model.name is None and model.checkpoint is None:
        return {}
    rates = {"lr": _LORA_LR if model.lora else _FINE_TUNING_LR, "muon_lr": _FINE_TUNING_MUON_LR}
    return {key: rate for key, rate in rates.items() if key not in decided}


def _decided_elsewhere(config: RunConfig) -> set[str]:
    """Return the keys of `train` that DeepSpeed's JSON sets, and `muon_lr` if it is unused."""
    in_json = set(fixed_by(read_settings(config.deepspeed)))
    uses_muon = config.train.optimizer == "muon" or "optimizer" in in_json
    return in_json if uses_muon else in_json | {"muon_lr"}


def _filled(section: Section, values: dict[str, Any], where: str) -> Section:
    """Return `section` with `values` for the keys that it leaves out."""
    written = {key: value for key, value in section if key in section.model_fields_set}
    return section.parse(values | written, where) if values.keys() - written.keys() else section
