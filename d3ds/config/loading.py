"""Reading a config file, with `--set` overrides, and writing it back resolved."""

import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import yaml

from d3ds.config.run import RunConfig
from d3ds.errors import D3dsError
from d3ds.files import read_text


class _Loader(yaml.SafeLoader):
    """YAML as people expect it: `3e-4` is a number, and a key given twice is a mistake."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode) and key.value != "<<":
                if key.value in seen:
                    problem = f"the key '{key.value}' is given twice"
                    raise yaml.MarkedYAMLError(problem=problem, problem_mark=key.start_mark)
                seen.add(key.value)
        return super().construct_mapping(node, deep)


class _Dumper(yaml.SafeDumper):
    """Quotes the strings that `_Loader` would read as numbers."""


for _side in (_Loader, _Dumper):
    _side.add_implicit_resolver(
        "tag:yaml.org,2002:float",
        re.compile(r"^[-+]?(\d+\.?\d*|\.\d+)[eE][-+]?\d+$"),
        list("-+.0123456789"),
    )


def load_config(path: Path, overrides: Iterable[str] = ()) -> RunConfig:
    return RunConfig.parse(read_values(path, overrides), where=f"{path}: ")


def read_values(path: Path, overrides: Iterable[str]) -> dict[str, Any]:
    values = parse_yaml(read_text(path), str(path))
    if not isinstance(values, dict):
        raise D3dsError(f"{path}: a config needs the keys model, data, train and output")
    for override in overrides:
        apply_override(values, override)
    return values


def dump_config(config: RunConfig) -> str:
    return yaml.dump(config.model_dump(mode="json"), Dumper=_Dumper, sort_keys=False)


def parse_yaml(text: str, origin: str) -> Any:
    try:
        return yaml.load(text, _Loader)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise D3dsError(f"{origin}{line}: {error.problem}") from None
    except (yaml.YAMLError, RecursionError, ValueError) as error:
        raise D3dsError(f"{origin}: this is not YAML ({str(error).splitlines()[0]})") from None


def apply_override(values: dict[str, Any], override: str) -> None:
    """Apply `a.b=value`. A number picks an entry of a list, as in `stages.1.train.steps=50`."""
    key, equals, text = override.partition("=")
    path = key.strip().replace("[", ".").replace("]", "").split(".")
    if not equals or not all(path):
        raise D3dsError(f"--set {override}: write it as section.key=value")
    place: Any = values
    for depth, part in enumerate(path):
        if isinstance(place, list) and part.isdecimal() and int(part) < len(place):
            index: int | str = int(part)
        elif isinstance(place, dict):
            index = part
        else:
            raise D3dsError(f"--set {override}: {'.'.join(path[:depth])} has no entry '{part}'")
        if depth == len(path) - 1:
            place[index] = parse_yaml(text, f"--set {override}")
        elif isinstance(place, dict) and place.get(index) is None:
            place[index] = {}
        else:
            # A YAML alias shares its value with other keys, which must not change with it.
            place[index] = place[index].copy() if hasattr(place[index], "copy") else place[index]
        parent, place = place, place[index]
    if len(path) > 1 and path[-2] == "train" and path[-1] in ("steps", "epochs") and place:
        parent.pop("epochs" if path[-1] == "steps" else "steps", None)
