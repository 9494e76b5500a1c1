"""The options of `d3ds compare`, which the command and its ranks both parse."""

import copy
import json
import math
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import click

from d3ds.config.loading import apply_override, check_destination, read_values
from d3ds.config.order import METHODS, OTHER_NAMES
from d3ds.config.run import RunConfig
from d3ds.config.schedule import kept_under
from d3ds.config.section import local_path
from d3ds.console import stacked
from d3ds.errors import D3dsError

# These would give an entry another start or other samples, and the pairing would be lost.
_FIXED = re.compile(
    r"(model|data(?!\.shift_cuts)|output|stages)\b.*"
    r"|train(\.(seed|steps|epochs|tokens|batch_size|batch_ramp.*))?"
)


@dataclass(frozen=True)
class CompareOptions:
    """The policies to compare, the config that they share, and the seeds."""

    config: Path
    overrides: tuple[str, ...]
    policies: str
    seeds: int
    first_seed: int | None
    longer: str
    start: Path | None
    tune_lr: bool = False

    def arguments(self) -> list[str]:
        """Turn it back into a command line, for the ranks."""
        options = {"policies": self.policies, "seeds": self.seeds, "longer": self.longer}
        options |= {"first-seed": self.first_seed, "from": self.start}
        given = [f"--{name}={value}" for name, value in options.items() if value is not None]
        given += ["--tune-lr"] if self.tune_lr else []
        return [str(self.config), *given, *(f"--set={override}" for override in self.overrides)]

    def entries(self) -> dict[str, dict[str, Any]]:
        """Return each entry's config as plain values. The first entry is the baseline."""
        base, names = read_values(self.config, self.overrides), _split(self.policies, ",")
        if self.start is not None and (self.start / "config.json").is_file():
            for override in ("model.architecture=null", "model.settings={}"):
                apply_override(base, override)
            base["model"]["name"] = str(self.start)
        elif self.start is not None:
            apply_override(base, "model.checkpoint=null")
            base["model"]["checkpoint"] = str(self.start)
        if len(set(names)) < max(len(names), 2):
            raise D3dsError("--policies: name two or more, each once, as in shuffle,balance")
        check_destination(self.config, self.overrides, RunConfig.parse(base, f"{self.config}: "))
        return {name: _entry(base, name) for name in names}

    def longer_shares(self) -> list[float]:
        try:
            shares = [] if self.longer == "none" else [float(s) for s in self.longer.split(",")]
        except ValueError:
            shares = [math.nan]
        if not all(0 < share < math.inf for share in shares):
            raise D3dsError(f"--longer {self.longer}: give shares above 0, as in 0.1,0.25, or none")
        return sorted(set(shares))


def _entry(base: dict[str, Any], entry: str) -> dict[str, Any]:
    """Apply an entry of `--policies`, such as `fold+mine.py:Calm:window=30:train.lr=1e-3`.

    A key without a section belongs to `schedule`.
    """
    from d3ds.policies.choosing import is_built_in

    values, (policy, *overrides) = copy.deepcopy(base), _split(entry, ":")
    while overrides and "=" not in overrides[0] and not is_built_in(policy.rpartition("+")[2]):
        policy += f":{overrides.pop(0)}"  # as in mine.py:Calm
    names = policy.split("+")
    if names[0] != "shuffle" and names[0] in (*METHODS, *OTHER_NAMES):
        overrides.insert(0, f"order.method={names.pop(0)}")
    for part in (values, *(values.get("stages") or ())):
        part["schedule"] = kept_under(names, part.get("schedule") or {})
    for override in [f"policy={json.dumps(names or ['shuffle'])}", *overrides]:
        key, equals, _ = override.partition("=")
        if not equals:
            raise D3dsError(f"--policies {entry}: write an override as POLICY:key=value")
        if "." not in key and key not in RunConfig.model_fields:
            key, override = f"schedule.{key}", f"schedule.{override}"
        if _FIXED.fullmatch(key):
            raise D3dsError(f"--policies {entry}: all entries share {key}; use --set for it")
        apply_override(values, override)
        for index in range(len(values.get("stages") or ()) if "." in key else 0):
            apply_override(values, f"stages.{index}.{override}")
    RunConfig.parse(values, where=f"--policies {entry}: ")
    return values


def _split(text: str, separator: str) -> list[str]:
    """Split `text` at each separator outside brackets."""
    return [part.strip() for part in re.split(rf"{separator}(?![^\[\]{{}}]*[\]}}])", text)]


request_options = stacked(
    click.option(
        "--policies",
        required=True,
        metavar="A,B,...",
        help="The first is the baseline. An entry may compose and override, as in "
        "balance+d3:estimator=adam:window=30.",
    ),
    click.option("--seeds", type=click.IntRange(min=2), default=5, show_default=True),
    click.option(
        "--first-seed", type=click.IntRange(min=0), help="[default: the config's train.seed]"
    ),
    click.option(
        "--longer",
        default="0.1,0.25",
        show_default=True,
        help="Also train the baseline longer by these shares, to price a gain in tokens. Or: none.",
    ),
    click.option(
        "--tune-lr",
        is_flag=True,
        help="First find the baseline's best learning rate, on two other seeds. "
        "All entries then use it, unless they name their own.",
    ),
    click.option(
        "--from",
        "start",
        type=click.Path(),
        callback=lambda context, option, path: path and local_path(path, "--from"),
        help="Start from this run, checkpoint or transformers folder.",
    ),
)
