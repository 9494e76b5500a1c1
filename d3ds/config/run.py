"""A whole run's config, and its stages."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import Field, NonNegativeInt, field_validator, model_validator

from d3ds.config.data import DataConfig
from d3ds.config.limits import CONFIG
from d3ds.config.order import MixConfig, OrderConfig
from d3ds.config.schedule import EstimatorName, ScheduleConfig, kept_under
from d3ds.config.section import NameOrPath, Section, expand_local
from d3ds.config.train import LENGTH_KEYS, WHOLE_RUN_KEYS, ModelConfig, TrainConfig

RUN_RECORD = "run.json"
"""A folder that holds this file is a run's."""
_MAX_STAGES = 1000
_STAGE_SECTIONS = ("data", "train", "order", "mix", "schedule")


class StageConfig(Section):
    """One phase of a run. Its sections are complete: the top level's, with its overrides."""

    name: str = Field(pattern=r"^[A-Za-z0-9][A-Za-z0-9_-]*$", max_length=100)
    """Letters, digits, `_` and `-`."""
    data: DataConfig
    """Overrides of `data`."""
    train: TrainConfig
    """Overrides of `train`."""
    order: OrderConfig = OrderConfig()
    """Overrides of `order`."""
    mix: MixConfig = MixConfig()
    """Overrides of `mix`."""
    schedule: ScheduleConfig = ScheduleConfig()
    """Overrides of `schedule`."""
    replay: float = Field(default=0.0, ge=0, lt=1)
    """The share of this stage's samples that comes from earlier stages."""
    blend_steps: NonNegativeInt = 0
    """Steps over which the share of earlier stages falls from all to `replay`."""


class RunConfig(Section):
    """All that a config file holds."""

    model: ModelConfig
    data: DataConfig
    train: TrainConfig
    order: OrderConfig = OrderConfig()
    mix: MixConfig = MixConfig()
    schedule: ScheduleConfig = ScheduleConfig()
    output: Path
    """The run's folder."""
    deepspeed: NameOrPath = "zero3"
    """`zero0` to `zero3`, or the path of a DeepSpeed JSON file."""
    stages: list[StageConfig] = []
    """Phases of one job. Each inherits the sections but `model`, and overrides some keys."""
    stage_order: Literal["listed", "influence"] = "listed"
    """`influence` picks the next stage from gradient sketches, at the start and at each change."""
    stage_estimator: EstimatorName = "commutator"
    """The estimator behind `stage_order: influence`."""

    @field_validator("model")
    @classmethod
    def _model_in_home(cls, model: ModelConfig) -> ModelConfig:
        return model.model_copy(update={"name": expand_local(model.name)}) if model.name else model

    @model_validator(mode="before")
    @classmethod
    def _inherit(cls, values: Any) -> Any:
        stages = values.get("stages") if isinstance(values, Mapping) else None
        if not isinstance(stages, list) or not stages:
            return values
        if not all(isinstance(stage, Mapping) for stage in stages):
            raise ValueError("stages: each entry should hold keys and values, with a name")
        if len(stages) > _MAX_STAGES:
            raise ValueError(f"stages: there are more than the limit of {_MAX_STAGES:,}")
        merged = [
            {**stage, **{key: _merge(values.get(key), stage.get(key)) for key in _STAGE_SECTIONS}}
            for stage in stages
        ]
        for stage, given in zip(merged[1:], stages[1:], strict=True):
            # A ramp harms trained weights, so only the first stage inherits one.
            if isinstance(stage["train"], dict) and not _only(given.get("train"), "context_ramp"):
                stage["train"].pop("context_ramp", None)
        lists = [_only(stage["data"], "train", "valid", "target").values() for stage in merged]
        if sum(len(own) for each in lists for own in each if isinstance(own, list)) > CONFIG.values:
            raise ValueError(f"stages: they list more than the limit of {CONFIG.values:,} sources")
        # The top level may leave the required keys to the stages; it then shows the first one's.
        data = _merge(_only(merged[0]["data"], "train"), values.get("data"))
        train = _merge(_only(merged[0]["train"], *LENGTH_KEYS), values.get("train"))
        return {**values, "data": data, "train": train, "stages": merged}

    @model_validator(mode="after")
    def _data_knows_its_scores(self) -> Self:
        parts: list[RunConfig | StageConfig] = [self, *self.stages]
        for part in parts:
            part.data._score_field = part.order.score_field
        return self

    @model_validator(mode="after")
    def _stages_fit_together(self) -> Self:
        if self.stage_order == "influence" and not self.stages:
            raise ValueError("stage_order: 'influence' needs stages to order")
        names = [stage.name.lower() for stage in self.stages]
        for index, stage in enumerate(self.stages):
            if names.index(names[index]) != index or stage.name == "log":
                raise ValueError(f"stages[{index}].name: '{stage.name}' is taken")
            for section, key in [("data", "tokenizer"), *(("train", k) for k in WHOLE_RUN_KEYS)]:
                if getattr(getattr(stage, section), key) != getattr(getattr(self, section), key):
                    raise ValueError(
                        f"stages[{index}].{section}.{key}: this is the same for the whole run; "
                        f"set it in the top-level {section} section"
                    )
        return self

    def without_own_policies(self) -> "RunConfig":
        """Drop a user's policies, so that reading a run imports none of their code."""

        def plain(part: Any) -> Any:
            return part.model_copy(update={"schedule": part.schedule.without_own_policies()})

        return plain(self).model_copy(update={"stages": list(map(plain, self.stages))})

    def for_reading(self) -> "RunConfig":
        """For reading a run's data: also without `data.exclude`, which `run.json` holds."""

        def plain(part: Any) -> Any:
            return part.model_copy(update={"data": part.data.model_copy(update={"exclude": None})})

        config = self.without_own_policies()
        return plain(config).model_copy(update={"stages": list(map(plain, config.stages))})

    def with_phases(self, phases: list[StageConfig]) -> "RunConfig":
        """Return a copy with these `phases`. The top level shows the first one's values."""
        first = phases[0]
        if not self.stages:
            return self.model_copy(update={key: getattr(first, key) for key in _STAGE_SECTIONS})
        data = self.data.model_copy(update={"seq_len": first.data.seq_len})
        return self.model_copy(update={"stages": phases, "data": data, "train": first.train})

    @property
    def tokenizer_name(self) -> str:
        return self.data.tokenizer or self.model.name or "bytes"

    @property
    def phases(self) -> list[StageConfig]:
        """The stages. A run without any is one stage, with an empty name."""
        sections = {key: getattr(self, key) for key in _STAGE_SECTIONS}
        return self.stages or [StageConfig.model_construct(name="", **sections)]


def _only(section: Any, *keys: str) -> dict[str, Any]:
    return {key: section[key] for key in keys if isinstance(section, Mapping) and key in section}


def _merge(base: Any, override: Any) -> Any:
    """Lay `override` over `base`. What is no mapping passes through, for validation to name."""
    base, override = ({} if part is None else part for part in (base, override))
    if not isinstance(base, Mapping) or not isinstance(override, Mapping):
        return override
    if _only(override, *LENGTH_KEYS):  # a length replaces the other ways of giving one
        base = {key: value for key, value in base.items() if key not in LENGTH_KEYS}
    if "policy" in override:
        base = kept_under(override["policy"], base)
    return {**base, **override}
