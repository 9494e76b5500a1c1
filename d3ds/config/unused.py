"""Keys that are set and have no effect, because they belong to a method that was not chosen."""

from collections.abc import Iterator

from d3ds.config.order import OrderConfig
from d3ds.config.run import RunConfig, StageConfig
from d3ds.config.section import Section

_WITH_TRANSITIONS = ("str", "saw", "str2_jit", "saw2_jit")
_FOLDING = ("fold", "zigzag", *_WITH_TRANSITIONS)
_CURRICULA = ("easy_to_hard", "hard_to_easy")
_SCORED = ("sort", "segment", *_FOLDING, *_CURRICULA)
_METHODS_THAT_READ = {
    "score": _SCORED,
    "score_field": _SCORED,
    "ascending": ("sort", *_FOLDING, *_CURRICULA),
    "layers": _FOLDING,
    "sections": _WITH_TRANSITIONS,
    "ratio": _WITH_TRANSITIONS,
    "jitter": ("sort", "segment", *_FOLDING),
    "gumbel": ("sort",),
    **dict.fromkeys(("front", "back", "front_is_high", "back_is_high"), ("segment",)),
    **dict.fromkeys(("pacing", "start_share", "pacing_share"), _CURRICULA),
}

Setting = tuple[str, object, str | None]
"""A key, its value, and why it has no effect, or None if it has one."""


def unused_keys(*configs: RunConfig) -> list[str]:
    """A warning for each value, other than a default, that no stage of any of `configs` uses."""
    settings = [setting for config in configs for setting in _of_run(config)]
    used = {(key, repr(value)) for key, value, reason in settings if reason is None}
    warnings: dict[str, str] = {}
    for key, value, reason in settings:
        if (key, repr(value)) not in used:
            warnings.setdefault(key, f"{key} has no effect: {reason}")
    return list(warnings.values())


def order_settings(order: OrderConfig) -> Iterator[Setting]:
    for key, methods in _METHODS_THAT_READ.items():
        reason = f"order.method is '{order.method}', and it is for {', '.join(methods)}"
        yield from _if_set(order, f"order.{key}", order.method in methods, reason)


def _of_run(config: RunConfig) -> Iterator[Setting]:
    is_listed = config.stage_order == "listed"
    yield from _if_set(config, "stage_estimator", not is_listed, "stage_order is 'listed'")
    if config.stages and is_listed:
        for key in ("replay", "blend_steps"):
            yield from _if_set(config.stages[0], f"stages[0].{key}", False, "no stage comes before")
    for stage in config.phases:
        yield from order_settings(stage.order)
        yield from _of_stage(stage)


def _of_stage(stage: StageConfig) -> Iterator[Setting]:
    data, train = stage.data, stage.train
    for source in data.train:
        is_used = stage.mix.weights is None
        yield from _if_set(source, "data.train.weight", is_used, "mix.weights takes its place")
    for split in ("valid", "target"):
        for source in getattr(data, split):
            reason = "only the sources of data.train are drawn by weight"
            yield from _if_set(source, f"data.{split}.weight", False, reason)
    reason = "in training, only a policy such as greats aims at it"
    yield from _if_set(data, "data.target", "greats" in stage.schedule.policies, reason)
    reason = f"train.lr_schedule is '{train.lr_schedule}'"
    yield from _if_set(train, "train.decay_steps", train.lr_schedule == "wsd", reason)
    yield from _if_set(train, "train.min_lr_ratio", train.lr_schedule != "constant", reason)
    reason = "train.reweight is not set"
    yield from _if_set(train, "train.reweight_temperature", train.reweight is not None, reason)


def _if_set(section: Section, key: str, is_used: bool, reason: str) -> Iterator[Setting]:
    name = key.rpartition(".")[2]
    value = getattr(section, name)
    if value != type(section).model_fields[name].get_default(call_default_factory=True):
        yield key, value, None if is_used else reason
