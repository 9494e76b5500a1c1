"""Reads a config file with its `--set` overrides, and writes it back resolved."""

import shlex
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from d3ds import migrations
from d3ds.config.keys import misplaced_key_hint
from d3ds.config.limits import CONFIG, RECORD
from d3ds.config.run import RUN_RECORD, RunConfig
from d3ds.config.section import Section, local_path
from d3ds.config.train import LENGTH_KEYS
from d3ds.config.urls import before_url, refuse_secrets
from d3ds.config.yaml_file import dump_yaml, parse_yaml
from d3ds.errors import D3dsError

_RESOLVED = "config.yaml"


def load_config(path: Path, overrides: Iterable[str] = ()) -> RunConfig:
    return RunConfig.parse(read_values(path, overrides), f"{path}: ", misplaced_key_hint)


def load_to_train(path: Path, overrides: Sequence[str]) -> RunConfig:
    """Load the config for a command that will write to its `output`."""
    config = load_config(path, overrides)
    check_destination(path, overrides, config)
    return config


def check_destination(path: Path, overrides: Sequence[str], config: RunConfig) -> None:
    """Refuse the config of a run that was copied or moved, whose `output` is its old folder."""
    path = _expanded(path)
    folder = path.resolve().parent
    if folder == config.output.resolve() or any(_split(o)[0] == ["output"] for o in overrides):
        return
    if not (folder / RUN_RECORD).is_file() or not (folder / _RESOLVED).is_file():
        return
    if path.name == _RESOLVED or load_config(folder / _RESOLVED).output == config.output:
        here = folder if path.is_symlink() else path.parent
        raise D3dsError(
            f"{path} belongs to the run in {here}, but its output is {config.output}. "
            f"To go on with the run where it is now, add --set {shlex.quote(f'output={here}')}. "
            "For another run, give that one's folder in the same way."
        )


def read_values(path: Path, overrides: Iterable[str]) -> dict[str, Any]:
    path = _expanded(path)
    limits = RECORD if (path.parent / RUN_RECORD).exists() else CONFIG
    values = parse_yaml(limits.read(path), str(path), RunConfig, limits=limits)
    if not isinstance(values, dict):
        raise D3dsError(f"{path}: a config needs the keys model, data, train and output")
    if path.name == _RESOLVED and (path.parent / RUN_RECORD).exists():
        values = migrations.run_config(values)
    for override in overrides:
        apply_override(values, override)
    return values


def dump_config(config: RunConfig) -> str:
    return dump_yaml(config.model_dump(mode="json"))


def apply_override(
    values: dict[str, Any], override: str, schema: type[Section] = RunConfig
) -> None:
    """Apply `a.b=value`. A number picks an entry of a list, as in `stages.1.train.steps=50`."""
    path, text = _split(override)
    origin = f"--set {before_url(override)}"
    origin = origin if len(origin) <= 200 else origin[:200] + "..."
    refuse_secrets(override, f"{origin}: ")
    if "=" not in override or not all(path):
        raise D3dsError(f"{origin}: write it as section.key=value")
    CONFIG.check(origin, depth=len(path))
    node: Any = values
    keys = []  # the path without its list indices
    for depth, part in enumerate(path):
        number = int(part) if part.isdecimal() and len(part) < 20 else None
        if isinstance(node, list) and number is not None and number < len(node):
            index: int | str = number
        elif isinstance(node, dict):
            index = number if number is not None and number in node else part  # as in mix.at
            keys.append(part)
        else:
            raise D3dsError(f"{origin}: {'.'.join(path[:depth])} has no entry '{part}'")
        if depth == len(path) - 1:
            node[index] = parse_yaml(text, origin, schema, keys)
        elif isinstance(node, dict) and node.get(index) is None:
            node[index] = {}
        elif isinstance(node[index], dict | list):  # the caller may hold it too
            node[index] = node[index].copy()
        parent, node = node, node[index]
    if len(path) > 1 and path[-2] in ("train", "batch_ramp") and path[-1] in LENGTH_KEYS and node:
        for other in set(LENGTH_KEYS) - {path[-1]}:
            parent.pop(other, None)


def _split(override: str) -> tuple[list[str], str]:
    key, _, text = override.partition("=")
    return key.strip().replace("[", ".").replace("]", "").split("."), text


def _expanded(path: Path) -> Path:
    """Expand `~`, which the deepspeed launcher passes on as it is."""
    return path if path.exists() else local_path(path, "CONFIG")
