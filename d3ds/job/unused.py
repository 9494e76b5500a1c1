"""Keys that are set and have no effect, because they belong to a method that was not chosen."""

from collections.abc import Iterator

from d3ds.config.run import RunConfig, StageConfig
from d3ds.config.section import Section
from d3ds.job.defaults import with_defaults
from d3ds.plan.schedule import Schedule

_READ_BY_STAGE_ORDER = ("solver", "sketch_dim", "step_size", "precondition", "probe_share")

Setting = tuple[str, object, str | None]
"""A key, its value, and why it has no effect, or None if it has one."""


def unused_keys(*configs: RunConfig) -> list[str]:
    """Return a warning for each value, other than a default, that no stage uses."""
    settings = [setting for config in configs for setting in _of_run(with_defaults(config))]
    used = {(key, repr(value)) for key, value, reason in settings if reason is None}
    warnings: dict[str, str] = {}
    for key, value, reason in settings:
        if (key, repr(value)) not in used:
            warnings.setdefault(key, f"{key} has no effect: {reason}")
    return list(warnings.values())


def _of_run(config: RunConfig) -> Iterator[Setting]:
    is_listed = config.stage_order == "listed"
    yield from _if_set(config, "stage_estimator", not is_listed, "stage_order is 'listed'")
    if config.stages and is_listed:
        for key in ("replay", "blend_steps"):
            yield from _if_set(config.stages[0], f"stages[0].{key}", False, "no stage comes before")
    for stage in config.phases:
        schedule = Schedule(stage.schedule)
        for key, value, reason in stage.order.uses():
            yield f"order.{key}", value, reason
        for key, value, reason in schedule.uses():
            is_for_stages = not is_listed and key in _READ_BY_STAGE_ORDER
            yield f"schedule.{key}", value, None if is_for_stages else reason
        yield from _of_stage(stage, schedule)


def _of_stage(stage: StageConfig, schedule: Schedule) -> Iterator[Setting]:
    data, train = stage.data, stage.train
    for source in data.train:
        is_used = stage.mix.weights is None
        yield from _if_set(source, "data.train.weight", is_used, "mix.weights takes its place")
    for split in ("valid", "target"):
        for source in getattr(data, split):
            reason = "only the sources of data.train are drawn by weight"
            yield from _if_set(source, f"data.{split}.weight", False, reason)
    reason = "in training, the policy does not aim at it"
    yield from _if_set(data, "data.target", schedule.reads_target or stage.mix.steer, reason)
    reason = f"train.lr_schedule is '{train.lr_schedule}'"
    yield from _if_set(train, "train.decay_steps", train.lr_schedule == "wsd", reason)
    yield from _if_set(train, "train.min_lr_ratio", train.lr_schedule != "constant", reason)
    reason = "train.optimizer is not 'muon'"
    yield from _if_set(train, "train.muon_lr", train.optimizer == "muon", reason)
    reason = "train.reweight is not set"
    yield from _if_set(train, "train.reweight_temperature", train.reweight is not None, reason)


def _if_set(section: Section, key: str, is_used: bool, reason: str) -> Iterator[Setting]:
    name = key.rpartition(".")[2]
    value = getattr(section, name)
    if value != type(section).model_fields[name].get_default(call_default_factory=True):
        yield key, value, None if is_used else reason
