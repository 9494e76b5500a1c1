"""Writes the tables of configuration.md from the schema: python docs/reference.py"""

import json
from pathlib import Path
from typing import Literal, get_args, get_origin

from d3ds.config.data import DataConfig, SourceConfig
from d3ds.config.order import MixConfig, OrderConfig
from d3ds.config.run import RunConfig, StageConfig
from d3ds.config.schedule import ScheduleConfig
from d3ds.config.section import Section
from d3ds.config.train import LoraConfig, ModelConfig, RampConfig, TrainConfig
from d3ds.policies.base import settings_of
from d3ds.policies.registry import BUILT_IN, policy_class

PAGE = Path(__file__).with_name("configuration.md")
MARK = "<!-- Written from the schema by docs/reference.py. -->\n"
SECTIONS = {
    "The top level": RunConfig,
    "model": ModelConfig,
    "model.lora": LoraConfig,
    "data": DataConfig,
    "A source in data.train or data.valid": SourceConfig,
    "train": TrainConfig,
    "train.batch_ramp": RampConfig,
    "order": OrderConfig,
    "mix": MixConfig,
    "schedule": ScheduleConfig,
    **{
        f"schedule, for the policy {name}": schema
        for name in BUILT_IN
        if (schema := settings_of(policy_class(name))).model_fields and name != "d3_reversed"
    },
    "An entry of stages": StageConfig,
}


def table(section: type[Section]) -> str:
    lines = ["| key | default | meaning |", "|---|---|---|"]
    for name, field in section.model_fields.items():
        if field.description is None or field.description.startswith("Overrides"):
            continue
        default = (
            "required" if field.is_required() else field.get_default(call_default_factory=True)
        )
        if not field.is_required():
            default = "" if default in (None, [], {}) else f"`{json.dumps(default).strip(chr(34))}`"
        kinds = [field.annotation, *get_args(field.annotation)]
        choices = [c for kind in kinds if get_origin(kind) is Literal for c in get_args(kind)]
        listed = f" One of {', '.join(f'`{choice}`' for choice in choices)}." if choices else ""
        lines.append(f"| `{name}` | {default} | {field.description}{listed} |")
    return "\n".join(lines)


def page() -> str:
    tables = "".join(f"\n## {title}\n\n{table(section)}\n" for title, section in SECTIONS.items())
    return PAGE.read_text().partition(MARK)[0] + MARK + tables


if __name__ == "__main__":
    PAGE.write_text(page())
